"""Beam search. A round ends when every live beam has made its offer, which may take several steps."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from oddsmith.backends.native.sampler import Vocabulary
from oddsmith.base.sequences import shared_length
from oddsmith.decoding.continuation import Continuation, RequestSpec
from oddsmith.decoding.report import NOT_FINITE, as_logprobs
from oddsmith.decoding.search import NO_TOKEN_LEFT, Choices, Move, Row, Search, Settled
from oddsmith.errors import GenerationError
from oddsmith.logprobs import Floats, Ints


class _Offer(NamedTuple):
    row: Row
    tokens: Ints
    gains: Floats
    """The processed logit less the raw log-sum-exp: a mask takes probability away and hands none back."""
    raw_logprobs: Floats


class BeamSearch(Search):
    def __init__(self, spec: RequestSpec) -> None:
        super().__init__(spec, 1)
        self._live: dict[Continuation, float] = {self.first[0]: 0.0}
        """Best first, each with the sum of its gains."""
        self._offers: dict[Continuation, _Offer] = {}
        self._best: list[tuple[float, Continuation]] = []
        """The best n that have finished, with their scores."""
        self._endings: set[object] = set()

    @classmethod
    def choose(cls, vocabulary: Vocabulary, rows: Sequence[tuple[Self, Row]], choices: Choices) -> None:
        for search, group in itertools.groupby(rows, key=lambda pair: pair[0]):
            with search.contained():
                search._take_offers(vocabulary, [row for _, row in group])
                if len(search._offers) == len(search._live):
                    search._end_round(choices)

    def _take_offers(self, vocabulary: Vocabulary, rows: list[Row]) -> None:
        any_tokens, count = [0] * len(rows), min(2 * self.spec.width, len(rows[0].raw))
        processed = vocabulary.summarize([row.processed for row in rows], any_tokens, count)
        raw = vocabulary.summarize([row.raw for row in rows], any_tokens, 0) if self.spec.rules else processed
        if np.isnan(raw.log_totals).any() or (np.isnan(processed.log_totals) & (processed.peaks > -np.inf)).any():
            raise GenerationError(NOT_FINITE)
        gains = as_logprobs(processed.top_logits, raw)
        raw_logprobs = as_logprobs(
            np.stack([row.raw[ids] for row, ids in zip(rows, processed.top_ids, strict=True)]), raw
        )
        for offer in map(_Offer, rows, processed.top_ids, gains, raw_logprobs):
            self._offers[offer.row.continuation] = offer

    def _end_round(self, choices: Choices) -> None:
        spec, offers = self.spec, [self._offers.pop(beam) for beam in self._live]
        tokens = np.stack([offer.tokens for offer in offers])
        totals = np.stack([offer.gains for offer in offers]) + np.array(list(self._live.values()))[:, None]
        parents, columns = np.nonzero(totals > -np.inf)
        tokens, totals = tokens[parents, columns], totals[parents, columns]
        order = np.lexsort((tokens, parents, -totals))
        stops = np.isin(tokens[order], list(spec.stop_tokens))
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
        places = spec.width
        for candidate in order[~stops]:
            places -= extend(candidate).finish_reason != "stop"
            if not places:
                break
        if not live and not self._best:
            raise GenerationError(NO_TOKEN_LEFT)
        self._live = live
        choices.moves += moves
        self.finished |= self._is_decided()

    def _score(self, total: float, length: int) -> float:
        return float(total / length**self.spec.params.length_penalty)

    def _finish(self, beam: Continuation, total: float) -> None:
        ranked = sorted([*self._best, (self._score(total, len(beam.token_ids)), beam)], key=lambda pair: -pair[0])
        distinct: dict[object, tuple[float, Continuation]] = {}
        for entry in ranked:
            distinct.setdefault(self._identity(entry[1]), entry)
        self._best = list(distinct.values())[: self.spec.params.n]
        if self.spec.params.early_stopping:
            self._endings.add(self._identity(beam))

    def _identity(self, beam: Continuation) -> object:
        """A grammar admits several tokenisations of one text, and they are one answer."""
        return beam.detokenizer.text if self.spec.grammar else beam

    def _is_decided(self) -> bool:
        if not self._live or len(self._endings) >= self.spec.width:
            return True
        if self.spec.can_raise_logits or len(self._best) < self.spec.params.n:
            return False
        # Totals are negative and only fall, so the most that a beam can hope for is a kinder length.
        leader, total = next(iter(self._live.items()))
        hope = max(self._score(total, length) for length in (len(leader.token_ids) + 1, self.spec.max_tokens))
        return hope <= self._best[-1][0]

    def settled(self) -> list[Settled]:
        if self.finished and not self.error:
            return [Settled.of(beam, score) for score, beam in self._best]
        beams = [*self._live, *(beam for _, beam in self._best)]
        tokens = shared_length(min(beam.token_ids for beam in beams), max(beam.token_ids for beam in beams))
        characters = min(beams[0].text_ends[tokens - 1], *(beam.settled_length() for beam in beams)) if tokens else 0
        # Masks can drop beams, and an output is begun only if it is sure to exist.
        sure = max(1, len(self._best)) if self.spec.can_ban_all else len(beams)
        return [Settled(beams[0], tokens, characters, finished=False)] * min(sure, self.spec.params.n)
