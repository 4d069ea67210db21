"""A batch as one array of integers. It crosses to the device in one copy, and a graph can be replayed on another."""

import itertools

import numpy as np
import numpy.typing as npt
from torch import Tensor

from oddsmith.backends.interface import Batch
from oddsmith.backends.torch.step import TorchStep

COLUMNS = 6
"""So many integers for each row come first. The block tables follow, end to end."""


def packed(batch: Batch, rows: int, spare_slot: int) -> npt.NDArray[np.int64]:
    """Rows beyond the batch's own are padding. They attend to nothing, and write to `spare_slot`."""
    starts, lengths, tables = zip(*batch.spans, strict=True)
    sizes = list(map(len, tables))
    array = np.zeros(COLUMNS * rows + sum(sizes), np.int64)
    array[COLUMNS * rows :] = np.fromiter(itertools.chain.from_iterable(tables), np.int64, sum(sizes))
    by_span = np.array([starts, lengths, _firsts(lengths), _firsts(sizes)])
    start, length, first_row, table = by_span.repeat(lengths, axis=1)
    offsets = np.arange(len(batch.token_ids)) - first_row

    columns = array[: COLUMNS * rows].reshape(COLUMNS, rows)
    columns[2] = spare_slot
    columns[:, : len(offsets)] = batch.token_ids, start + offsets, batch.slots, table, offsets, length - offsets
    return array


def _firsts(sizes: list[int] | tuple[int, ...]) -> list[int]:
    return list(itertools.accumulate(sizes[:-1], initial=0))


class PackedStep(TorchStep):
    def __init__(self, array: Tensor, rows: int, pages: list[Tensor]) -> None:
        token_ids, positions, slots, tables, offsets, remaining = array[: COLUMNS * rows].view(COLUMNS, rows)
        super().__init__(token_ids, positions, slots, pages)
        self.blocks = array[COLUMNS * rows :]
        self.tables = tables
        """Where each row's block table starts in `blocks`."""
        self.offsets = offsets
        """How many rows of its span come before each."""
        self.remaining = remaining
        """How many are left from each on."""
