"""The beams that compete with each other. An ordinary search has one group, and a diverse search several."""

import hashlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from oddsmith.backends.sampler import Sampler
from oddsmith.base import portable_math
from oddsmith.decoding.beam_offers import Candidate, Offer, Penalties, Ranking, best_tokens, these_tokens
from oddsmith.decoding.continuation import Continuation
from oddsmith.decoding.search import NextLogits
from oddsmith.decoding.spellings import END, Spellings, sure_endings
from oddsmith.sampling_params import length_penalty_of

_LONGEST_WORD = 64


class Finished(NamedTuple):
    score: float
    beam: Continuation


class Group:
    def __init__(self, root: Continuation, width: int, wanted: int) -> None:
        """It keeps `width` beams live, and the best `wanted` that finish."""
        self.request, self.controls, self.width, self.wanted = root.request, root.controls, width, wanted
        self._length_penalty = length_penalty_of(root.request.params)
        self.live: dict[Continuation, float] = {root: 0.0}
        """Best first, each with the sum of its gains."""
        self.best: dict[object, Finished] = {}
        """By answer, best first."""
        self._endings: dict[object, float] = {}
        """The best total of each answer that has finished."""

    def _score(self, total: float, length: int) -> float:
        return float(total / portable_math.power(length, self._length_penalty))

    def finish(self, beam: Continuation, total: float) -> None:
        answer = self._answer(beam)
        if total <= self._endings.get(answer, -np.inf):
            return
        self._endings[answer] = total
        self.best[answer] = Finished(self._score(total, beam.num_generated), beam)
        self.best = dict(sorted(self.best.items(), key=lambda item: -item[1].score)[: self.wanted])

    def _answer(self, beam: Continuation) -> object:
        """A grammar admits several tokenisations of one text. They are one answer, and the likeliest stands for it."""
        spelling = _bytes_of(beam) if self.controls.grammar else np.array(beam.generated()).tobytes()
        return hashlib.blake2b(spelling).digest()

    @property
    def stops_early(self) -> bool:
        return self.request.params.early_stopping and len(self._endings) >= self.width

    @property
    def is_decided(self) -> bool:
        if not self.live:
            return True
        if self.controls.can_raise_logits or len(self.best) < self.wanted:
            return False
        # Totals are negative and only fall, so the most that a beam can hope for is a kinder length.
        leader, total = next(iter(self.live.items()))
        hope = max(self._score(total, length) for length in (leader.num_generated + 1, self.request.max_tokens))
        return hope <= min(score for score, _ in self.best.values())


class Selection:
    """One group's choice of beams in one round."""

    def __init__(
        self, group: Group, sampler: Sampler, penalties: Penalties, extend: Callable[[Candidate], Continuation]
    ) -> None:
        self._group, self._sampler, self._penalties, self._extend = group, sampler, penalties, extend
        self._request, self._controls = group.request, group.controls
        self._taken: dict[Continuation, Candidate] = {}

    def make(self, offers: list[Offer]) -> dict[Continuation, float]:
        """Gives the new live beams, best first, with their totals. The group is told of those that finish."""
        self._take_best([offer.narrowed(2 * self._group.width, self._penalties) for offer in offers])
        if self._controls.spellings:
            self._take_usual_spellings(offers, self._controls.spellings)
        if self._controls.grammar:
            self._take_other_texts(offers)
            self._take_whole_words()
        best_first = sorted(self._taken.items(), key=lambda taken: -taken[1].total)
        return {beam: candidate.total for beam, candidate in best_first if not beam.finish_reason}

    @property
    def tokens(self) -> list[int]:
        """The new token of each beam that took a place."""
        return [candidate.token for beam, candidate in self._taken.items() if beam.finish_reason != "stop"]

    def _take(self, candidate: Candidate) -> Continuation:
        beam = self._extend(candidate)
        if beam not in self._taken:
            self._taken[beam] = candidate
            if beam.finish_reason:
                self._group.finish(beam, candidate.total)
        return beam

    def _offer(self, row: NextLogits, tokens: list[int]) -> Offer:
        return these_tokens(self._sampler, row, self._group.live[row.continuation], tokens)

    def _take_best(self, offers: list[Offer]) -> None:
        stops, others = Ranking(offers, self._penalties).split(self._request.stop_tokens)
        for candidate in stops:
            self._take(candidate)
        places = self._group.width
        for candidate in others:
            if self._take(candidate).finish_reason != "stop":
                places -= 1
            if not places:
                break

    def _take_usual_spellings(self, offers: list[Offer], spellings: Spellings) -> None:
        """They compete only with each other, since the likelier first token often begins the less likely spelling."""
        usual = []
        for offer in offers:
            if tokens := spellings.after(offer.row.continuation.generated()):
                usual.append(self._offer(offer.row, tokens))
        if usual:
            self._take_best(usual)

    def _take_other_texts(self, offers: list[Offer]) -> None:
        """Takes more candidates until enough distinct texts are sure, or no text is out of every beam's reach."""
        texts = {_bytes_of(beam) for beam in [*self._taken, *(beam for _, beam in self._group.best.values())]}
        sure = sure_endings(texts)
        for candidate in self._every_candidate(offers):
            if sure >= self._group.wanted:
                return
            parent, is_stop = candidate.row.continuation, candidate.token in self._request.stop_tokens
            text = _bytes_of(parent) + (END if is_stop else parent.new_bytes(candidate.token))
            if not text.startswith(tuple(texts)) or sure_endings([*texts, text]) > sure:
                texts.add(_bytes_of(self._take(candidate)))
                sure = sure_endings(texts)

    def _take_whole_words(self) -> None:
        """If the grammar can only follow " L" by "ondon", then " London" gets its chance as well."""
        for beam, candidate in list(self._taken.items()):
            if beam.finish_reason or not (forced := beam.matcher.forced_bytes()):
                continue
            piece = self._controls.text_bytes(candidate.token)
            word = (piece + beam.held + forced)[:_LONGEST_WORD]
            for token in self._controls.spell(word.decode(errors="ignore"))[:1]:
                if token != candidate.token and self._controls.text_bytes(token).startswith(piece):
                    self._take_best([self._offer(candidate.row, [token])])

    def _every_candidate(self, offers: list[Offer]) -> Iterator[Candidate]:
        """Those on offer, and then those of ever larger offers."""
        rows, totals = [offer.row for offer in offers], [offer.total for offer in offers]
        yield from Ranking(offers, self._penalties)
        while (count := len(offers[0].tokens)) < len(rows[0].raw) and any(o.gains[-1] > -np.inf for o in offers):
            offers = best_tokens(self._sampler, rows, totals, 8 * count)
            yield from Ranking(offers, self._penalties)


def _bytes_of(beam: Continuation) -> bytes:
    return beam.detokenizer.text.encode() + (END if beam.finish_reason else beam.detokenizer.pending)
