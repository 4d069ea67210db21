"""A model's reply as thinking, an answer and tool calls."""
