"""Decides which tokens each step computes.

There is no prefill phase and no decode phase. A sequence has tokens, some of them computed, and
one budget closes the gaps, oldest sequence first. A running sequence with no gap is waiting to be
told its next token, as a beam does until its round ends.
"""

import bisect
import itertools
import math
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Generic, NamedTuple, Protocol, TypeVar

from oddsmith.engine.blocks import Block, BlockPool

# Sharing fewer tokens than this is not worth waiting a step for.
_WORTH_WAITING_FOR = 8
_ORDER = attrgetter("order")


class HasTokens(Protocol):
    token_ids: list[int]


Source = TypeVar("Source", bound=HasTokens)


@dataclass(eq=False)
class Sequence(Generic[Source]):
    """A place in the cache for tokens that its source owns."""

    source: Source
    order: tuple[int, ...]
    """Lower goes first, and is preempted last."""
    root: bytes
    """Sequences share blocks only if they have the same root."""
    cacheable: float = math.inf
    """Blocks that start within this many tokens stay in the prefix cache after it."""
    blocks: list[Block] = field(default_factory=list)
    computed: int = 0

    @property
    def token_ids(self) -> list[int]:
        return self.source.token_ids

    @property
    def gap(self) -> int:
        return len(self.source.token_ids) - self.computed


class Work(NamedTuple, Generic[Source]):
    sequence: Sequence[Source]
    start: int
    length: int
    """0 for a sequence that was found whole in the prefix cache."""
    draft: tuple[int, ...] = ()
    """Guessed tokens, computed after the real ones. They are no part of the sequence until they are accepted."""


@dataclass
class Schedule(Generic[Source]):
    budget: int
    work: list[Work[Source]] = field(default_factory=list)
    copies: list[tuple[int, int]] = field(default_factory=list)
    """(source, target) blocks, to copy in this order before anything is written."""


class Scheduler(Generic[Source]):
    def __init__(self, pool: BlockPool, max_sequences: int, token_budget: int) -> None:
        self.pool = pool
        self.running: list[Sequence[Source]] = []
        self.waiting: list[Sequence[Source]] = []
        self.preemptions = 0
        self._max_sequences, self._token_budget = max_sequences, token_budget
        self._serial = itertools.count()

    def add(self, source: Source, rank: tuple[int, ...], root: bytes, cacheable: float) -> Sequence[Source]:
        sequence = Sequence(source, (*rank, next(self._serial)), root, cacheable)
        bisect.insort(self.waiting, sequence, key=_ORDER)
        return sequence

    def remove(self, sequence: Sequence[Source]) -> None:
        queue = self.running if sequence.blocks else self.waiting
        at = bisect.bisect_left(queue, sequence.order, key=_ORDER)
        if queue[at : at + 1] == [sequence]:  # One that was preempted with no gap is in neither.
            del queue[at]
        self._release(sequence)

    def branch(self, sequence: Sequence[Source], successors: list[Source]) -> list[Sequence[Source]]:
        """Replaces a computed sequence by one for each successor, which is a token longer. They share its blocks."""
        if not successors:
            self.remove(sequence)
            return []
        sequence.source, branches = successors[0], [sequence]
        for successor in successors[1:]:
            order = (*sequence.order[:-1], next(self._serial))
            branches.append(replace(sequence, source=successor, order=order, blocks=sequence.blocks[:]))
            for block in sequence.blocks:
                self.pool.hold(block)
        for branch in branches:
            if not branch.blocks:
                bisect.insort(self.waiting, branch, key=_ORDER)
            elif branch is not sequence:
                bisect.insort(self.running, branch, key=_ORDER)
        return branches

    def schedule(self) -> Schedule[Source]:
        schedule, preemptions = Schedule[Source](self._token_budget), self.preemptions
        for sequence in self.running:  # Preemption shortens the list from its far end.
            if sequence.gap and self._has_room(schedule):
                end = sequence.computed + min(sequence.gap, schedule.budget)
                while sequence.blocks and self._blocks_needed(sequence, end) > self.pool.available:
                    self._preempt_newest()
                if sequence.blocks:
                    self._assign(schedule, sequence, end)
        if self.preemptions == preemptions:
            self._admit(schedule)
        # All that run are idle, waiting on a sequence that needs their blocks.
        while self.waiting and not schedule.work:
            self._admit(schedule)
            if not schedule.work:
                self._preempt_newest()
        return schedule

    def add_draft(self, schedule: Schedule[Source], index: int, tokens: list[int]) -> None:
        """Adds a guess to work that ends its sequence, if there is room to spare."""
        sequence, start, length, _ = work = schedule.work[index]
        end = start + length + len(tokens)
        new_blocks = self.pool.blocks_for(end) - len(sequence.blocks)
        if len(tokens) <= schedule.budget and new_blocks <= self.pool.available:
            self._claim(sequence, start, end)
            schedule.work[index] = work._replace(draft=tuple(tokens))
            schedule.budget -= len(tokens)

    def commit(self, schedule: Schedule[Source]) -> None:
        for sequence, start, length, _ in schedule.work:
            self.mark_computed(sequence, start + length)

    def mark_computed(self, sequence: Sequence[Source], end: int) -> None:
        """Opens its blocks to other sequences, up to `end`."""
        size, start = self.pool.block_size, sequence.computed
        if end == start:
            return
        sequence.computed = end
        for index in range(start // size, self.pool.blocks_for(end)):
            prefix = sequence.blocks[index - 1].key if index else sequence.root
            tokens = sequence.token_ids[index * size : min(end, (index + 1) * size)]
            self.pool.publish(sequence.blocks[index], prefix, tokens)

    def drop_draft(self, sequence: Sequence[Source]) -> None:
        """Gives back what was claimed beyond the computed tokens. No one else has seen it."""
        while len(sequence.blocks) > self.pool.blocks_for(sequence.computed):
            self._release_last(sequence)
        if sequence.blocks:
            sequence.blocks[-1].claimed = len(sequence.blocks[-1].tokens)

    def _has_room(self, schedule: Schedule[Source]) -> bool:
        return schedule.budget > 0 and len(schedule.work) < self._max_sequences

    def _admit(self, schedule: Schedule[Source]) -> None:
        at = 0
        while at < min(len(self.waiting), self._max_sequences) and self._has_room(schedule):
            sequence = self.waiting[at]
            blocks, found = self.pool.find(sequence.root, sequence.token_ids)
            if _is_being_computed(sequence, found, schedule):
                at += 1
                continue
            sequence.blocks, sequence.computed = blocks, found
            for block in blocks:
                self.pool.hold(block)
            # Room for all of it, lest it be started only to be preempted.
            if self._blocks_needed(sequence, len(sequence.token_ids)) > self.pool.available:
                self._release(sequence)
                return
            bisect.insort(self.running, self.waiting.pop(at), key=_ORDER)
            self._assign(schedule, sequence, found + min(sequence.gap, schedule.budget))

    def _must_copy(self, sequence: Sequence[Source]) -> bool:
        """Whether its last block goes on with someone else's tokens."""
        used = sequence.computed % self.pool.block_size
        return bool(used and sequence.gap) and sequence.blocks[-1].claimed > used

    def _blocks_needed(self, sequence: Sequence[Source], end: int) -> int:
        needed = self.pool.blocks_for(end) - len(sequence.blocks)
        if self._must_copy(sequence) and sequence.blocks[-1].holders > 1:  # Else the copy can take its place.
            needed += 1
        return needed

    def _assign(self, schedule: Schedule[Source], sequence: Sequence[Source], end: int) -> None:
        blocks, start = sequence.blocks, sequence.computed
        if self._must_copy(sequence):
            # Released first, so that a full cache can hand the same block back.
            source = blocks[-1]
            self._release_last(sequence)
            blocks.append(self.pool.allocate())
            schedule.copies.append((source.id, blocks[-1].id))
        self._claim(sequence, start, end)
        schedule.work.append(Work(sequence, start, end - start))
        schedule.budget -= end - start

    def _claim(self, sequence: Sequence[Source], start: int, end: int) -> None:
        size, blocks = self.pool.block_size, sequence.blocks
        while len(blocks) * size < end:
            blocks.append(self.pool.allocate())
        for index in range(start // size, len(blocks)):
            blocks[index].claimed = max(blocks[index].claimed, min(size, end - index * size))

    def _preempt_newest(self) -> None:
        sequence = self.running.pop()
        if sequence.gap:
            bisect.insort(self.waiting, sequence, key=_ORDER)
        self._release(sequence)
        self.preemptions += 1

    def _release_last(self, sequence: Sequence[Source]) -> None:
        block = sequence.blocks.pop()
        self.pool.release(block, keep=len(sequence.blocks) * self.pool.block_size < sequence.cacheable)

    def _release(self, sequence: Sequence[Source]) -> None:
        # From the end, so that a block is evicted before the ones it follows.
        while sequence.blocks:
            self._release_last(sequence)
        sequence.computed = 0


def _is_being_computed(sequence: Sequence[Source], found: int, schedule: Schedule[Source]) -> bool:
    """Whether the schedule already holds the next tokens that this sequence lacks."""
    tokens = sequence.token_ids
    end = min(len(tokens), found + _WORTH_WAITING_FOR)
    return found < end and any(
        start < end
        and other.token_ids[found:end] == tokens[found:end]
        and other.root == sequence.root
        and other.token_ids[:found] == tokens[:found]
        for other, start, _, _ in schedule.work
    )
