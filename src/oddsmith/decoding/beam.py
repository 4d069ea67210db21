"""Beam search. A round ends when every live beam has made its offer, which may take several steps."""

import hashlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np

from oddsmith.backends.sampler import Sampler
from oddsmith.base import portable_math
from oddsmith.base.arrays import Floats, Ints
from oddsmith.base.sequences import shared_length
from oddsmith.decoding.continuation import Continuation, Controls
from oddsmith.decoding.report import NOT_FINITE, as_logprobs
from oddsmith.decoding.request import Request
from oddsmith.decoding.search import NO_TOKEN_LEFT, Choices, Move, NextLogits, Search, Settled
from oddsmith.decoding.spellings import END, Spellings, sure_endings
from oddsmith.errors import GenerationError
from oddsmith.sampling_params import length_penalty_of

_LONGEST_WORD = 64


class _Offer(NamedTuple):
    row: NextLogits
    total: float
    """The sum of the beam's gains so far."""
    tokens: Ints
    gains: Floats
    """The processed logit less the raw log-sum-exp: a mask takes probability away and hands none back."""
    raw_logprobs: Floats


class _Candidate(NamedTuple):
    row: NextLogits
    token: int
    total: float
    raw_logprob: float


class _Ranking:
    """The tokens on offer, best first. Ties go by parent, then by token id."""

    def __init__(self, offers: Sequence[_Offer]) -> None:
        self._offers = offers
        self._parents = np.repeat(np.arange(len(offers)), [len(offer.tokens) for offer in offers])
        self._tokens = np.concatenate([offer.tokens for offer in offers])
        self._raw_logprobs = np.concatenate([offer.raw_logprobs for offer in offers])
        gains = np.concatenate([offer.gains for offer in offers])
        self._totals = gains + np.array([offer.total for offer in offers])[self._parents]
        order = np.lexsort((self._tokens, self._parents, -self._totals))
        self._order = order[self._totals[order] > -np.inf]

    def __iter__(self) -> Iterator[_Candidate]:
        return map(self._candidate, self._order)

    def split(self, tokens: Iterable[int]) -> tuple[Iterator[_Candidate], Iterator[_Candidate]]:
        """The candidates that have one of these tokens, and the others."""
        has_one = np.isin(self._tokens[self._order], list(tokens))
        return map(self._candidate, self._order[has_one]), map(self._candidate, self._order[~has_one])

    def _candidate(self, at: int) -> _Candidate:
        row = self._offers[self._parents[at]].row
        return _Candidate(row, int(self._tokens[at]), float(self._totals[at]), float(self._raw_logprobs[at]))


class BeamSearch(Search):
    def __init__(self, request: Request, controls: Controls) -> None:
        super().__init__(request, controls, 1)
        self._length_penalty = length_penalty_of(request.params)
        self._live: dict[Continuation, float] = {self.first[0]: 0.0}
        """Best first, each with the sum of its gains."""
        self._offers: dict[Continuation, _Offer] = {}
        self._taken: dict[tuple[Continuation, int], tuple[_Candidate, Continuation]] = {}
        """This round's new beams, by their parent and token."""
        self._best: dict[object, tuple[float, Continuation]] = {}
        """The best n that have finished, best first, with their scores."""
        self._endings: dict[object, float] = {}
        """The best total of each answer that has finished."""

    @classmethod
    def choose(cls, sampler: Sampler, rows: Sequence[tuple[Self, NextLogits]], choices: Choices) -> None:
        for search, group in itertools.groupby(rows, key=lambda pair: pair[0]):
            with search.contained():
                search.offer(sampler, [row for _, row in group], choices)

    def offer(self, sampler: Sampler, rows: list[NextLogits], choices: Choices) -> None:
        for offer in self._best_tokens(sampler, rows, 2 * self.request.width):
            self._offers[offer.row.continuation] = offer
        if len(self._offers) == len(self._live):
            self._end_round(sampler, choices)

    def _best_tokens(self, sampler: Sampler, rows: list[NextLogits], count: int) -> list[_Offer]:
        any_tokens = [0] * len(rows)
        processed = sampler.summarize([row.processed for row in rows], any_tokens, min(count, len(rows[0].raw)))
        raw, raw_logits = processed, processed.top_logits
        if self.controls.rules or self.controls.processors:
            raw = sampler.summarize([row.raw for row in rows], any_tokens, 0)
            raw_logits = sampler.gather([row.raw for row in rows], processed.top_ids)
        if np.isnan(raw.log_totals).any() or (np.isnan(processed.log_totals) & (processed.peaks > -np.inf)).any():
            raise GenerationError(NOT_FINITE)
        totals = [self._live[row.continuation] for row in rows]
        gains, raw_logprobs = as_logprobs(processed.top_logits, raw), as_logprobs(raw_logits, raw)
        return list(map(_Offer, rows, totals, processed.top_ids, gains, raw_logprobs))

    def _these_tokens(self, sampler: Sampler, row: NextLogits, tokens: list[int]) -> _Offer:
        known = [token for token in tokens if token < len(row.raw)]  # A tokenizer can know more than its model.
        ids = np.array([known, known], np.int32)
        logits = sampler.gather([row.processed, row.raw], ids)
        gains, raw_logprobs = as_logprobs(logits, sampler.summarize([row.raw], [0], 0))
        return _Offer(row, self._live[row.continuation], ids[0], gains, raw_logprobs)

    def _end_round(self, sampler: Sampler, choices: Choices) -> None:
        offers = [self._offers.pop(beam) for beam in self._live]
        self._take_best(offers)
        if self.controls.spellings:
            self._take_usual_spellings(sampler, offers, self.controls.spellings)
        if self.controls.grammar:
            self._take_other_texts(sampler, offers)
            self._take_whole_words(sampler)

        moves = {beam: Move(beam, []) for beam in self._live}
        live: dict[Continuation, float] = {}
        for candidate, beam in sorted(self._taken.values(), key=lambda taken: -taken[0].total):
            choices.chosen.append((self, candidate.row._replace(continuation=beam)))
            if not beam.finish_reason:
                live[beam] = candidate.total
                moves[candidate.row.continuation].successors.append(beam)
        if not live and not self._best:
            raise GenerationError(NO_TOKEN_LEFT)
        self._live, self._taken = live, {}
        choices.moves += moves.values()
        if self._is_decided():
            self.finished = True

    def _take(self, candidate: _Candidate) -> Continuation:
        parent = candidate.row.continuation
        if (key := (parent, candidate.token)) not in self._taken:
            beam = parent.fork()
            beam.append(candidate.token)
            beam.cumulative_logprob += candidate.raw_logprob
            self._taken[key] = candidate, beam
            if beam.finish_reason:
                self._finish(beam, candidate.total)
        return self._taken[key][1]

    def _take_best(self, offers: list[_Offer]) -> None:
        stops, others = _Ranking(offers).split(self.request.stop_tokens)
        for candidate in stops:
            self._take(candidate)
        places = self.request.width
        for candidate in others:
            if self._take(candidate).finish_reason != "stop":
                places -= 1
            if not places:
                break

    def _take_usual_spellings(self, sampler: Sampler, offers: list[_Offer], spellings: Spellings) -> None:
        """They compete only with each other, since the likelier first token often begins the less likely spelling."""
        usual = []
        for offer in offers:
            if tokens := spellings.after(offer.row.continuation.generated()):
                usual.append(self._these_tokens(sampler, offer.row, tokens))
        if usual:
            self._take_best(usual)

    def _take_other_texts(self, sampler: Sampler, offers: list[_Offer]) -> None:
        """Takes more candidates until n distinct texts are sure, or no text is out of every beam's reach."""
        texts = {_bytes_of(beam) for _, beam in [*self._taken.values(), *self._best.values()]}
        sure = sure_endings(texts)
        for candidate in self._every_candidate(sampler, offers):
            if sure >= self.request.params.n:
                return
            is_stop = candidate.token in self.request.stop_tokens
            piece = END if is_stop else self.controls.text_bytes(candidate.token)
            text = _bytes_of(candidate.row.continuation) + piece
            if not text.startswith(tuple(texts)) or sure_endings([*texts, text]) > sure:
                texts.add(_bytes_of(self._take(candidate)))
                sure = sure_endings(texts)

    def _take_whole_words(self, sampler: Sampler) -> None:
        """If the grammar can only follow " L" by "ondon", then " London" gets its chance as well."""
        for candidate, beam in list(self._taken.values()):
            if beam.finish_reason or not (forced := beam.matcher.forced_bytes()):
                continue
            piece = self.controls.text_bytes(candidate.token)
            for token in self.controls.spell((piece + forced)[:_LONGEST_WORD].decode(errors="ignore"))[:1]:
                if token != candidate.token and self.controls.text_bytes(token).startswith(piece):
                    self._take_best([self._these_tokens(sampler, candidate.row, [token])])

    def _every_candidate(self, sampler: Sampler, offers: list[_Offer]) -> Iterator[_Candidate]:
        """Those on offer, and then those of ever larger offers."""
        rows = [offer.row for offer in offers]
        yield from _Ranking(offers)
        while (count := len(offers[0].tokens)) < len(rows[0].raw) and any(o.gains[-1] > -np.inf for o in offers):
            offers = self._best_tokens(sampler, rows, 8 * count)
            yield from _Ranking(offers)

    def _score(self, total: float, length: int) -> float:
        return float(total / portable_math.power(length, self._length_penalty))

    def _finish(self, beam: Continuation, total: float) -> None:
        answer = self._answer(beam)
        if total <= self._endings.get(answer, -np.inf):
            return
        self._endings[answer] = total
        self._best[answer] = self._score(total, beam.num_generated), beam
        self._best = dict(sorted(self._best.items(), key=lambda item: -item[1][0])[: self.request.params.n])

    def _answer(self, beam: Continuation) -> object:
        """A grammar admits several tokenisations of one text. They are one answer, and the likeliest stands for it."""
        return hashlib.blake2b(_bytes_of(beam)).digest() if self.controls.grammar else len(self._endings)

    def _is_decided(self) -> bool:
        if not self._live or (self.request.params.early_stopping and len(self._endings) >= self.request.width):
            return True
        if self.controls.can_raise_logits or len(self._best) < self.request.params.n:
            return False
        # Totals are negative and only fall, so the most that a beam can hope for is a kinder length.
        leader, total = next(iter(self._live.items()))
        hope = max(self._score(total, length) for length in (leader.num_generated + 1, self.request.max_tokens))
        return hope <= min(score for score, _ in self._best.values())

    def settled(self) -> list[Settled]:
        if self.finished and not self.error:
            return [Settled.of(beam, score) for score, beam in self._best.values()]
        beams = [*self._live, *(beam for _, beam in self._best.values())]
        generated = [beam.generated() for beam in beams]
        tokens = shared_length(min(generated), max(generated))
        characters = min(beams[0].text_ends[tokens - 1], *(beam.settled_length() for beam in beams)) if tokens else 0
        # Masks can drop beams, and an output is begun only if it is sure to exist.
        sure = max(1, len(self._best)) if self.controls.can_ban_all else len(beams)
        return [Settled(beams[0], tokens, characters, finished=False)] * min(sure, self.request.params.n)


def _bytes_of(beam: Continuation) -> bytes:
    return beam.detokenizer.text.encode() + (END if beam.finish_reason else beam.detokenizer.pending)
