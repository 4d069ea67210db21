"""Turns a schedule into one batch for the backend, and asks it for logits."""

import itertools
from collections.abc import Iterator, Sequence

from oddsmith.backends.interface import Batch, Executor, Span
from oddsmith.backends.paging import BLOCK_SIZE
from oddsmith.backends.sampler import Logits, Sampler
from oddsmith.base.arithmetic import ceil_div
from oddsmith.base.arrays import Floats
from oddsmith.decoding.continuation import Continuation
from oddsmith.engine.adapters import AdapterSelector
from oddsmith.engine.blocks import Block
from oddsmith.engine.score_cache import ScoreCache
from oddsmith.engine.sequence import Schedule, Work
from oddsmith.models.adapter import Adapter
from oddsmith.models.adapter_sites import AdapterSites

# Enough for arithmetic, not memory, to set the pace of the output layer.
_MIN_SLICE_ROWS = 32


def slots_of(blocks: Sequence[Block], start: int, end: int) -> list[int]:
    return [blocks[position // BLOCK_SIZE].id * BLOCK_SIZE + position % BLOCK_SIZE for position in range(start, end)]


def _span_of(work: Work[Continuation]) -> Span:
    sequence, start, length, draft = work
    kept = min(len(sequence.table), start // BLOCK_SIZE)  # A block before the one being written is never replaced.
    sequence.table[kept:] = [block.id for block in sequence.blocks[kept:]]
    span = Span(start, length + len(draft), sequence.table)
    if sequence.windows:
        span = span._replace(windows=[block.pages for block in sequence.windows])
    if sequence.state is not None:
        saves = {**sequence.saves, start + length: sequence.state}
        span = span._replace(state=sequence.state.pages, saves=[(end, saves[end].pages) for end in sorted(saves)])
    return span


class Runner:
    def __init__(
        self, executor: Executor, sampler: Sampler, vocab_size: int, blocks: int, sites: AdapterSites | None
    ) -> None:
        self._executor, self.sampler = executor, sampler
        self._selector = AdapterSelector(sites) if sites else None
        self.scores = ScoreCache(blocks)
        self.slice_rows = max(_MIN_SLICE_ROWS, executor.logits_bytes // (4 * vocab_size))

    def close(self) -> None:
        """Frees the cache at once, though a core may still hold the runner."""
        del self._executor, self._selector, self.scores

    def run(self, schedule: Schedule[Continuation], touched_pages: int) -> None:
        self._executor.prepare(touched_pages, schedule.copies)
        for source, target in schedule.copies:
            self.scores.copy_block(source, target)
        batch, adapters = Batch([], [], []), []
        for work in schedule.work:
            sequence, start, length, draft = work
            if length:
                batch.token_ids.extend((*sequence.token_ids[start : start + length], *draft))
                batch.slots.extend(slots_of(sequence.blocks, start, start + length + len(draft)))
                batch.spans.append(_span_of(work))
                adapters += [sequence.source.request.adapter] * (length + len(draft))
        if batch.spans:
            self._select(adapters)
            self._executor.forward(batch)
            self.scores.forget(batch.slots)

    def hidden_states(self, slots: Sequence[int]) -> Floats:
        return self._executor.hidden_states(slots)

    def logits(self, slots: Sequence[int], adapters: Sequence[Adapter | None]) -> Iterator[Sequence[Logits]]:
        """The logits that follow these slots, in slices of near-equal size, each made when it is asked for."""
        slices = ceil_div(len(slots), self.slice_rows)
        bounds = [len(slots) * i // slices for i in range(1, slices + 1)]
        for start, end in itertools.pairwise([0, *bounds]):
            self._select(adapters[start:end])
            yield self._executor.logits(slots[start:end])

    def _select(self, adapters: Sequence[Adapter | None]) -> None:
        if self._selector:
            self._selector.select(adapters)
