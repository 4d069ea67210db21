"""The kinds of mixer and feed-forward. Each says which tensors it has, and loads itself onto a backend."""
