"""An admitted request, and one way of continuing it: a sample or a beam."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

from oddsmith.decoding.grammar import Matcher
from oddsmith.decoding.report import Report
from oddsmith.logprobs import CONTEXT_TOKENS, FlatLogprobs, Floats, LogprobArrays, Logprobs
from oddsmith.sampling_params import SamplingParams
from oddsmith.text.detokenizer import Detokenizer

# Roughly what the Python objects of a sample cost, and each token id in a list.
_BYTES_PER_SEQUENCE, _BYTES_PER_TOKEN = 1024, 8

Rule = Callable[[Floats, "Continuation"], None]
"""Changes a row of logits in place."""


@dataclass(frozen=True, eq=False)
class RequestSpec:
    """A request with every check passed and every default settled. Running it changes nothing in it."""

    prompt: str | None
    prompt_ids: list[int]
    cache_salt: str | None
    params: SamplingParams
    seed: int
    max_tokens: int
    stop_tokens: dict[int, int | None]
    """The ids that end a continuation, each with its `stop_reason`."""
    text_bytes: Callable[[int], bytes]
    """What a token adds to the text."""
    rules: list[Rule]
    grammar: Matcher | None
    can_raise_logits: bool
    can_ban_all: bool
    """Whether the rules might leave a continuation with no token."""
    report: Report | None
    prompt_report: Report | None

    @property
    def width(self) -> int:
        return self.params.best_of or self.params.n

    @property
    def ranked(self) -> bool:
        """Whether continuations compete. They do so by raw logprob, whichever kind is reported."""
        return self.params.use_beam_search or self.width > self.params.n

    @property
    def result_bytes(self) -> int:
        """About the most that the result could take."""
        per_token = _BYTES_PER_TOKEN + (self.report.bytes_per_position if self.report else 0)
        per_sequence = _BYTES_PER_SEQUENCE + len(self.prompt_ids) * _BYTES_PER_TOKEN + self.max_tokens * per_token
        scores = len(self.prompt_ids) * self.prompt_report.bytes_per_position if self.prompt_report else 0
        return self.width * per_sequence + scores

    def view(
        self, parts: Sequence[LogprobArrays], token_bytes: Callable[[int], bytes], context: Sequence[int] = ()
    ) -> Logprobs:
        kind = FlatLogprobs if self.params.flat_logprobs else Logprobs
        report = self.report or self.prompt_report
        return kind(parts, token_bytes if self.params.detokenize else None, context, bool(report and report.as_logits))

    def output_view(
        self, rows: Sequence[LogprobArrays], token_ids: list[int], start: int, token_bytes: Callable[[int], bytes]
    ) -> Logprobs | None:
        """For the `rows` of an output's tokens from `start` on."""
        if self.report is None:
            return None
        return self.view(
            rows or [self.report.unscored([])], token_bytes, token_ids[max(0, start - CONTEXT_TOKENS) : start]
        )


class Continuation:
    def __init__(self, spec: RequestSpec, index: int = 0) -> None:
        self.spec = spec
        self.index = index
        self.token_ids: list[int] = []
        self.logprobs: list[LogprobArrays] = []
        """One row for each token, if the request has a report."""
        self.cumulative_logprob = 0.0
        self.detokenizer = Detokenizer()
        self.text_ends: list[int] = []
        """The length of the text after each token."""
        self.finish_reason: str | None = None
        self.stop_reason: int | str | None = None
        self._matcher: Matcher | None = None

    @property
    def matcher(self) -> Matcher:
        """Copied on first use, so that the samples of a large n that still wait cost nothing."""
        if self._matcher is None:
            assert self.spec.grammar is not None
            self._matcher = self.spec.grammar.fork()
        return self._matcher

    def fork(self) -> Self:
        twin = copy.copy(self)
        twin.token_ids, twin.logprobs, twin.text_ends = self.token_ids[:], self.logprobs[:], self.text_ends[:]
        twin.detokenizer = copy.copy(self.detokenizer)
        twin._matcher = self._matcher and self._matcher.fork()
        return twin

    def append(self, token: int) -> None:
        spec, params = self.spec, self.spec.params
        stops = token in spec.stop_tokens
        if spec.grammar and not stops:
            self.matcher.consume(token)
        self.token_ids.append(token)
        if stops:
            self.finish_reason, self.stop_reason = "stop", spec.stop_tokens[token]
        elif len(self.token_ids) == spec.max_tokens:
            self.finish_reason = "length"

        keep_stop, checked = params.include_stop_str_in_output, len(self.detokenizer.text)
        self.detokenizer.add(b"" if stops and not keep_stop else spec.text_bytes(token), last=bool(self.finish_reason))
        self.text_ends.append(len(self.detokenizer.text))
        may_stop = params.stop and len(self.token_ids) > params.min_tokens
        if may_stop and (stop := self.detokenizer.cut_at_stop(params.stop or (), checked, keep_stop=keep_stop)):
            self.finish_reason, self.stop_reason = "stop", stop
        if self.finish_reason:
            self._matcher = None

    def settled_length(self) -> int:
        """How much of the text no later token can take back."""
        params = self.spec.params
        nothing_to_cut = self.finish_reason or params.include_stop_str_in_output
        return self.detokenizer.settled_length(() if nothing_to_cut else params.stop or ())
