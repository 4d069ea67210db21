"""Turns a schedule into one batch for the backend, and asks it for logits."""

import itertools
from collections.abc import Iterator, Sequence

from oddsmith.backends.interface import BLOCK_SIZE, Batch, Executor, Span
from oddsmith.backends.sampler import Logits, Sampler
from oddsmith.base.arithmetic import ceil_div
from oddsmith.engine.blocks import Block
from oddsmith.engine.score_cache import ScoreCache
from oddsmith.engine.sequence import Schedule, Source

# Enough for arithmetic, not memory, to set the pace of the output layer.
_MIN_SLICE_ROWS = 32


def slots_of(blocks: Sequence[Block], start: int, end: int) -> list[int]:
    return [blocks[position // BLOCK_SIZE].id * BLOCK_SIZE + position % BLOCK_SIZE for position in range(start, end)]


class Runner:
    def __init__(self, executor: Executor, sampler: Sampler, vocab_size: int, blocks: int) -> None:
        self._executor, self.sampler = executor, sampler
        self.scores = ScoreCache(blocks)
        self.slice_rows = max(_MIN_SLICE_ROWS, executor.logits_bytes // (4 * vocab_size))

    def run(self, schedule: Schedule[Source], touched_blocks: int) -> None:
        self._executor.prepare(touched_blocks, schedule.copies)
        for source, target in schedule.copies:
            self.scores.copy_block(source, target)
        batch = Batch([], [], [])
        for sequence, start, length, draft in schedule.work:
            if length:
                batch.token_ids.extend((*sequence.token_ids[start : start + length], *draft))
                batch.slots.extend(slots_of(sequence.blocks, start, start + length + len(draft)))
                batch.spans.append(Span(start, length + len(draft), [block.id for block in sequence.blocks]))
        if batch.spans:
            self._executor.forward(batch)
            self.scores.forget(batch.slots)

    def logits(self, slots: Sequence[int]) -> Iterator[Sequence[Logits]]:
        """The logits that follow these slots, in slices of near-equal size, each made when it is asked for."""
        slices = ceil_div(len(slots), self.slice_rows)
        bounds = [len(slots) * i // slices for i in range(1, slices + 1)]
        for start, end in itertools.pairwise([0, *bounds]):
            yield self._executor.logits(slots[start:end])
