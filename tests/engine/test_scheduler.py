"""Random workloads on the scheduler alone, with a stand-in cache that remembers what each slot was computed from."""

import math
import random
from collections import Counter

import pytest

from oddsmith.engine.blocks import BlockPool
from oddsmith.engine.scheduler import Scheduler

SIZE = 4


class Simulation:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.capacity, self.seats, self.budget = rng.randint(4, 30), rng.randint(1, 8), rng.choice([1, 3, 8, 64])
        self.scheduler = Scheduler(BlockPool(self.capacity, SIZE), self.seats, self.budget)
        self.cache = [[None] * SIZE for _ in range(self.capacity)]
        self.requests = {}  # By arrival: its sequences, the length at which it ends, and its most beams.
        self.arrivals = self.completed = 0

    def arrive(self):
        rng, limit = self.rng, self.capacity * SIZE
        prompt = [rng.choice([7, 7, 7, 8]) for _ in range(rng.randint(1, limit))]
        root, cacheable = rng.choice([b"a", b"a", b"b"]), rng.choice([0, len(prompt), math.inf])
        sequences = [
            self.scheduler.add(prompt, (self.arrivals,), root, cacheable) for _ in range(rng.choice([1, 1, 3]))
        ]
        self.requests[self.arrivals] = (sequences, min(limit, len(prompt) + rng.randint(0, 12)), rng.choice([1, 5]))
        self.arrivals += 1

    def end(self, key):
        for sequence in self.requests.pop(key)[0]:
            self.scheduler.remove(sequence)

    def step(self, answered):
        plan = self.scheduler.schedule()
        assert 0 < len(plan.work) <= self.seats
        assert sum(work.length for work in plan.work) <= self.budget
        for source, target in plan.copies:
            self.cache[target] = self.cache[source][:]
        for sequence, start, length, _ in plan.work:
            for at in range(start, start + length):
                self.cache[sequence.blocks[at // SIZE].id][at % SIZE] = sequence.root, sequence.token_ids[: at + 1]
        self.scheduler.commit(plan)
        self.check()
        answered.update(work.sequence for work in plan.work if not work.sequence.gap)
        for key, (sequences, length, width) in list(self.requests.items()):
            if answered.issuperset(sequences):  # As in a beam search, all of them go on together.
                answered.difference_update(sequences)
                if len(sequences[0].token_ids) >= length:
                    self.end(key)
                    self.completed += 1
                    continue
                children = Counter(self.rng.choices(sequences, k=width))
                tokens = {parent: self.rng.sample(range(7, 12), children[parent]) for parent in sequences}
                sequences[:] = [child for parent in tokens for child in self.scheduler.branch(parent, tokens[parent])]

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
    world, answered = Simulation(seed), set()
    while world.arrivals < 25 or world.requests:
        if world.arrivals < 25 and (not world.requests or world.rng.random() < 0.2):
            world.arrive()
        world.step(answered)
        if world.requests and world.rng.random() < 0.01:
            world.end(world.rng.choice(list(world.requests)))
    assert world.completed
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
    old, new = (scheduler.add([token] * SIZE, (token,), b"", math.inf) for token in (1, 2))
    scheduler.commit(scheduler.schedule())
    for sequence in (old, new):
        scheduler.branch(sequence, [9])
    assert [work.sequence for work in scheduler.schedule().work] == [old]
    assert (scheduler.waiting, scheduler.preemptions) == ([new], 1)
