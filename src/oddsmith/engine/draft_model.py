"""Guesses from a smaller model, which has a scheduler and a cache of its own."""

import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass

from oddsmith.backends.sampler import Logits
from oddsmith.base.portable_math import exp
from oddsmith.decoding.continuation import Continuation
from oddsmith.decoding.request import Request
from oddsmith.decoding.sampling import forced_tokens, next_draw
from oddsmith.engine.cache import Cache
from oddsmith.engine.proposers import Draft
from oddsmith.engine.resolve import EngineConfig
from oddsmith.engine.runner import Runner, slots_of
from oddsmith.engine.scheduler import Scheduler
from oddsmith.engine.sequence import Rank, Sequence

# Past about this many rows, arithmetic sets the pace of a step, and a guess costs as much as a token.
_CHEAP_ROWS = 8
# What one more row adds to the target's step, as a share of it. The first few hide behind the reading of the weights.
_HIDDEN_ROWS, _HIDDEN_ROW_COST, _ROW_COST = 4, 0.06, 0.15
# Time is worth about this many tokens a step, once guesses are being accepted.
_TOKENS_PER_STEP = 1.6
# Reading so many tokens of a prompt costs the draft model what it saves on one token of output.
_PROMPT_TOKENS_PER_GAIN = 32
# A record starts from so many guesses, accepted at this rate, and fades back to that by a share at each step.
_PRIOR_GUESSES, _PRIOR_RATE, _FADING = 2, 0.6, 0.03


@dataclass
class _Record:
    """How a sample's recent guesses have fared."""

    tried: float = 0
    accepted: float = 0
    expected: float = 0
    """The sum of the probabilities that the draft model gave them."""
    position: int = 0
    pending: tuple[tuple[int, float], ...] = ()
    """The last guesses, from that position on, each with its probability."""

    def settle(self, token_ids: list[int]) -> None:
        self.tried, self.accepted, self.expected = (
            n * (1 - _FADING) for n in (self.tried, self.accepted, self.expected)
        )
        for (guess, probability), token in zip(self.pending, token_ids[self.position :], strict=False):
            self.tried += 1
            self.expected += probability
            if guess != token:
                break
            self.accepted += 1
        self.position, self.pending = len(token_ids), ()

    def chance_of_one_more(self) -> float:
        """That every pending guess is accepted, and then a further one."""
        prior = _PRIOR_GUESSES * _PRIOR_RATE
        trust = (self.accepted + prior) / (self.expected + prior)
        rate = (self.accepted + prior) / (self.tried + _PRIOR_GUESSES)
        return rate * math.prod(min(1, trust * probability) for _, probability in self.pending)


@dataclass
class _Guessing:
    draft: Draft
    record: _Record
    most: int


class DraftModelProposer:
    """It draws under the sample's own rules and with its random numbers, so it agrees often when sampling too."""

    def __init__(self, target: EngineConfig, runner: Runner, root_of: Callable[[Request], bytes]) -> None:
        assert target.draft is not None
        config = target.draft
        self._runner, self._root_of, self._max_model_len = runner, root_of, config.max_model_len
        self._scheduler = Scheduler(Cache[Continuation](config.num_blocks, config.footprint), _CHEAP_ROWS)
        self._records = weakref.WeakKeyDictionary[Continuation, _Record]()
        self._step_cost = config.weight_bytes / target.weight_bytes

    def propose(self, drafts: list[Draft], rows: int) -> None:
        share = (_CHEAP_ROWS - rows) // len(drafts)
        guessing: dict[Sequence[Continuation], _Guessing] = {}
        for draft in drafts:
            if share <= 0 or not self._can_improve(draft):
                continue
            record = self._records.setdefault(draft.sample, _Record())
            record.settle(draft.sample.token_ids)
            if self._is_worth_one_more(record):
                guessing[self._start(draft.sample)] = _Guessing(draft, record, min(draft.most, share))
        while guessing:
            self._step(guessing)

    def _is_worth_one_more(self, record: _Record) -> bool:
        rows = len(record.pending) + 1
        row_cost = _HIDDEN_ROW_COST if rows < _HIDDEN_ROWS else _ROW_COST
        return record.chance_of_one_more() > _TOKENS_PER_STEP * (self._step_cost + row_cost)

    def _can_improve(self, draft: Draft) -> bool:
        sample, request = draft.sample, draft.sample.request
        if len(draft.tokens) == draft.most or forced_tokens(sample, 1):
            return False
        if len(sample.token_ids) + draft.most > self._max_model_len:
            return False
        # The first token does not wait for a second reading of the prompt.
        return bool(sample.num_generated) and request.max_tokens * _PROMPT_TOKENS_PER_GAIN >= len(request.prompt_ids)

    def _start(self, sample: Continuation) -> Sequence[Continuation]:
        """A twin runs ahead of the sample. What earlier twins computed, it finds in the prefix cache."""
        request = sample.request
        sequence = self._scheduler.add(sample.fork(), Rank(0, 0, request.id), self._root_of(request), math.inf)
        sequence.stops.add(len(sample.token_ids))
        return sequence

    def _step(self, guessing: dict[Sequence[Continuation], _Guessing]) -> None:
        schedule = self._scheduler.schedule()
        self._runner.run(schedule, self._scheduler.cache.pool.touched)
        self._scheduler.commit(schedule)
        ready = [work.sequence for work in schedule.work if not work.sequence.gap]
        slots = [slot for one in ready for slot in slots_of(one.blocks, one.computed - 1, one.computed)]
        rows = [row for part in self._runner.logits(slots, [None] * len(slots)) for row in part]
        for sequence, logits in zip(ready, rows, strict=True):
            goes_on = self._guess(sequence.source, logits, guessing[sequence])
            self._scheduler.branch(sequence, [sequence.source] if goes_on else [])
            if not goes_on:
                del guessing[sequence]

    def _guess(self, twin: Continuation, logits: Logits, guessing: _Guessing) -> bool:
        """Adds a token to the draft, and says whether another is worth its cost."""
        sampler, record = self._runner.sampler, guessing.record
        try:
            (logits,) = sampler.edited([logits], [twin.edits()])
            (token,) = sampler.draw([logits], [next_draw(twin)._replace(rewrite=True)])
            if token < 0:
                return False
            twin.append(token)
        except Exception:  # If the sample itself comes to this, it fails then, and alone.
            return False
        summary = sampler.summarize([logits], [token], 0)
        probability = exp(float(summary.logits[0] - summary.peaks[0] - summary.log_totals[0]))
        record.pending += ((token, probability),)
        guessing.draft.tokens = [guess for guess, _ in record.pending]
        is_full = twin.finish_reason or len(record.pending) == guessing.most
        return not is_full and self._is_worth_one_more(record)
