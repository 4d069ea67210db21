"""Prompt logprobs. They come from cached hidden states, so a cached prompt needs only the output layer."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from oddsmith.backends.native.sampler import Summary, Vocabulary
from oddsmith.decoding.report import NOT_FINITE, Report
from oddsmith.engine.request import Request
from oddsmith.engine.runner import CACHED_TOP, Runner
from oddsmith.engine.scheduler import Sequence
from oddsmith.logprobs import Floats


class _Scoring:
    """The positions of one prompt that have been computed and not yet scored."""

    def __init__(self, runner: Runner, request: Request, report: Report, sequence: Sequence) -> None:
        self._runner, self._request, self._report = runner, request, report
        # A token is scored by the position before it.
        self._tokens = np.array(request.spec.prompt_ids[request.scored : sequence.computed + 1], np.int32)
        self._slots = np.array(
            runner.slots(sequence.blocks, request.scored - 1, request.scored - 1 + len(self._tokens))
        )
        self._cacheable = report.top <= CACHED_TOP and not report.full_width
        self._known = runner.scores[self._slots]
        usable = (self._known["depth"] > report.top) & (self._known["token"] == self._tokens) & self._cacheable
        self._missing = np.flatnonzero(~usable)
        self.missing_slots: list[int] = self._slots[self._missing].tolist()

    def finish(self, vocabulary: Vocabulary, logits: Iterator[Floats]) -> None:
        """Takes a row from `logits` for each missing slot."""
        top, known = self._report.top, self._known
        for start in range(0, len(self._missing), self._runner.slice_rows):
            positions = self._missing[start : start + self._runner.slice_rows]
            rows, tokens = list(itertools.islice(logits, len(positions))), self._tokens[positions].tolist()
            summary = vocabulary.summarize(rows, tokens, top)
            if self._cacheable:
                for name, column in summary._asdict().items():
                    self._column(name)[positions] = column
            else:
                self._deliver(summary, tokens, rows)
        if self._cacheable:
            known["depth"][self._missing], known["token"] = top + 1, self._tokens
            self._runner.scores[self.missing_slots] = known[self._missing]
            self._deliver(Summary(*(self._column(name).copy() for name in Summary._fields)), self._tokens.tolist(), [])

    def _column(self, name: str) -> Any:
        column = self._known[name]
        return column[:, : self._report.top] if column.ndim == 2 else column

    def _deliver(self, summary: Summary, tokens: list[int], rows: list[Floats]) -> None:
        if np.isnan(summary.log_totals).any():
            self._request.search.fail(NOT_FINITE)
        self._request.add_prompt_scores(self._report.arrays(summary, tokens, rows))


def score_prompts(runner: Runner, vocabulary: Vocabulary, furthest: Mapping[Request, Sequence]) -> None:
    """Scores each request's prompt as far as the given sequence has computed it."""
    scorings = [
        _Scoring(runner, request, request.spec.prompt_report, sequence)
        for request, sequence in furthest.items()
        if request.spec.prompt_report and request.scored < min(len(request.spec.prompt_ids), sequence.computed + 1)
    ]
    # One stream for all of them, so that short ones share a pass over the output layer.
    rows = itertools.chain.from_iterable(runner.logits([slot for s in scorings for slot in s.missing_slots]))
    for scoring in scorings:
        scoring.finish(vocabulary, rows)
