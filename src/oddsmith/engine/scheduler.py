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
from typing import NamedTuple

from oddsmith.engine.blocks import Block, BlockPool

# Sharing fewer tokens than this is not worth waiting a step for.
_WORTH_WAITING_FOR = 8
_ORDER = attrgetter("order")


@dataclass(eq=False)
class Sequence:
    token_ids: list[int]
    order: tuple[int, ...]
    """Lower goes first, and is preempted last."""
    root: bytes
    """Sequences share blocks only if they have the same root."""
    cacheable: float = math.inf
    """Blocks that start within this many tokens stay in the prefix cache after it."""
    blocks: list[Block] = field(default_factory=list)
    computed: int = 0

    @property
    def gap(self) -> int:
        return len(self.token_ids) - self.computed


class Work(NamedTuple):
    sequence: Sequence
    start: int
    length: int
    """0 for a sequence that was found whole in the prefix cache."""
    draft: tuple[int, ...] = ()
    """Guessed tokens, computed after the real ones. They are no part of the sequence until they are accepted."""


@dataclass
class Plan:
    budget: int
    work: list[Work] = field(default_factory=list)
    copies: list[tuple[int, int]] = field(default_factory=list)
    """(source, target) blocks, to copy in this order before anything is written."""


class Scheduler:
    def __init__(self, pool: BlockPool, max_sequences: int, token_budget: int) -> None:
        self.pool = pool
        self.running: list[Sequence] = []
        self.waiting: list[Sequence] = []
        self.preemptions = 0
        self._max_sequences, self._token_budget = max_sequences, token_budget
        self._serial = itertools.count()

    def add(self, token_ids: list[int], rank: tuple[int, ...], root: bytes, cacheable: float) -> Sequence:
        sequence = Sequence(token_ids[:], (*rank, next(self._serial)), root, cacheable)
        bisect.insort(self.waiting, sequence, key=_ORDER)
        return sequence

    def remove(self, sequence: Sequence) -> None:
        queue = self.running if sequence.blocks else self.waiting
        at = bisect.bisect_left(queue, sequence.order, key=_ORDER)
        if queue[at : at + 1] == [sequence]:  # One that was preempted with no gap is in neither.
            del queue[at]
        self._release(sequence)

    def branch(self, sequence: Sequence, tokens: list[int]) -> list[Sequence]:
        """Replaces a computed sequence by one for each of `tokens`. They share its blocks."""
        if not tokens:
            self.remove(sequence)
            return []
        branches = [sequence]
        for _ in tokens[1:]:
            order = (*sequence.order[:-1], next(self._serial))
            branches.append(replace(sequence, token_ids=sequence.token_ids[:], order=order, blocks=sequence.blocks[:]))
            for block in sequence.blocks:
                self.pool.hold(block)
        for branch, token in zip(branches, tokens, strict=True):
            branch.token_ids.append(token)
            if not branch.blocks:
                bisect.insort(self.waiting, branch, key=_ORDER)
            elif branch is not sequence:
                bisect.insort(self.running, branch, key=_ORDER)
        return branches

    def schedule(self) -> Plan:
        plan, preemptions = Plan(self._token_budget), self.preemptions
        for sequence in self.running:  # Preemption shortens the list from its far end.
            if sequence.gap and self._has_room(plan):
                end = sequence.computed + min(sequence.gap, plan.budget)
                while sequence.blocks and self._blocks_needed(sequence, end) > self.pool.available:
                    self._preempt_newest()
                if sequence.blocks:
                    self._assign(plan, sequence, end)
        if self.preemptions == preemptions:
            self._admit(plan)
        # All that run are idle, waiting on a sequence that needs their blocks.
        while self.waiting and not plan.work:
            self._admit(plan)
            if not plan.work:
                self._preempt_newest()
        return plan

    def add_draft(self, plan: Plan, index: int, tokens: list[int]) -> None:
        """Adds a guess to work that ends its sequence, if there is room to spare."""
        sequence, start, length, _ = work = plan.work[index]
        end = start + length + len(tokens)
        if len(tokens) <= plan.budget and -(-end // self.pool.block_size) - len(sequence.blocks) <= self.pool.available:
            self._claim(sequence, start, end)
            plan.work[index] = work._replace(draft=tuple(tokens))
            plan.budget -= len(tokens)

    def commit(self, plan: Plan) -> None:
        for sequence, start, length, _ in plan.work:
            self.mark_computed(sequence, start + length)

    def mark_computed(self, sequence: Sequence, end: int) -> None:
        """Opens its blocks to other sequences, up to `end`."""
        size, start = self.pool.block_size, sequence.computed
        sequence.computed = end
        for index in range(start // size, -(-end // size) if end > start else 0):
            prefix = sequence.blocks[index - 1].key if index else sequence.root
            tokens = sequence.token_ids[index * size : min(end, (index + 1) * size)]
            self.pool.publish(sequence.blocks[index], prefix, tokens)

    def drop_draft(self, sequence: Sequence) -> None:
        """Gives back what was claimed beyond the computed tokens. No one else has seen it."""
        while len(sequence.blocks) > -(-sequence.computed // self.pool.block_size):
            self._release_last(sequence)
        if sequence.blocks:
            sequence.blocks[-1].claimed = len(sequence.blocks[-1].tokens)

    def _has_room(self, plan: Plan) -> bool:
        return plan.budget > 0 and len(plan.work) < self._max_sequences

    def _admit(self, plan: Plan) -> None:
        at = 0
        while at < min(len(self.waiting), self._max_sequences) and self._has_room(plan):
            sequence = self.waiting[at]
            blocks, found = self.pool.find(sequence.root, sequence.token_ids)
            if _is_being_computed(sequence, found, plan):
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
            self._assign(plan, sequence, found + min(sequence.gap, plan.budget))

    def _must_copy(self, sequence: Sequence) -> bool:
        """Whether its last block goes on with someone else's tokens."""
        used = sequence.computed % self.pool.block_size
        return bool(used and sequence.gap) and sequence.blocks[-1].claimed > used

    def _blocks_needed(self, sequence: Sequence, end: int) -> int:
        spare = self._must_copy(sequence) and sequence.blocks[-1].holders > 1
        return -(-end // self.pool.block_size) - len(sequence.blocks) + spare

    def _assign(self, plan: Plan, sequence: Sequence, end: int) -> None:
        blocks, start = sequence.blocks, sequence.computed
        if self._must_copy(sequence):
            # Released first, so that a full cache can hand the same block back.
            source = blocks[-1]
            self._release_last(sequence)
            blocks.append(self.pool.allocate())
            plan.copies.append((source.id, blocks[-1].id))
        self._claim(sequence, start, end)
        plan.work.append(Work(sequence, start, end - start))
        plan.budget -= end - start

    def _claim(self, sequence: Sequence, start: int, end: int) -> None:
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

    def _release_last(self, sequence: Sequence) -> None:
        block = sequence.blocks.pop()
        self.pool.release(block, keep=len(sequence.blocks) * self.pool.block_size < sequence.cacheable)

    def _release(self, sequence: Sequence) -> None:
        # From the end, so that a block is evicted before the ones it follows.
        while sequence.blocks:
            self._release_last(sequence)
        sequence.computed = 0


def _is_being_computed(sequence: Sequence, found: int, plan: Plan) -> bool:
    """Whether the plan already holds the next tokens that this sequence lacks."""
    tokens = sequence.token_ids
    end = min(len(tokens), found + _WORTH_WAITING_FOR)
    return found < end and any(
        start < end
        and other.token_ids[found:end] == tokens[found:end]
        and other.root == sequence.root
        and other.token_ids[:found] == tokens[:found]
        for other, start, _, _ in plan.work
    )
