"""For each cached position, how the token after it was last scored. A cached prompt then needs no logits at all."""

from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

from oddsmith.backends.paging import BLOCK_SIZE
from oddsmith.backends.sampler import Summary
from oddsmith.base.arrays import Indexes, Ints
from oddsmith.base.machine import reserve

CACHED_TOP = 20
_RECORD = np.dtype(
    [
        ("depth", np.int32),  # How many alternatives are stored, plus one; 0 for nothing at all.
        ("token", np.int32),
        # The fields of a Summary.
        ("logits", np.float32),
        ("ranks", np.int32),
        ("peaks", np.float32),
        ("log_totals", np.float32),
        ("entropies", np.float32),
        ("top_ids", np.int32, CACHED_TOP),
        ("top_logits", np.float32, CACHED_TOP),
    ]
)
SCORE_BYTES = _RECORD.itemsize


class ScoreCache:
    def __init__(self, blocks: int) -> None:
        self._records = reserve(blocks * BLOCK_SIZE * SCORE_BYTES).view(_RECORD)

    def copy_block(self, source: int, target: int) -> None:
        by_block = self._records.reshape(-1, BLOCK_SIZE)
        by_block[target] = by_block[source]

    def forget(self, slots: Sequence[int]) -> None:
        self._records["depth"][slots] = 0

    def look_up(self, slots: Indexes, tokens: Ints, top: int) -> tuple[Summary, npt.NDArray[np.bool_]]:
        """A copy of what is stored for each slot, and whether that is for its token, with `top` alternatives."""
        records = self._records[slots]
        columns = (records[name] for name in Summary._fields)
        summary = Summary(*(column[:, :top].copy() if column.ndim == 2 else column.copy() for column in columns))
        return summary, (records["depth"] > top) & (records["token"] == tokens)

    def store(self, slots: Indexes, tokens: Ints, summary: Summary) -> None:
        top = summary.top_ids.shape[1]
        self._records["depth"][slots], self._records["token"][slots] = top + 1, tokens
        for name, column in summary._asdict().items():
            place = (slots, slice(top)) if column.ndim == 2 else slots
            self._records[name][place] = column
