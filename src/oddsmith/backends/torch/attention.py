"""Attention over the paged cache, in plain PyTorch."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from oddsmith.backends.interface import AttentionShape, Span
from oddsmith.backends.torch.step import TorchStep

# The keys of so many positions are gathered at once, unless one sequence alone has more.
_GATHERED_POSITIONS = 1 << 15


class _Group(NamedTuple):
    """Spans of one length, padded to one context."""

    rows: Tensor
    """[spans, tokens]"""
    places: tuple[Tensor, Tensor]
    """Each [spans, context]"""
    distances: Tensor
    """[spans, tokens, context] How far back from each token each place is."""


class PagedAttention:
    def __init__(self, shape: AttentionShape, layer: int, sinks: Tensor | None, device: torch.device) -> None:
        self.shape, self.layer, self.sinks = shape, layer, sinks
        self.frequencies = torch.tensor(shape.rotary_frequencies, dtype=torch.float32, device=device)

    def __call__(self, qkv: Tensor, step: TorchStep) -> Tensor:
        shape = self.shape
        heads = qkv.view(len(qkv), -1, shape.head_dim)
        queries = self.grown(self._rotated(heads[:, : shape.query_heads], step), step)
        if not shape.queries_only:
            keys, values = heads[:, shape.query_heads :].chunk(2, dim=1)
            self.store(self._rotated(keys, step), values, step)
        return self.attend(queries, step).flatten(1)

    def places(self, step: TorchStep) -> tuple[Tensor, Tensor]:
        """Where the step's own keys and values go."""
        page = step.cache.layers[self.layer].page
        return step.shared(page, lambda: step.places(step.tables, step.positions, page))

    def store(self, keys: Tensor, values: Tensor, step: TorchStep) -> None:
        """Each tensor is [tokens, heads, dimensions]."""
        pages, places = step.cache.layers[self.layer], self.places(step)
        pages.keys[places], pages.values[places] = keys.to(pages.keys.dtype), values.to(pages.values.dtype)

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

    def grown(self, queries: Tensor, step: TorchStep) -> Tensor:
        if self.shape.query_growth is None:
            return queries
        beta, length = self.shape.query_growth
        factors: Tensor = 1 + beta * (step.positions // length).log1p()
        return (queries * factors[:, None, None]).to(queries.dtype)

    def attend(self, queries: Tensor, step: TorchStep) -> Tensor:
        shape, (keys, values, page) = self.shape, step.cache.layers[self.layer]
        grouped = (queries.float() * shape.scale).reshape(len(queries), shape.kv_heads, -1, shape.head_dim)
        out = torch.empty_like(grouped)
        groups = step.shared((page, shape.window), lambda: list(_groups(step, page, shape.window)))
        for rows, places, distances in groups:
            scores = torch.einsum("stkgd,sckd->skgtc", grouped[rows], keys[places].float())
            if shape.soft_cap:
                scores = torch.tanh(scores / shape.soft_cap) * shape.soft_cap
            hidden = (distances < 0) | (distances >= shape.window) if shape.window else distances < 0
            weights = self._softmax(scores.masked_fill_(hidden[:, None, None], -torch.inf))
            out[rows] = torch.einsum("skgtc,sckd->stkgd", weights, values[places].float())
        return out.reshape(queries.shape).to(queries.dtype)

    def _softmax(self, scores: Tensor) -> Tensor:
        if self.sinks is None:
            return scores.softmax(-1)
        sinks = self.sinks.view(self.shape.kv_heads, -1, 1, 1).expand(*scores.shape[:-1], 1)
        return torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]


def _seen(span: Span, window: int | None) -> range:
    return range(max(0, span.start - window + 1) if window else 0, span.start + span.length)


def _groups(step: TorchStep, page: int, window: int | None) -> Iterator[_Group]:
    """Contexts within a factor of two go together, so padding at most doubles the work."""
    alike = defaultdict(list)
    for index, span in enumerate(step.spans):
        alike[span.length, len(_seen(span, window)).bit_length()].append(index)
    for (_, bits), members in alike.items():
        size = max(1, _GATHERED_POSITIONS >> bits)
        yield from (_group(step, members[at : at + size], page, window) for at in range(0, len(members), size))


def _group(step: TorchStep, members: list[int], page: int, window: int | None) -> _Group:
    seen = [_seen(step.spans[index], window) for index in members]
    first_rows, starts = step.tensor([[step.first_rows[index] for index in members], [own.start for own in seen]])
    rows = first_rows[:, None] + torch.arange(step.spans[members[0]].length, device=starts.device)
    context = starts[:, None] + torch.arange(max(map(len, seen)), device=starts.device)
    # Padding repeats the span's own last position. Any other could hold NaN, which a weight of zero does not hide.
    written = torch.minimum(context, step.positions[rows[:, -1:]])
    places = step.places(step.tables[rows[:, :1]], written, page)
    return _Group(rows, places, step.positions[rows][:, :, None] - context[:, None])
