"""The sampler's primitives on the host. A row is a NumPy array."""

from collections.abc import Sequence

import numpy as np

from oddsmith.backends.native.kernels import Kernels
from oddsmith.backends.sampler import Draw, Edits, Summary
from oddsmith.base.arrays import Floats, Ints


class NativeSampler:
    def __init__(self, kernels: Kernels) -> None:
        self._module, self._pool = kernels.module, kernels.pool

    def edited(self, rows: Sequence[Floats], edits: Sequence[Edits]) -> list[Floats]:
        copies = [row.copy() for row in rows]
        with np.errstate(all="ignore"):  # What overflows fails its request at the draw; it need not warn too.
            for logits, own in zip(copies, edits, strict=True):
                _add_biases_and_penalties(logits, own)
                self._mask(logits, own)
        return copies

    def _mask(self, logits: Floats, edits: Edits) -> None:
        for mask in edits.allowed:
            self._module.mask(logits, mask)
        for ids in edits.banned:
            logits[ids] = -np.inf
        for ids in edits.postponed:
            before = logits[ids]
            logits[ids] = -np.inf
            if logits.max() == -np.inf:
                logits[ids] = before

    def summarize(self, rows: Sequence[Floats], tokens: Sequence[int], k: int) -> Summary:
        return Summary(*self._pool.summarize(rows, tokens, k))

    def draw(self, rows: Sequence[Floats], draws: Sequence[Draw]) -> list[int]:
        return list(self._pool.draw(rows, draws))

    def gather(self, rows: Sequence[Floats], ids: Ints) -> Floats:
        return np.stack([row[own] for row, own in zip(rows, ids, strict=True)])

    def ranks(self, rows: Sequence[Floats], logits: Floats) -> Ints:
        counts = [[np.count_nonzero(row >= logit) for logit in own] for row, own in zip(rows, logits, strict=True)]
        return np.array(counts, np.int32)

    def survivors(self, row: Floats) -> Ints:
        return np.flatnonzero(row > -np.inf).astype(np.int32)

    def to_host(self, rows: Sequence[Floats]) -> Floats:
        return np.stack(rows)

    def overwrite(self, row: Floats, values: Floats) -> None:
        row[:] = values


def _add_biases_and_penalties(logits: Floats, edits: Edits) -> None:
    if edits.bias:
        logits[edits.bias.ids] += edits.bias.amounts
    if edits.repetition:
        ids, penalty = edits.repetition
        seen = logits[ids]
        logits[ids] = np.where(seen > 0, seen / penalty, seen * penalty)
    if edits.counts:
        ids, counts, frequency, presence = edits.counts
        logits[ids] = logits[ids] - frequency * counts - presence
