"""Independent answers: Transformers in float64, and the sampler's filters in plain NumPy."""

import math

import numpy as np

from oddsmith.backends.interface import AttentionShape

ACTIVATIONS = {
    "none": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "silu": lambda x: x * (1 + np.tanh(x / 2)) / 2,
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "sigmoid": lambda x: (1 + np.tanh(x / 2)) / 2,
}
ATTENTION_SHAPES = [
    AttentionShape(heads, kv_heads, dim, dim**-0.5, tuple(0.7**i for i in range(pairs)), **options)
    for heads, kv_heads, dim, pairs, options in [
        (1, 1, 1, 0, {"window": 1}),
        (6, 2, 10, 5, {"window": 7, "soft_cap": 2.0}),
        (3, 3, 64, 32, {"query_growth": (0.3, 17)}),
        (7, 1, 82, 20, {"window": 300, "rotary_scale": 1.2}),
        (50, 1, 4, 2, {}),
    ]
]


def plain_attention(shape, qkv, cache_dtype="float64", sinks=None):
    length, pairs, group = len(qkv), len(shape.rotary_frequencies), shape.query_heads // shape.kv_heads
    heads = qkv.astype(np.float64).reshape(length, -1, shape.head_dim).transpose(1, 0, 2)
    q, k, v = np.split(heads, [shape.query_heads, shape.query_heads + shape.kv_heads])
    angles = np.outer(np.arange(length, dtype=np.float32), np.float32(shape.rotary_frequencies)).astype(np.float64)
    for part in (q, k):
        turned = (part[..., :pairs] + 1j * part[..., pairs : 2 * pairs]) * np.exp(1j * angles) * shape.rotary_scale
        part[..., :pairs], part[..., pairs : 2 * pairs] = turned.real, turned.imag
    k, v = (part.astype(cache_dtype).astype(np.float64).repeat(group, 0) for part in (k, v))
    if shape.query_growth:
        q *= 1 + shape.query_growth[0] * np.log1p(np.arange(length) // shape.query_growth[1])[:, None]
    scores = q @ k.transpose(0, 2, 1) * shape.scale
    weights = np.tril(np.exp(shape.soft_cap * np.tanh(scores / shape.soft_cap) if shape.soft_cap else scores))
    weights = np.triu(weights, 1 - (shape.window or length))
    totals = weights.sum(-1, keepdims=True) + (0 if sinks is None else np.exp(sinks)[:, None, None])
    return (weights / totals @ v).transpose(1, 0, 2).reshape(length, -1)


def plain_convolution(weight, bias, x):
    filters = weight.T.astype(np.float64)
    channels = [np.convolve(column, taps[::-1])[: len(x)] for column, taps in zip(x.T, filters, strict=True)]
    return np.transpose(channels) + bias


def plain_delta_rule(shape, rates, biases, qkv, gates):
    width, (b, a) = shape.key_heads * shape.key_dim, np.split(np.float64(gates), 2, axis=1)
    q, k, v = np.split(np.float64(qkv), [width, 2 * width], axis=1)
    q, k = (part.reshape(len(qkv), shape.key_heads, -1) for part in (q, k))
    q, k = (part / np.sqrt((part**2).sum(-1, keepdims=True) + 1e-6) for part in (q, k))
    v = v.reshape(len(qkv), shape.value_heads, -1)
    for head in range(shape.value_heads):
        own = head % shape.key_heads if shape.tiled else head * shape.key_heads // shape.value_heads
        state = np.zeros((shape.key_dim, shape.value_dim))
        for t in range(len(qkv)):
            state *= np.exp(rates[head] * np.logaddexp(0, a[t, head] + biases[head]))
            state += np.outer(k[t, own], ACTIVATIONS["sigmoid"](b[t, head]) * (v[t, head] - k[t, own] @ state))
            v[t, head] = q[t, own] @ state / math.sqrt(shape.key_dim)
    return v.reshape(len(qkv), -1)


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
    def __init__(self, model, **options):
        import torch
        import transformers
        from tiny_models import model_class

        kind = model_class(transformers.AutoConfig.from_pretrained(model))
        self.model = kind.from_pretrained(model, dtype=torch.float64, **options).requires_grad_(False)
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
