"""OpenAI's request and response shapes, and their translation. It knows nothing of HTTP."""
