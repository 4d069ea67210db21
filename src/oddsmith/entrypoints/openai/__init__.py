"""Entry points that speak OpenAI's protocol."""
