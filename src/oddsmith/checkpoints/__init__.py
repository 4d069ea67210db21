"""A model's files, from a folder or the Hub: its config, its tokenizer and its weights."""
