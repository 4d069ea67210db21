"""Speculative decoding: guesses at a sample's next tokens, computed ahead in rows that a step has to spare.

A guess never changes a result. Each token is still chosen from its own logits with its own random number, and what
was computed for a guess is used only if the choice agrees.
"""

from collections.abc import Sequence

from oddsmith.decoding.continuation import Continuation
from oddsmith.engine.proposers import Proposer, default_proposers
from oddsmith.engine.scheduler import Scheduler
from oddsmith.engine.sequence import Schedule, Work

# Up to about this many rows, a step takes as long as reading the weights does, so guesses ride nearly free.
_FREE_ROWS = 12


class Speculator:
    def __init__(
        self,
        scheduler: Scheduler[Continuation],
        most_tokens: int,
        vocab_size: int,
        proposers: Sequence[Proposer] | None = None,
    ) -> None:
        self._scheduler, self._most_tokens, self._vocab_size = scheduler, most_tokens, vocab_size
        self._proposers = proposers or default_proposers()

    def add_drafts(self, schedule: Schedule[Continuation]) -> None:
        spare = max(_FREE_ROWS, self._most_tokens + 1) - sum(work.length for work in schedule.work)
        for index, (sequence, start, length, _) in enumerate(schedule.work):
            most = min(self._most_tokens, spare, schedule.budget)
            if most <= 0:
                return
            ends_sequence = length and start + length == len(sequence.token_ids)
            if ends_sequence and (draft := self._draft(sequence.source, most)):
                self._scheduler.add_draft(schedule, index, draft)
                spare -= len(draft)

    def _draft(self, sample: Continuation, most: int) -> list[int]:
        most = min(most, sample.request.max_tokens - sample.num_generated - 1)
        if most <= 0 or sample.request.params.use_beam_search or sample.request.claims:
            return []
        draft: list[int] = []
        for proposer in self._proposers:
            draft = proposer.propose(sample, draft, most)
        is_known = all(token < self._vocab_size for token in draft)  # A tokenizer can know more than its model.
        return draft if is_known else []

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
