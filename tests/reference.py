"""Independent answers: Transformers in float64, and the sampler's filters in plain NumPy."""

import numpy as np


def log_softmax(logits):
    shifted = np.asarray(logits, np.float64) - np.max(logits, axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def filtered(logits, temperature=1.0, min_p=0.0, top_k=0, top_p=1.0):
    logits = np.asarray(logits, np.float64) / temperature
    if min_p:
        logits[logits < logits.max() + np.log(min_p)] = -np.inf
    if 0 < top_k < len(logits):
        logits[logits < np.sort(logits)[-top_k]] = -np.inf
    if top_p < 1:
        worst_first = np.argsort(-logits, kind="stable")[::-1]
        dropped = np.cumsum(np.exp(log_softmax(logits))[worst_first]) <= 1 - top_p
        logits[worst_first[:-1][dropped[:-1]]] = -np.inf
    return logits


class Oracle:
    def __init__(self, model):
        import torch
        import transformers

        self.model = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float64).requires_grad_(False)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(model)
        self._tensor = torch.tensor

    def logits(self, ids):
        """Row i predicts the token after ids[i]."""
        return self.model(self._tensor([list(ids)])).logits[0].numpy()

    def logprobs(self, ids):
        return log_softmax(self.logits(ids))

    def token_logprobs(self, ids):
        """Of ids[1:]."""
        return self.logprobs(ids)[np.arange(len(ids) - 1), ids[1:]]

    def generate(self, ids, **options):
        self.model.generation_config.eos_token_id = None
        sequences = self.model.generate(self._tensor([ids]), do_sample=False, pad_token_id=0, **options)
        return [sequence[len(ids) :].tolist() for sequence in sequences]
