"""A batch as one array of integers. It crosses to the device in one copy, and a graph can be replayed on another."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar, cast

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from oddsmith.backends.interface import Batch, Span
from oddsmith.backends.paging import BLOCK_SIZE
from oddsmith.backends.torch.cache import TorchCache

_Shared = TypeVar("_Shared")
COLUMNS = 6
"""So many integers for each row come first. The block tables follow, end to end, with each block's pages in a row."""


def packed(batch: Batch, rows: int, cache: TorchCache) -> npt.NDArray[np.int64]:
    """Rows beyond the batch's own are padding. They attend to nothing, and write to the spare page."""
    spans = batch.spans
    lengths, sizes = [span.length for span in spans], [len(span.blocks) for span in spans]
    array = np.zeros(COLUMNS * rows + (1 + sum(sizes)) * cache.pages_per_block, np.int64)
    blocks, tables = array[COLUMNS * rows :].reshape(-1, cache.pages_per_block), _firsts(sizes, 1)
    blocks[0] = cache.spare_page
    blocks[1:, 0] = np.fromiter(itertools.chain.from_iterable(span.blocks for span in spans), np.int64, sum(sizes))
    for span, table in zip(spans, tables, strict=True):
        if span.windows:
            end = table + len(span.blocks)
            blocks[end - len(span.windows) : end, 1:] = span.windows

    by_span = np.array([[span.start for span in spans], lengths, _firsts(lengths, 0), tables])
    start, length, first_row, table_of_row = by_span.repeat(lengths, axis=1)
    offsets = np.arange(len(batch.token_ids)) - first_row
    columns = array[: COLUMNS * rows].reshape(COLUMNS, rows)
    columns[2] = cache.spare_page * BLOCK_SIZE
    columns[:, : len(offsets)] = batch.token_ids, start + offsets, batch.slots, table_of_row, offsets, length - offsets
    return array


def _firsts(sizes: list[int], first: int) -> list[int]:
    return list(itertools.accumulate(sizes[:-1], initial=first))


class TorchStep:
    def __init__(self, array: Tensor, rows: int, cache: TorchCache, spans: Sequence[Span]) -> None:
        """An op that reads `spans` cannot be part of a graph."""
        self.cache, self.spans = cache, spans
        self.first_rows = list(itertools.accumulate((span.length for span in spans), initial=0))
        self.token_ids, self.positions, self.slots, tables, offsets, remaining = array[: COLUMNS * rows].view(-1, rows)
        self.blocks = array[COLUMNS * rows :].view(-1, cache.pages_per_block)
        self.tables = tables
        """Where each row's block table starts in `blocks`."""
        self.offsets = offsets
        """How many rows of its span come before each."""
        self.remaining = remaining
        """How many are left from each on."""
        self._shared: dict[Hashable, object] = {}

    def shared(self, key: Hashable, build: Callable[[], _Shared]) -> _Shared:
        """What the first layer to need it builds for all."""
        if key not in self._shared:
            self._shared[key] = build()
        return cast(_Shared, self._shared[key])

    def places(self, tables: Tensor, positions: Tensor, page: int) -> tuple[Tensor, Tensor]:
        """The page of each position, and its place there. `page` says which of a block's pages."""
        return self.blocks[tables + positions // BLOCK_SIZE, page], positions % BLOCK_SIZE

    def tensor(self, values: npt.ArrayLike) -> Tensor:
        return torch.as_tensor(np.asarray(values), device=self.blocks.device)
