"""Speculative decoding: guesses at a sample's next tokens, computed ahead in rows that a step has to spare.

A guess never changes a result. Each token is still chosen from its own logits with its own random number, and what
was computed for a guess is used only if the choice agrees.
"""

from collections.abc import Sequence

from oddsmith.decoding.continuation import Continuation
from oddsmith.engine.proposers import Draft, Proposer
from oddsmith.engine.scheduler import Scheduler
from oddsmith.engine.sequence import Schedule, Work

# Up to about this many rows, a step takes as long as reading the weights does, so guesses ride nearly free.
_FREE_ROWS = 12


class Speculator:
    def __init__(
        self, scheduler: Scheduler[Continuation], most_tokens: int, vocab_size: int, proposers: Sequence[Proposer]
    ) -> None:
        self._scheduler, self._most_tokens, self._vocab_size = scheduler, most_tokens, vocab_size
        self._proposers = proposers

    def add_drafts(self, schedule: Schedule[Continuation]) -> None:
        rows = sum(work.length for work in schedule.work)
        spare = min(max(_FREE_ROWS, self._most_tokens + 1) - rows, schedule.budget)
        if not (drafts := self._empty_drafts(schedule, min(self._most_tokens, spare))):
            return
        for proposer in self._proposers:
            proposer.propose(list(drafts.values()), rows)
        for index, draft in drafts.items():
            tokens = draft.tokens[:spare]
            if tokens and max(tokens) < self._vocab_size:  # A tokenizer can know more than its model.
                self._scheduler.add_draft(schedule, index, tokens)
                spare -= len(tokens)

    def _empty_drafts(self, schedule: Schedule[Continuation], most: int) -> dict[int, Draft]:
        """For each work that a guess could follow, by its index."""
        drafts = {}
        for index, (sequence, start, length, _) in enumerate(schedule.work if most > 0 else ()):
            sample, request = sequence.source, sequence.source.request
            ends_sequence = length and start + length == len(sequence.token_ids)
            room = request.max_tokens - sample.num_generated - 1
            if ends_sequence and room > 0 and not (request.params.use_beam_search or request.claims):
                drafts[index] = Draft(sample, min(most, room))
        return drafts

    def accepts(self, work: Work[Continuation], drafted: int) -> bool:
        """Whether a sample has chosen just so many tokens of its draft, and goes on. They then count as computed."""
        if not drafted:
            return True
        sequence, end = work.sequence, work.start + work.length
        if sequence.source.finish_reason or tuple(sequence.token_ids[end:]) != work.draft[:drafted]:
            return False
        self._scheduler.cache.mark_computed(sequence, end + drafted)
        return True

    def drop_drafts(self, schedule: Schedule[Continuation]) -> None:
        for work in schedule.work:
            if work.draft:
                self._scheduler.cache.drop_draft(work.sequence)
