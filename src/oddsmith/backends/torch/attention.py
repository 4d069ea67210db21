"""Where a step's tokens lie in the paged cache, and attention over it in plain PyTorch."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from oddsmith.backends.interface import AttentionShape, Span

BLOCK_SIZE = 16
# The keys of so many positions are gathered at once, unless one sequence alone has more.
_GATHERED_POSITIONS = 1 << 15


class _Batch(NamedTuple):
    """Spans of one length, padded to one context."""

    rows: Tensor
    """[spans, tokens]"""
    slots: Tensor
    """[spans, context]"""
    distances: Tensor
    """[spans, tokens, context] How far back from each token each slot is."""


class Layout:
    def __init__(self, spans: Sequence[Span], device: torch.device) -> None:
        self.spans, self.device = spans, device
        self.first_rows = np.cumsum([0, *(span.length for span in spans)]).tolist()
        new = [np.arange(span.start, span.start + span.length) for span in spans]
        self.positions = self.tensor(np.concatenate(new))
        self.slots = self.tensor(np.concatenate(list(map(_slots, spans, new))))
        self.tables: dict[int, tuple[Tensor, Tensor]] = {}
        """What the Triton kernel has built for this step, by its tile size."""

    def tensor(self, values: object) -> Tensor:
        return torch.as_tensor(np.asarray(values), device=self.device)

    @cached_property
    def batches(self) -> list[_Batch]:
        return list(map(self._batch, self._alike()))

    def _alike(self) -> Iterator[list[int]]:
        """Contexts within a factor of two go together, so padding at most doubles the work."""
        groups = defaultdict(list)
        for index, (start, length, _) in enumerate(self.spans):
            groups[length, (start + length).bit_length()].append(index)
        for (_, bits), members in groups.items():
            step = max(1, _GATHERED_POSITIONS >> bits)
            yield from (members[at : at + step] for at in range(0, len(members), step))

    def _batch(self, members: list[int]) -> _Batch:
        spans = [self.spans[index] for index in members]
        context = np.arange(max(span.start + span.length for span in spans))
        rows = self.tensor([np.arange(self.first_rows[index], self.first_rows[index + 1]) for index in members])
        # Padding repeats the span's own last slot. Any other could hold NaN, which a weight of zero does not hide.
        slots = [_slots(span, np.minimum(context, span.start + span.length - 1)) for span in spans]
        return _Batch(rows, self.tensor(slots), self.positions[rows][:, :, None] - self.tensor(context))


def _slots(span: Span, positions: np.ndarray) -> np.ndarray:
    slots: np.ndarray = np.array(span.blocks)[positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE
    return slots


@dataclass
class Plan:
    shape: AttentionShape
    layout: Layout

    @cached_property
    def rotation(self) -> tuple[Tensor, Tensor]:
        frequencies = self.layout.tensor(np.array(self.shape.rotary_frequencies, np.float32))
        angles = self.layout.positions[:, None, None] * frequencies
        return angles.cos() * self.shape.rotary_scale, angles.sin() * self.shape.rotary_scale


def rotated(heads: Tensor, plan: Plan) -> Tensor:
    if not (pairs := len(plan.shape.rotary_frequencies)):
        return heads
    (cosines, sines), a, b = plan.rotation, heads[..., :pairs], heads[..., pairs : 2 * pairs]
    return torch.cat([a * cosines - b * sines, b * cosines + a * sines, heads[..., 2 * pairs :]], -1).to(heads.dtype)


def attend(queries: Tensor, plan: Plan, keys: Tensor, values: Tensor) -> Tensor:
    """`queries` are [tokens, heads, dimensions]; `keys` and `values` are [slots, heads, dimensions]."""
    shape = plan.shape
    grouped = (queries.float() * shape.scale).reshape(len(queries), shape.kv_heads, -1, shape.head_dim)
    out = torch.empty_like(grouped)
    for rows, slots, distances in plan.layout.batches:
        scores = torch.einsum("stkgd,sckd->skgtc", grouped[rows], keys[slots].float())
        if shape.soft_cap:
            scores = torch.tanh(scores / shape.soft_cap) * shape.soft_cap
        hidden = (distances < 0) | (distances >= shape.window) if shape.window else distances < 0
        weights = scores.masked_fill_(hidden[:, None, None], -torch.inf).softmax(-1)
        out[rows] = torch.einsum("skgtc,sckd->stkgd", weights, values[slots].float())
    return out.reshape(queries.shape).to(queries.dtype)
