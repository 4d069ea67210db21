"""Decides which tokens each step computes.

There is no prefill phase and no decode phase. A sequence has tokens, some of them computed, and one budget closes the
gaps. A running sequence with no gap is waiting to be told its next token, as a beam does until its round ends.

No caller can starve another. Each has its first sequence served before any has a second, and a prompt leaves half of
what remains of the budget to those behind it, for as much as they can use.
"""

import bisect
import itertools
from collections import Counter
from collections.abc import Iterator
from operator import attrgetter, itemgetter
from typing import Generic, NamedTuple

from oddsmith.base.arithmetic import ceil_div
from oddsmith.base.sequences import shared_length
from oddsmith.engine.cache import WORTH_SHARING, Cache
from oddsmith.engine.sequence import Rank, Schedule, Sequence, Source, Work

_RANK = attrgetter("rank")


class _Turn(NamedTuple, Generic[Source]):
    sequence: Sequence[Source]
    is_callers_first: bool


class Scheduler(Generic[Source]):
    def __init__(self, cache: Cache[Source], max_sequences: int) -> None:
        self.cache = cache
        self.running: list[Sequence[Source]] = []
        self.waiting: list[Sequence[Source]] = []
        self.preemptions = 0
        self._max_sequences, self._token_budget = max_sequences, cache.footprint.token_budget
        self._serial = itertools.count()

    def add(self, source: Source, rank: Rank, root: bytes, cacheable: float) -> Sequence[Source]:
        sequence = Sequence(source, rank._replace(serial=next(self._serial)), root, cacheable, len(source.token_ids))
        bisect.insort(self.waiting, sequence, key=_RANK)
        return sequence

    def remove(self, sequence: Sequence[Source]) -> None:
        queue = self.running if sequence.blocks else self.waiting
        at = bisect.bisect_left(queue, sequence.rank, key=_RANK)
        if queue[at : at + 1] == [sequence]:  # One that was preempted with no gap is in neither.
            del queue[at]
        self.cache.release(sequence)

    def branch(self, sequence: Sequence[Source], successors: list[Source]) -> list[Sequence[Source]]:
        """Replaces a computed sequence by one for each successor, which is a token longer. They share its blocks."""
        if not successors:
            self.remove(sequence)
            return []
        sequence.source, branches = successors[0], [sequence]
        for successor in successors[1:]:
            branches.append(self.cache.fork(sequence, successor, sequence.rank._replace(serial=next(self._serial))))
        for branch in branches:
            if not branch.blocks:
                bisect.insort(self.waiting, branch, key=_RANK)
            elif branch is not sequence:
                bisect.insort(self.running, branch, key=_RANK)
        return branches

    def schedule(self) -> Schedule[Source]:
        schedule, turns, preemptions = Schedule[Source](self._token_budget), self._turns(), self.preemptions
        is_shared = any(turn.sequence.rank.group != turns[0].sequence.rank.group for turn in turns)
        streams = {sequence for sequence, is_callers_first in turns if is_callers_first and sequence.gap == 1}
        is_admitting = True
        for index, (sequence, _) in enumerate(turns):
            if not self._has_room(schedule):
                break
            streams.discard(sequence)
            share = max(1, ceil_div(schedule.budget - len(streams), 2)) if is_shared else schedule.budget
            if sequence.blocks:
                self._continue(schedule, turns, index, share)
            elif is_admitting and self.preemptions == preemptions:
                is_admitting = self._admit(schedule, turns, index, share)
        self._use_up_budget(schedule)
        if self.cache.needs_stops:
            self._plan_stops(schedule)
        return schedule

    def add_draft(self, schedule: Schedule[Source], index: int, tokens: list[int]) -> None:
        """Adds a guess to work that ends its sequence, if there is room to spare."""
        sequence, start, length, _ = work = schedule.work[index]
        if len(tokens) <= schedule.budget and self.cache.claim_draft(sequence, start + length, len(tokens)):
            schedule.work[index] = work._replace(draft=tuple(tokens))
            schedule.budget -= len(tokens)

    def commit(self, schedule: Schedule[Source]) -> None:
        for sequence, start, length, _ in schedule.work:
            self.cache.mark_computed(sequence, start + length)

    def _has_room(self, schedule: Schedule[Source]) -> bool:
        return schedule.budget > 0 and len(schedule.work) < self._max_sequences

    def _turns(self) -> list[_Turn[Source]]:
        """The order of service. Sequences are preempted from its far end."""
        keyed, ahead = [], Counter[tuple[int, int]]()
        for sequence in itertools.chain(self.running, self._next_waiting()):
            priority, caller = group = sequence.rank.group
            # An idle sequence is never a caller's first, which can then always take its blocks and go on.
            place = ahead[group] if sequence.gap else max(1, ahead[group])
            keyed.append(((place > 0, priority, place, caller), _Turn(sequence, place == 0)))
            if sequence.gap:
                ahead[group] += 1
        return [turn for _, turn in sorted(keyed, key=itemgetter(0))]

    def _next_waiting(self) -> Iterator[Sequence[Source]]:
        """The first few of each caller, however long the queue is."""
        bounds = [0]
        while bounds[-1] < len(self.waiting) and len(bounds) <= self._max_sequences:
            group = self.waiting[bounds[-1]].rank.group
            bounds.append(bisect.bisect_right(self.waiting, group, key=attrgetter("rank.group")))
        for start, end in itertools.pairwise(bounds):
            yield from self.waiting[start : min(end, start + ceil_div(self._max_sequences, len(bounds) - 1))]

    def _continue(self, schedule: Schedule[Source], turns: list[_Turn[Source]], index: int, share: int) -> None:
        sequence = turns[index].sequence
        if not sequence.gap:
            return
        end = sequence.computed + min(sequence.gap, share)
        if self._make_room(sequence, end, _last_first(turns, index)):
            self._assign(schedule, sequence, end)
        else:
            self._preempt(sequence)

    def _admit(self, schedule: Schedule[Source], turns: list[_Turn[Source]], index: int, share: int) -> bool:
        """False if the sequence lacks memory. Those behind it then wait too, lest it wait for ever."""
        sequence, is_callers_first = turns[index]
        match = self.cache.find(sequence)
        if _is_being_computed(sequence, match.length, schedule):
            return True
        self.cache.resume(sequence, match)
        victims = _last_first(turns, index) if is_callers_first else iter(())
        # Room for all of it, lest it be started only to be preempted.
        if not self._make_room(sequence, len(sequence.token_ids), victims):
            self.cache.release(sequence)
            return False
        del self.waiting[bisect.bisect_left(self.waiting, sequence.rank, key=_RANK)]
        bisect.insort(self.running, sequence, key=_RANK)
        self._assign(schedule, sequence, match.length + min(sequence.gap, share))
        return True

    def _make_room(self, sequence: Sequence[Source], end: int, victims: Iterator[Sequence[Source]]) -> bool:
        while self.cache.pages_needed(sequence, end) > self.cache.pool.available:
            if (victim := next(victims, None)) is None:
                return False
            self._preempt(victim)
        return True

    def _use_up_budget(self, schedule: Schedule[Source]) -> None:
        """What those behind them did not need goes back to the prompts, in order."""
        for index, work in enumerate(schedule.work):
            end = work.start + work.length
            if end == len(work.sequence.token_ids):
                continue
            room = self.cache.room_after(work.sequence, end)
            if more := min(schedule.budget, room, len(work.sequence.token_ids) - end):
                self.cache.claim(work.sequence, end, end + more)
                schedule.work[index] = work._replace(length=work.length + more)
                schedule.budget -= more

    def _plan_stops(self, schedule: Schedule[Source]) -> None:
        """A sequence that still waits will want to start where it branches off one that is being computed."""
        waiting = list(self._next_waiting())
        for sequence, start, length, _ in schedule.work:
            if sequence.gap > 1:
                forks = (_shared_length(sequence, other, start) for other in waiting)
                sequence.stops.update(fork for fork in forks if fork >= WORTH_SHARING)
            self.cache.claim_snapshots(sequence, start, start + length)

    def _assign(self, schedule: Schedule[Source], sequence: Sequence[Source], end: int) -> None:
        start = sequence.computed
        self.cache.make_writable(sequence, schedule.copies)
        self.cache.claim(sequence, start, end)
        schedule.work.append(Work(sequence, start, end - start))
        schedule.budget -= end - start

    def _preempt(self, sequence: Sequence[Source]) -> None:
        del self.running[bisect.bisect_left(self.running, sequence.rank, key=_RANK)]
        if sequence.gap:
            bisect.insort(self.waiting, sequence, key=_RANK)
        self.cache.release(sequence)
        self.preemptions += 1


def _last_first(turns: list[_Turn[Source]], index: int) -> Iterator[Sequence[Source]]:
    """The running sequences whose turns come after this one."""
    for later in range(len(turns) - 1, index, -1):
        if turns[later].sequence.blocks:
            yield turns[later].sequence


def _shared_length(sequence: Sequence[Source], other: Sequence[Source], start: int) -> int:
    """How many tokens they share, if that is more than `start`, and otherwise 0."""
    if other.root != sequence.root or other.token_ids[: start + 1] != sequence.token_ids[: start + 1]:
        return 0
    return shared_length(sequence.token_ids, other.token_ids)


def _is_being_computed(sequence: Sequence[Source], found: int, schedule: Schedule[Source]) -> bool:
    """Whether the schedule already holds the next tokens that this sequence lacks."""
    tokens = sequence.token_ids
    end = min(len(tokens), found + WORTH_SHARING)
    return found < end and any(
        start < end
        and other.token_ids[found:end] == tokens[found:end]
        and other.root == sequence.root
        and other.token_ids[:found] == tokens[:found]
        for other, start, _, _ in schedule.work
    )
