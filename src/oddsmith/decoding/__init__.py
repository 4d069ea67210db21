"""From rows of logits to tokens, text and probabilities: the rules, sampling, beam search and stopping."""
