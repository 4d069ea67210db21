"""Beam search. A round ends when every live beam has made its offer, which may take several steps."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from oddsmith.backends.sampler import Sampler
from oddsmith.base.arrays import Floats, Ints
from oddsmith.base.sequences import shared_length
from oddsmith.decoding.continuation import Continuation, Controls
from oddsmith.decoding.report import NOT_FINITE, as_logprobs
from oddsmith.decoding.request import Request
from oddsmith.decoding.search import NO_TOKEN_LEFT, Choices, Move, NextLogits, Search, Settled
from oddsmith.errors import GenerationError


class _Offer(NamedTuple):
    row: NextLogits
    tokens: Ints
    gains: Floats
    """The processed logit less the raw log-sum-exp: a mask takes probability away and hands none back."""
    raw_logprobs: Floats


class BeamSearch(Search):
    def __init__(self, request: Request, controls: Controls) -> None:
        super().__init__(request, controls, 1)
        self._live: dict[Continuation, float] = {self.first[0]: 0.0}
        """Best first, each with the sum of its gains."""
        self._offers: dict[Continuation, _Offer] = {}
        self._best: list[tuple[float, Continuation]] = []
        """The best n that have finished, with their scores."""
        self._endings: set[object] = set()

    @classmethod
    def choose(cls, sampler: Sampler, rows: Sequence[tuple[Self, NextLogits]], choices: Choices) -> None:
        for search, group in itertools.groupby(rows, key=lambda pair: pair[0]):
            with search.contained():
                search.offer(sampler, [row for _, row in group], choices)

    def offer(self, sampler: Sampler, rows: list[NextLogits], choices: Choices) -> None:
        self._take_offers(sampler, rows)
        if len(self._offers) == len(self._live):
            self._end_round(choices)

    def _take_offers(self, sampler: Sampler, rows: list[NextLogits]) -> None:
        any_tokens, count = [0] * len(rows), min(2 * self.request.width, len(rows[0].raw))
        processed = sampler.summarize([row.processed for row in rows], any_tokens, count)
        raw, raw_logits = processed, processed.top_logits
        if self.controls.rules or self.controls.processors:
            raw = sampler.summarize([row.raw for row in rows], any_tokens, 0)
            raw_logits = sampler.gather([row.raw for row in rows], processed.top_ids)
        if np.isnan(raw.log_totals).any() or (np.isnan(processed.log_totals) & (processed.peaks > -np.inf)).any():
            raise GenerationError(NOT_FINITE)
        gains = as_logprobs(processed.top_logits, raw)
        raw_logprobs = as_logprobs(raw_logits, raw)
        for offer in map(_Offer, rows, processed.top_ids, gains, raw_logprobs):
            self._offers[offer.row.continuation] = offer

    def _end_round(self, choices: Choices) -> None:
        request, offers = self.request, [self._offers.pop(beam) for beam in self._live]
        tokens = np.stack([offer.tokens for offer in offers])
        totals = np.stack([offer.gains for offer in offers]) + np.array(list(self._live.values()))[:, None]
        parents, columns = np.nonzero(totals > -np.inf)
        tokens, totals = tokens[parents, columns], totals[parents, columns]
        order = np.lexsort((tokens, parents, -totals))
        stops = np.isin(tokens[order], list(request.stop_tokens))
        moves = [Move(beam, []) for beam in self._live]
        live: dict[Continuation, float] = {}

        def extend(candidate: int) -> Continuation:
            offer: _Offer = offers[parents[candidate]]
            beam = offer.row.continuation.fork()
            beam.append(int(tokens[candidate]))
            beam.cumulative_logprob += float(offer.raw_logprobs[columns[candidate]])
            choices.chosen.append((self, offer.row._replace(continuation=beam)))
            if beam.finish_reason:
                self._finish(beam, float(totals[candidate]))
            else:
                live[beam] = float(totals[candidate])
                moves[parents[candidate]].successors.append(beam)
            return beam

        for candidate in order[stops]:
            extend(candidate)
        places = request.width
        for candidate in order[~stops]:
            beam = extend(candidate)
            if beam.finish_reason != "stop":
                places -= 1
            if not places:
                break
        if not live and not self._best:
            raise GenerationError(NO_TOKEN_LEFT)
        self._live = live
        choices.moves += moves
        if self._is_decided():
            self.finished = True

    def _score(self, total: float, length: int) -> float:
        return float(total / length**self.request.params.length_penalty)

    def _finish(self, beam: Continuation, total: float) -> None:
        ranked = sorted([*self._best, (self._score(total, beam.num_generated), beam)], key=lambda pair: -pair[0])
        distinct: dict[object, tuple[float, Continuation]] = {}
        for entry in ranked:
            distinct.setdefault(self._identity(entry[1]), entry)
        self._best = list(distinct.values())[: self.request.params.n]
        if self.request.params.early_stopping:
            self._endings.add(self._identity(beam))

    def _identity(self, beam: Continuation) -> object:
        """A grammar admits several tokenisations of one text, and they are one answer."""
        return beam.detokenizer.text if self.controls.grammar else beam

    def _is_decided(self) -> bool:
        if not self._live or len(self._endings) >= self.request.width:
            return True
        if self.controls.can_raise_logits or len(self._best) < self.request.params.n:
            return False
        # Totals are negative and only fall, so the most that a beam can hope for is a kinder length.
        leader, total = next(iter(self._live.items()))
        hope = max(self._score(total, length) for length in (leader.num_generated + 1, self.request.max_tokens))
        return hope <= self._best[-1][0]

    def settled(self) -> list[Settled]:
        if self.finished and not self.error:
            return [Settled.of(beam, score) for score, beam in self._best]
        beams = [*self._live, *(beam for _, beam in self._best)]
        generated = [beam.generated() for beam in beams]
        tokens = shared_length(min(generated), max(generated))
        characters = min(beams[0].text_ends[tokens - 1], *(beam.settled_length() for beam in beams)) if tokens else 0
        # Masks can drop beams, and an output is begun only if it is sure to exist.
        sure = max(1, len(self._best)) if self.controls.can_ban_all else len(beams)
        return [Settled(beams[0], tokens, characters, finished=False)] * min(sure, self.request.params.n)
