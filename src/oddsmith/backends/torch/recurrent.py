"""The ops that carry a state from each token to the next, in plain PyTorch and in float32."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from oddsmith.backends.interface import ConvolutionShape, DeltaShape, Span
from oddsmith.backends.torch.ops import ACTIVATIONS, ordered_sum
from oddsmith.backends.torch.step import TorchStep

_NORM_EPSILON = 1e-6


def _spans(step: TorchStep) -> Iterator[tuple[Span, int]]:
    """Each with its first row."""
    return zip(step.spans, step.first_rows, strict=False)


@dataclass
class TorchConvolution:
    shape: ConvolutionShape
    layer: int
    weight: Tensor
    bias: Tensor | None

    def __call__(self, x: Tensor, step: TorchStep) -> Tensor:
        past, channels = self.shape.taps - 1, self.shape.channels
        out = x.new_zeros(x.shape, dtype=torch.float32)
        for span, row in _spans(step):
            history = step.cache.state(self.layer, 0, span.state, past, channels)
            inputs = torch.cat([history if span.start else torch.zeros_like(history), x[row : row + span.length]])
            for tap, weights in enumerate(self.weight):
                out[row : row + span.length] += inputs[tap : tap + span.length] * weights
            for end, pages in span.saves:
                step.cache.state(self.layer, 0, pages, past, channels).copy_(inputs[end - span.start :][:past])
        if self.bias is not None:
            out += self.bias
        return ACTIVATIONS[self.shape.activation](out).to(x.dtype)


@dataclass
class TorchDeltaRule:
    shape: DeltaShape
    layer: int
    rates: Tensor
    biases: Tensor

    def __call__(self, qkv: Tensor, gates: Tensor, step: TorchStep) -> Tensor:
        shape = self.shape
        key_width = shape.key_heads * shape.key_dim
        queries, keys, values = qkv.float().tensor_split([key_width, 2 * key_width], dim=1)
        queries, keys = self._for_value_heads(queries) / math.sqrt(shape.key_dim), self._for_value_heads(keys)
        values = values.view(len(qkv), shape.value_heads, 1, shape.value_dim)
        b, a = gates.float().chunk(2, dim=1)
        decays = (self.rates * functional.softplus(a + self.biases)).exp()[..., None, None]
        betas = b.sigmoid()[..., None, None]

        out = torch.empty_like(values)
        for span, first_row in _spans(step):
            state, saves = torch.stack(self._heads(step, list(span.state))), dict(span.saves)
            if span.start == 0:
                state.zero_()
            for end, row in enumerate(range(first_row, first_row + span.length), span.start + 1):
                state *= decays[row]
                state += keys[row] * (betas[row] * (values[row] - (keys[row] * state).sum(1, keepdim=True)))
                out[row] = (queries[row] * state).sum(1, keepdim=True)
                if end in saves:
                    for stored, head in zip(self._heads(step, saves[end]), state, strict=True):
                        stored.copy_(head)
        return out.flatten(1).to(qkv.dtype)

    def _for_value_heads(self, x: Tensor) -> Tensor:
        """Of length 1, as [tokens, value heads, key_dim, 1]."""
        shape = self.shape
        heads, group = x.view(len(x), shape.key_heads, shape.key_dim), shape.value_heads // shape.key_heads
        heads = (heads * (ordered_sum(heads.square()) + _NORM_EPSILON).rsqrt())[..., None]
        return heads.repeat(1, group, 1, 1) if shape.tiled else heads.repeat_interleave(group, dim=1)

    def _heads(self, step: TorchStep, pages: list[int]) -> list[Tensor]:
        shape = self.shape
        pieces = range(-shape.value_heads, 0)
        return [step.cache.state(self.layer, piece, pages, shape.key_dim, shape.value_dim) for piece in pieces]
