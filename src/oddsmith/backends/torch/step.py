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
from oddsmith.backends.torch.tables import PADDING_TABLE

_Shared = TypeVar("_Shared")


def packed(batch: Batch, rows: int, cache: TorchCache) -> npt.NDArray[np.int64]:
    """A column for each of `rows`. It also brings the device's block tables up to date.

    Rows beyond the batch's own are padding. They attend to nothing, and write to the spare page.
    """
    spans = batch.spans
    lengths = [span.length for span in spans]
    first_rows = list(itertools.accumulate(lengths[:-1], initial=0))
    by_span = np.array([[span.start for span in spans], lengths, first_rows, cache.tables.update(spans)])
    start, length, first_row, table = by_span.repeat(lengths, axis=1)
    offsets = np.arange(len(batch.token_ids)) - first_row

    padding = np.array([0, 0, cache.spare_page * BLOCK_SIZE, PADDING_TABLE, 0, 0], np.int64)
    array = padding[:, None].repeat(rows, axis=1)
    array[:, : len(offsets)] = batch.token_ids, start + offsets, batch.slots, table, offsets, length - offsets
    return array


class TorchStep:
    def __init__(self, array: Tensor, cache: TorchCache, spans: Sequence[Span]) -> None:
        """An op that reads `spans` cannot be part of a graph."""
        self.cache, self.spans = cache, spans
        self.first_rows = list(itertools.accumulate((span.length for span in spans), initial=0))
        self.token_ids, self.positions, self.slots, tables, offsets, remaining = array
        self.blocks = cache.tables.entries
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
