"""OpenAI's Responses API, as a translation to and from a chat. Nothing is stored."""
