"""Prompt logprobs. They come from cached hidden states, so a cached prompt needs only the output layer."""

import itertools
from collections.abc import Iterator, Mapping

import numpy as np

from oddsmith.backends.sampler import Logits, Summary
from oddsmith.decoding.continuation import Continuation
from oddsmith.decoding.report import NOT_FINITE, Report
from oddsmith.engine.active_request import ActiveRequest
from oddsmith.engine.runner import Runner, slots_of
from oddsmith.engine.score_cache import CACHED_TOP
from oddsmith.engine.sequence import Sequence


class _Scoring:
    """The positions of one prompt that have been computed and not yet scored."""

    def __init__(self, runner: Runner, active: ActiveRequest, report: Report, sequence: Sequence[Continuation]) -> None:
        self._runner, self._active, self._report = runner, active, report
        self.adapter = active.request.adapter
        self._tokens = np.array(active.request.prompt_ids[active.scored : sequence.computed + 1], np.int32)
        first = active.scored - 1  # A token is scored by the position before it.
        self._slots = np.array(slots_of(sequence.blocks, first, first + len(self._tokens)), np.intp)
        self._known: Summary | None = None
        self._missing = np.arange(len(self._tokens))
        if report.top <= CACHED_TOP and not report.needs_rows:
            self._known, is_known = runner.scores.look_up(self._slots, self._tokens, report.top)
            self._missing = np.flatnonzero(~is_known)
        self.missing_slots: list[int] = self._slots[self._missing].tolist()

    def finish(self, logits: Iterator[Logits]) -> None:
        """Takes a row from `logits` for each missing slot."""
        runner = self._runner
        for start in range(0, len(self._missing), runner.slice_rows):
            positions = self._missing[start : start + runner.slice_rows]
            rows = list(self._report.tempered(runner.sampler, list(itertools.islice(logits, len(positions)))))
            tokens = self._tokens[positions]
            summary = runner.sampler.summarize(rows, tokens.tolist(), self._report.top)
            if self._known is None:
                self._deliver(summary, tokens.tolist(), rows)
                continue
            runner.scores.store(self._slots[positions], tokens, summary)
            for known, new in zip(self._known, summary, strict=True):
                known[positions] = new
        if self._known is not None:
            self._deliver(self._known, self._tokens.tolist(), [])

    def _deliver(self, summary: Summary, tokens: list[int], rows: list[Logits]) -> None:
        if np.isnan(summary.log_totals).any():
            self._active.search.fail(NOT_FINITE)
        self._active.add_prompt_scores(self._report.arrays(self._runner.sampler, summary, tokens, rows))


def score_prompts(runner: Runner, furthest: Mapping[ActiveRequest, Sequence[Continuation]]) -> None:
    """Scores each request's prompt as far as the given sequence has computed it."""
    scorings = []
    for active, sequence in furthest.items():
        report, scorable = active.request.prompt_report, min(len(active.request.prompt_ids), sequence.computed + 1)
        if report and active.scored < scorable:
            scorings.append(_Scoring(runner, active, report, sequence))
    # One stream for all of them, so that short ones share a pass over the output layer.
    slots = [slot for scoring in scorings for slot in scoring.missing_slots]
    adapters = [scoring.adapter for scoring in scorings for _ in scoring.missing_slots]
    rows = itertools.chain.from_iterable(runner.logits(slots, adapters))
    for scoring in scorings:
        scoring.finish(rows)
