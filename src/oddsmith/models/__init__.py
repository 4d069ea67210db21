"""From a model's files to hidden states and logits: one decoder, and a small file for each family."""
