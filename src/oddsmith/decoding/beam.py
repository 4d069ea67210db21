"""Beam search. A round ends when every live beam has made its offer, which may take several steps."""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import Self

from oddsmith.backends.sampler import Sampler
from oddsmith.base.sequences import shared_length
from oddsmith.decoding.beam_group import Finished, Group, Selection
from oddsmith.decoding.beam_offers import Candidate, Offer, best_tokens
from oddsmith.decoding.continuation import Continuation, Controls
from oddsmith.decoding.request import Request
from oddsmith.decoding.search import NO_TOKEN_LEFT, Choices, Move, NextLogits, Search, Settled
from oddsmith.errors import GenerationError


class BeamSearch(Search):
    def __init__(self, request: Request, controls: Controls) -> None:
        super().__init__(request, controls, 1)
        width = request.width // (request.params.num_beam_groups or 1)
        # Beside its own share, a group holds as many answers as earlier groups could take from it.
        shares = range(width, request.width + 1, width)
        self._groups = [Group(self.first[0], width, min(share, request.params.n)) for share in shares]
        self._live = dict(self._groups[0].live)
        """Of all groups. A beam that several have is computed once."""
        self._offers: dict[Continuation, Offer] = {}
        self._extended: dict[tuple[Continuation, int], tuple[Candidate, Continuation]] = {}
        """This round's new beams, by their parent and token."""

    @classmethod
    def choose(cls, sampler: Sampler, rows: Sequence[tuple[Self, NextLogits]], choices: Choices) -> None:
        for search, own in itertools.groupby(rows, key=lambda pair: pair[0]):
            with search.contained():
                search.offer(sampler, [row for _, row in own], choices)

    def offer(self, sampler: Sampler, rows: list[NextLogits], choices: Choices) -> None:
        totals = [self._live[row.continuation] for row in rows]
        for offer in best_tokens(sampler, rows, totals, 2 * self.request.width):
            self._offers[offer.row.continuation] = offer
        if len(self._offers) == len(self._live):
            self._end_round(sampler, choices)

    def _end_round(self, sampler: Sampler, choices: Choices) -> None:
        self._select(sampler)
        kept = {beam for group in self._groups for beam in group.live}
        moves = {beam: Move(beam, []) for beam in self._live}
        live: dict[Continuation, float] = {}
        for candidate, beam in sorted(self._extended.values(), key=lambda extended: -extended[0].total):
            choices.chosen.append((self, candidate.row._replace(continuation=beam)))
            if beam in kept:
                live[beam] = candidate.total
                moves[candidate.row.continuation].successors.append(beam)
        if not live and not self._finished_beams():
            raise GenerationError(NO_TOKEN_LEFT)
        self._live, self._offers, self._extended = live, {}, {}
        choices.moves += moves.values()
        # A group that is decided goes on with the others, whose choices depend on its own.
        if all(group.is_decided for group in self._groups):
            self.finished = True

    def _select(self, sampler: Sampler) -> None:
        """Each group chooses in turn, and is steered away from the tokens that those before it chose."""
        taken = Counter[int]()
        for group in self._groups:
            if not group.live:
                continue
            penalties = {token: count * self.request.params.diversity_penalty for token, count in taken.items()}
            selection = Selection(group, sampler, penalties, self._extend)
            live = selection.make([self._offers[beam] for beam in group.live])
            group.live = {} if group.stops_early else live
            taken.update(selection.tokens)

    def _extend(self, candidate: Candidate) -> Continuation:
        parent = candidate.row.continuation
        if (key := (parent, candidate.token)) not in self._extended:
            beam = parent.fork()
            beam.append(candidate.token)
            beam.cumulative_logprob += candidate.raw_logprob
            self._extended[key] = candidate, beam
        return self._extended[key][1]

    def _finished_beams(self) -> list[Finished]:
        return [finished for group in self._groups for finished in group.best.values()]

    def _results(self) -> list[Finished]:
        """The best n, where each group gives its share of the answers that no earlier group gave."""
        given: dict[object, Finished] = {}
        for group in self._groups:
            new = [(answer, finished) for answer, finished in group.best.items() if answer not in given]
            given.update(new[: group.width])
        return sorted(given.values(), key=lambda finished: -finished.score)[: self.request.params.n]

    def settled(self) -> list[Settled]:
        if self.finished and not self.error:
            return [Settled.of(beam, score) for score, beam in self._results()]
        beams = [*self._live, *(beam for _, beam in self._finished_beams())]
        generated = [beam.generated() for beam in beams]
        tokens = shared_length(min(generated), max(generated))
        characters = min(beams[0].text_ends[tokens - 1], *(beam.settled_length() for beam in beams)) if tokens else 0
        # Masks can drop beams, and an output is begun only if it is sure to exist.
        first = self._groups[0]
        sure = len(first.best) if self.controls.can_ban_all else len(first.best) + len(first.live)
        return [Settled(beams[0], tokens, characters, finished=False)] * min(max(1, sure), first.wanted)
