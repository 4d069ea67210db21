"""Random workloads on the scheduler alone, with a stand-in cache that remembers what each page was computed from."""

import math
import random
from collections import Counter
from dataclasses import dataclass

import pytest

from oddsmith.engine.cache import Cache
from oddsmith.engine.footprint import Footprint
from oddsmith.engine.runner import _span_of
from oddsmith.engine.scheduler import Scheduler
from oddsmith.engine.sequence import Rank

SIZE = 4
KINDS = {
    "attention": lambda rng: {},
    "windows": lambda rng: {"window": rng.choice([1, 4, 6, 13]), "window_pages": rng.randint(1, 3)},
    "states": lambda rng: {"state_pages": rng.randint(1, 5)},
    "both": lambda rng: KINDS["windows"](rng) | KINDS["states"](rng),
}


@dataclass(eq=False)
class Tokens:
    token_ids: list[int]


def longer(sequence, tokens):
    return [Tokens([*sequence.token_ids, token]) for token in tokens]


class Pages:
    """Plays the backend. A step must read nothing but the right tokens, in whatever order its spans are run."""

    def __init__(self, capacity, footprint):
        self.pages, self.footprint = [[None] * SIZE for _ in range(capacity)], footprint

    def run(self, schedule, rng):
        for source, target in schedule.copies:
            self.pages[target] = self.pages[source][:]
        for work in rng.sample(schedule.work, len(schedule.work)):
            if not work.length:
                continue
            span, text = _span_of(work), [work.sequence.root, *work.sequence.token_ids, *work.draft]
            self.check(span, text)
            for at in range(span.start, span.start + span.length):
                for part, page in enumerate(self.pages_of(span, at, sliding=True)):
                    self.pages[page][at % SIZE] = part, text[: at + 2]
            for end, pages in span.saves:
                for part, page in enumerate(pages):
                    self.pages[page] = [(part, text[: end + 1], "state")] * SIZE

    def pages_of(self, span, at, sliding):
        if not (sliding and self.footprint.window):
            return [span.blocks[at // SIZE]]
        index = at // SIZE - (len(span.blocks) - len(span.windows))
        assert index >= 0
        return [span.blocks[at // SIZE], *span.windows[index]]

    def check(self, span, text):
        """That all is there which the span's first token needs."""
        for at in range(span.start):
            for part, page in enumerate(self.pages_of(span, at, sliding=at > span.start - self.footprint.window)):
                assert self.pages[page][at % SIZE] == (part, text[: at + 2])
        assert len(span.state) == self.footprint.state_pages
        for part, page in enumerate(span.state if span.start else ()):
            assert self.pages[page] == [(part, text[: span.start + 1], "state")] * SIZE


class Simulation:
    def __init__(self, seed, kind, priorities=(0,)):
        self.priorities = priorities
        self.rng = rng = random.Random(seed)
        self.seats, self.budget = rng.randint(1, 8), rng.choice([1, 3, 8, 64])
        self.footprint = Footprint(SIZE, self.budget, **KINDS[kind](rng))
        self.capacity = self.footprint.pages_for(SIZE * rng.randint(4, 30)) + rng.randint(
            0, 3 + 4 * self.footprint.state_pages
        )
        self.scheduler = Scheduler(Cache(self.capacity, self.footprint), self.seats)
        self.pages = Pages(self.capacity, self.footprint)
        self.requests = {}  # By arrival: its sequences, the length at which it ends, and its most beams.
        self.last_text = []  # Some prompts go on from it.
        self.arrivals = self.completed = self.accepted = 0

    def arrive(self):
        rng, limit = self.rng, self.footprint.longest_in(self.capacity)
        prompt = [rng.choice([7, 7, 7, 8]) for _ in range(rng.randint(1, limit))]
        prompt = (self.last_text[: rng.choice([0, 0, 9, 21, limit])] + prompt)[: rng.choice([len(prompt), limit])]
        root, cacheable = rng.choice([b"a", b"a", b"b"]), rng.choice([0, len(prompt), math.inf])
        # Some join the caller before them.
        rank = Rank(rng.choice(self.priorities), self.arrivals - self.arrivals % rng.choice([1, 3]), self.arrivals)
        sequences = [self.scheduler.add(Tokens(prompt[:]), rank, root, cacheable) for _ in range(rng.choice([1, 1, 3]))]
        self.requests[self.arrivals] = (sequences, min(limit, len(prompt) + rng.randint(0, 12)), rng.choice([1, 5]))
        self.arrivals += 1

    def end(self, key):
        for sequence in self.requests.pop(key)[0]:
            self.last_text = sequence.token_ids
            self.scheduler.remove(sequence)

    def step(self, answered):
        schedule = self.scheduler.schedule()
        self.draft(schedule)
        assert 0 < len(schedule.work) <= self.seats
        assert sum(work.length + len(work.draft) for work in schedule.work) <= self.budget
        self.pages.run(schedule, self.rng)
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
            most = min(self.rng.choice([1, 2 * SIZE]), final_length - len(sequence.token_ids))
            if length and start + length == len(sequence.token_ids) and len(sequences) == 1 and most > 0:
                self.scheduler.add_draft(schedule, index, self.rng.choices([7, 7, 8], k=self.rng.randint(1, most)))

    def verify(self, schedule):
        """Accepts the start of each draft, a token at a time, and drops the rest."""
        for sequence, _, _, draft in schedule.work:
            for token in draft[: self.rng.randint(0, len(draft))]:
                self.scheduler.branch(sequence, longer(sequence, [token]))
                self.scheduler.cache.mark_computed(sequence, len(sequence.token_ids))
                self.accepted += 1
            if draft:
                self.scheduler.cache.drop_draft(sequence)
                assert len(sequence.blocks) == self.footprint.blocks_for(sequence.computed)

    def check(self):
        pool, holders = self.scheduler.cache.pool, Counter()
        for sequence in (s for sequences, _, _ in self.requests.values() for s in sequences):
            holders.update(sequence.held)
            assert not sequence.saves
            assert len(sequence.windows) <= self.footprint.blocks_for(self.footprint.window) + 1
        pages = [page for block in holders for page in block.pages]
        assert pool.held == len(pages) == len(set(pages))
        assert pool.touched <= pool.capacity
        assert all(block.holders == count for block, count in holders.items())


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(30))
def test_no_block_leaks_or_holds_the_wrong_tokens(seed, kind):
    world, answered = Simulation(seed, kind, priorities=range(1 + seed % 3)), set()
    while world.arrivals < 25 or world.requests:
        if world.arrivals < 25 and (not world.requests or world.rng.random() < 0.2):
            world.arrive()
        world.step(answered)
        if world.requests and world.rng.random() < 0.01:
            world.end(world.rng.choice(list(world.requests)))
    assert world.completed
    assert world.accepted or world.budget <= 3
    assert (world.scheduler.cache.pool.held, world.scheduler.running, world.scheduler.waiting) == (0, [], [])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(10))
def test_no_request_starves_under_endless_arrivals(seed, kind):
    world, answered = Simulation(seed, kind), set()
    for _ in range(20_000):
        while len(world.requests) < 10:
            world.arrive()
        world.step(answered)
        if min(world.requests, default=math.inf) >= 15:
            break
    assert min(world.requests, default=math.inf) >= 15


def test_running_sequences_go_first_and_the_newest_is_preempted():
    scheduler = Scheduler(Cache(2, Footprint(SIZE, 100)), 8)
    old, new = (scheduler.add(Tokens([token] * SIZE), Rank(0, token, token), b"", math.inf) for token in (1, 2))
    scheduler.commit(scheduler.schedule())
    for sequence in (old, new):
        scheduler.branch(sequence, longer(sequence, [9]))
    assert [work.sequence for work in scheduler.schedule().work] == [old]
    assert (scheduler.waiting, scheduler.preemptions) == ([new], 1)
