"""Two models, or two ways of running one, on the same tokens."""
