"""Random workloads on the scheduler alone, with a stand-in cache that remembers what each slot was computed from."""

import math
import random
from collections import Counter
from dataclasses import dataclass

import pytest

from oddsmith.engine.blocks import BlockPool
from oddsmith.engine.scheduler import Scheduler
from oddsmith.engine.sequence import Rank

SIZE = 4


@dataclass(eq=False)
class Tokens:
    token_ids: list[int]


def longer(sequence, tokens):
    return [Tokens([*sequence.token_ids, token]) for token in tokens]


class Simulation:
    def __init__(self, seed, priorities=(0,)):
        self.priorities = priorities
        self.rng = rng = random.Random(seed)
        self.capacity, self.seats, self.budget = rng.randint(4, 30), rng.randint(1, 8), rng.choice([1, 3, 8, 64])
        self.scheduler = Scheduler(BlockPool(self.capacity, SIZE), self.seats, self.budget)
        self.cache = [[None] * SIZE for _ in range(self.capacity)]
        self.requests = {}  # By arrival: its sequences, the length at which it ends, and its most beams.
        self.arrivals = self.completed = self.accepted = 0

    def arrive(self):
        rng, limit = self.rng, self.capacity * SIZE
        prompt = [rng.choice([7, 7, 7, 8]) for _ in range(rng.randint(1, limit))]
        root, cacheable = rng.choice([b"a", b"a", b"b"]), rng.choice([0, len(prompt), math.inf])
        # Some join the caller before them.
        rank = Rank(rng.choice(self.priorities), self.arrivals - self.arrivals % rng.choice([1, 3]), self.arrivals)
        sequences = [self.scheduler.add(Tokens(prompt[:]), rank, root, cacheable) for _ in range(rng.choice([1, 1, 3]))]
        self.requests[self.arrivals] = (sequences, min(limit, len(prompt) + rng.randint(0, 12)), rng.choice([1, 5]))
        self.arrivals += 1

    def end(self, key):
        for sequence in self.requests.pop(key)[0]:
            self.scheduler.remove(sequence)

    def step(self, answered):
        schedule = self.scheduler.schedule()
        self.draft(schedule)
        assert 0 < len(schedule.work) <= self.seats
        assert sum(work.length + len(work.draft) for work in schedule.work) <= self.budget
        for source, target in schedule.copies:
            self.cache[target] = self.cache[source][:]
        for sequence, start, length, draft in schedule.work:
            tokens = [*sequence.token_ids, *draft]
            for at in range(start, start + length + len(draft)):
                self.cache[sequence.blocks[at // SIZE].id][at % SIZE] = sequence.root, tokens[: at + 1]
        self.scheduler.commit(schedule)
        self.verify(schedule)
        self.check()
        answered.update(work.sequence for work in schedule.work if not work.sequence.gap)
        for key, (sequences, length, width) in list(self.requests.items()):
            if answered.issuperset(sequences):  # As in a beam search, all of them go on together.
                answered.difference_update(sequences)
                if len(sequences[0].token_ids) >= length:
                    self.end(key)
                    self.completed += 1
                    continue
                children = Counter(self.rng.choices(sequences, k=width))
                tokens = {parent: self.rng.sample(range(7, 12), children[parent]) for parent in sequences}
                sequences[:] = [
                    child
                    for parent in tokens
                    for child in self.scheduler.branch(parent, longer(parent, tokens[parent]))
                ]

    def draft(self, schedule):
        """For sequences that go on alone, as samples do."""
        for index, (sequence, start, length, _) in enumerate(schedule.work):
            sequences, final_length, _ = self.requests[sequence.rank.request]
            most = min(2 * SIZE, final_length - len(sequence.token_ids))
            if length and start + length == len(sequence.token_ids) and len(sequences) == 1 and most > 0:
                self.scheduler.add_draft(schedule, index, self.rng.choices([7, 7, 8], k=self.rng.randint(1, most)))

    def verify(self, schedule):
        """Accepts the start of each draft, a token at a time, and drops the rest."""
        for sequence, _, _, draft in schedule.work:
            for token in draft[: self.rng.randint(0, len(draft))]:
                self.scheduler.branch(sequence, longer(sequence, [token]))
                self.scheduler.mark_computed(sequence, len(sequence.token_ids))
                self.accepted += 1
            if draft:
                self.scheduler.drop_draft(sequence)
                assert len(sequence.blocks) == self.scheduler.pool.blocks_for(sequence.computed)

    def check(self):
        pool, holders = self.scheduler.pool, Counter()
        for sequence in (s for sequences, _, _ in self.requests.values() for s in sequences):
            holders.update(sequence.blocks)
            for at in range(sequence.computed):
                assert self.cache[sequence.blocks[at // SIZE].id][at % SIZE] == (
                    sequence.root,
                    sequence.token_ids[: at + 1],
                )
        assert pool.held == len(holders)
        assert all(block.holders == count for block, count in holders.items())


@pytest.mark.parametrize("seed", range(60))
def test_no_block_leaks_or_holds_the_wrong_tokens(seed):
    world, answered = Simulation(seed, priorities=range(1 + seed % 3)), set()
    while world.arrivals < 25 or world.requests:
        if world.arrivals < 25 and (not world.requests or world.rng.random() < 0.2):
            world.arrive()
        world.step(answered)
        if world.requests and world.rng.random() < 0.01:
            world.end(world.rng.choice(list(world.requests)))
    assert world.completed
    assert world.accepted or world.budget <= 3
    assert (world.scheduler.pool.held, world.scheduler.running, world.scheduler.waiting) == (0, [], [])


@pytest.mark.parametrize("seed", range(30))
def test_no_request_starves_under_endless_arrivals(seed):
    world, answered = Simulation(seed), set()
    for _ in range(20_000):
        while len(world.requests) < 10:
            world.arrive()
        world.step(answered)
        if min(world.requests, default=math.inf) >= 15:
            break
    assert min(world.requests, default=math.inf) >= 15


def test_running_sequences_go_first_and_the_newest_is_preempted():
    scheduler = Scheduler(BlockPool(2, SIZE), 8, 100)
    old, new = (scheduler.add(Tokens([token] * SIZE), Rank(0, token, token), b"", math.inf) for token in (1, 2))
    scheduler.commit(scheduler.schedule())
    for sequence in (old, new):
        scheduler.branch(sequence, longer(sequence, [9]))
    assert [work.sequence for work in scheduler.schedule().work] == [old]
    assert (scheduler.waiting, scheduler.preemptions) == ([new], 1)
