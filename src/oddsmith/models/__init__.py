"""From a config and weights to hidden states and logits: one decoder, its layer kinds, and the families."""
