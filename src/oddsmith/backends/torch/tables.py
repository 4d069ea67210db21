"""Block tables that stay on the device. A step sends only the entries that can have changed since the last."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import torch

from oddsmith.backends.interface import Span
from oddsmith.backends.paging import BLOCK_SIZE

_LEAST_ENTRIES = 1 << 18
PADDING_TABLE = 0
"""For rows that only pad a batch. It has just the spare page."""


@dataclass(slots=True)
class _Table:
    blocks: list[int]
    """Held, so that no other list gets its id."""
    first: int
    room: int
    sent: int = 0


def _room_for(span: Span) -> int:
    return 2 * len(span.blocks)


class BlockTables:
    """Each new table goes behind the last. When there is no more room, all are dropped, and those in use sent again."""

    def __init__(self, pages_per_block: int, spare_page: int, device: torch.device) -> None:
        self.entries = torch.full((_LEAST_ENTRIES, pages_per_block), spare_page, device=device)
        """The tables, with each block's pages in a row. It is replaced only by a longer one."""
        self._spare_page = spare_page
        self._tables: dict[int, _Table] = {}
        self._end = PADDING_TABLE + 1

    def update(self, spans: Sequence[Span]) -> list[int]:
        """Says where each span's table starts in `entries`."""
        if self._end + sum(_room_for(span) for span in spans if not self._has_room(span)) > len(self.entries):
            self._start_afresh(sum(map(_room_for, spans)))
        tables = [self._table_of(span) for span in spans]
        changes = torch.as_tensor(self._changes(spans, tables), device=self.entries.device)
        self.entries[changes[:, 0]] = changes[:, 1:]
        for table in tables:
            table.sent = len(table.blocks)
        return [table.first for table in tables]

    def _has_room(self, span: Span) -> bool:
        table = self._tables.get(id(span.blocks))
        return table is not None and len(span.blocks) <= table.room

    def _start_afresh(self, needed: int) -> None:
        self._tables, self._end = {}, PADDING_TABLE + 1
        if 2 * needed > len(self.entries):
            self.entries = self.entries.new_full((4 * needed, self.entries.shape[1]), self._spare_page)

    def _table_of(self, span: Span) -> _Table:
        if not self._has_room(span):
            self._tables[id(span.blocks)] = _Table(span.blocks, self._end, _room_for(span))
            self._end += _room_for(span)
        return self._tables[id(span.blocks)]

    def _changes(self, spans: Sequence[Span], tables: Sequence[_Table]) -> npt.NDArray[np.int64]:
        """A row for each: its place in `entries`, and then its pages."""
        places: list[int] = []
        pages: list[int] = []
        windows = []
        for span, table in zip(spans, tables, strict=True):
            kept = min(table.sent, span.start // BLOCK_SIZE)
            places += range(table.first + kept, table.first + len(span.blocks))
            pages += span.blocks[kept:]
            if span.windows:
                windows.append((len(places), span.windows[kept - len(span.blocks) :]))
        changes = np.full((len(places), 1 + self.entries.shape[1]), self._spare_page, np.int64)
        changes[:, 0], changes[:, 1] = places, pages
        for end, last_blocks in windows:
            changes[end - len(last_blocks) : end, 2:] = last_blocks
        return changes
