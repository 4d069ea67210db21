"""Attention over the paged cache, in plain PyTorch."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from oddsmith.backends.interface import BLOCK_SIZE, AttentionShape, Span
from oddsmith.backends.torch.step import SpanStep, TorchStep
from oddsmith.base.arrays import Indexes

# The keys of so many positions are gathered at once, unless one sequence alone has more.
_GATHERED_POSITIONS = 1 << 15


class _Group(NamedTuple):
    """Spans of one length, padded to one context."""

    rows: Tensor
    """[spans, tokens]"""
    slots: Tensor
    """[spans, context]"""
    distances: Tensor
    """[spans, tokens, context] How far back from each token each slot is."""


class PagedAttention:
    def __init__(self, shape: AttentionShape, layer: int, device: torch.device) -> None:
        self.shape, self.layer = shape, layer
        self.frequencies = torch.tensor(shape.rotary_frequencies, dtype=torch.float32, device=device)

    def __call__(self, qkv: Tensor, step: TorchStep) -> Tensor:
        shape = self.shape
        heads = qkv.view(len(qkv), -1, shape.head_dim)
        queries, keys, values = torch.split(heads, [shape.query_heads, shape.kv_heads, shape.kv_heads], dim=1)
        return self.on_rotated(self._rotated(queries, step), self._rotated(keys, step), values, step).flatten(1)

    def on_rotated(self, queries: Tensor, keys: Tensor, values: Tensor, step: TorchStep) -> Tensor:
        """Each tensor is [tokens, heads, dimensions]."""
        pages = step.pages[self.layer]
        pages[0, step.slots], pages[1, step.slots] = keys.to(pages.dtype), values.to(pages.dtype)
        return self.attend(queries, step)

    def rotation(self, step: TorchStep) -> tuple[Tensor, Tensor]:
        """Cosines and sines, each [tokens, 1, pairs]."""

        def build() -> tuple[Tensor, Tensor]:
            angles = step.positions[:, None, None] * self.frequencies
            return angles.cos() * self.shape.rotary_scale, angles.sin() * self.shape.rotary_scale

        return step.shared(self.shape, build)

    def _rotated(self, heads: Tensor, step: TorchStep) -> Tensor:
        if not (pairs := len(self.frequencies)):
            return heads
        cosines, sines = self.rotation(step)
        a, b, rest = heads[..., :pairs], heads[..., pairs : 2 * pairs], heads[..., 2 * pairs :]
        return torch.cat([a * cosines - b * sines, b * cosines + a * sines, rest], -1).to(heads.dtype)

    def attend(self, queries: Tensor, step: TorchStep) -> Tensor:
        assert isinstance(step, SpanStep)
        shape, (keys, values) = self.shape, step.pages[self.layer]
        grouped = (queries.float() * shape.scale).reshape(len(queries), shape.kv_heads, -1, shape.head_dim)
        out = torch.empty_like(grouped)
        for rows, slots, distances in step.shared(_Group, lambda: [_group(step, own) for own in _alike(step.spans)]):
            scores = torch.einsum("stkgd,sckd->skgtc", grouped[rows], keys[slots].float())
            if shape.soft_cap:
                scores = torch.tanh(scores / shape.soft_cap) * shape.soft_cap
            hidden = (distances < 0) | (distances >= shape.window) if shape.window else distances < 0
            weights = scores.masked_fill_(hidden[:, None, None], -torch.inf).softmax(-1)
            out[rows] = torch.einsum("skgtc,sckd->stkgd", weights, values[slots].float())
        return out.reshape(queries.shape).to(queries.dtype)


def _alike(spans: list[Span]) -> Iterator[list[int]]:
    """Contexts within a factor of two go together, so padding at most doubles the work."""
    groups = defaultdict(list)
    for index, (start, length, _) in enumerate(spans):
        groups[length, (start + length).bit_length()].append(index)
    for (_, bits), members in groups.items():
        size = max(1, _GATHERED_POSITIONS >> bits)
        yield from (members[at : at + size] for at in range(0, len(members), size))


def _group(step: SpanStep, members: list[int]) -> _Group:
    spans = [step.spans[index] for index in members]
    context = np.arange(max(span.start + span.length for span in spans))
    rows = step.tensor([np.arange(step.first_rows[index], step.first_rows[index + 1]) for index in members])
    # Padding repeats the span's own last slot. Any other could hold NaN, which a weight of zero does not hide.
    slots = [_slots(span, np.minimum(context, span.start + span.length - 1)) for span in spans]
    return _Group(rows, step.tensor(slots), step.positions[rows][:, :, None] - step.tensor(context))


def _slots(span: Span, positions: Indexes) -> Indexes:
    return np.array(span.blocks, np.intp)[positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE
