"""One way of continuing a prompt: a sample or a beam."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

from oddsmith.backends.sampler import Edits
from oddsmith.base.arrays import Floats
from oddsmith.decoding.grammar import Matcher
from oddsmith.decoding.request import Request
from oddsmith.logprobs import LogprobArrays
from oddsmith.text.detokenizer import Detokenizer

Rule = Callable[[Edits, "Continuation"], None]
"""A built-in control. It says what is to be done to the continuation's next logits."""
Processor = Callable[[Floats, "Continuation"], None]
"""A user's control. It changes a row of logits on the host."""


@dataclass(frozen=True)
class Controls:
    """A request's settings, compiled for one model in the process that will use them."""

    rules: Sequence[Rule]
    processors: Sequence[Processor]
    grammar: Matcher | None
    text_bytes: Callable[[int], bytes]
    """What a token adds to the text."""
    can_raise_logits: bool
    can_ban_all: bool
    """Whether they might leave a continuation with no token."""


class Continuation:
    def __init__(self, request: Request, controls: Controls, index: int = 0) -> None:
        self.request, self.controls, self.index = request, controls, index
        self.token_ids = list(request.prompt_ids)
        """The prompt's, then those generated. The scheduler reads them here, and keeps no copy."""
        self.logprobs: list[LogprobArrays] = []
        """One row for each generated token, if the request has a report."""
        self.cumulative_logprob = 0.0
        self.detokenizer = Detokenizer()
        self.text_ends: list[int] = []
        """The length of the text after each generated token."""
        self.finish_reason: str | None = None
        self.stop_reason: int | str | None = None
        self._matcher: Matcher | None = None

    @property
    def num_generated(self) -> int:
        return len(self.token_ids) - len(self.request.prompt_ids)

    def generated(self, start: int = 0, end: int | None = None) -> list[int]:
        prompt = len(self.request.prompt_ids)
        return self.token_ids[prompt + start : None if end is None else prompt + end]

    @property
    def matcher(self) -> Matcher:
        """Copied on first use, so that the samples of a large n that still wait cost nothing."""
        if self._matcher is None:
            assert self.controls.grammar is not None
            self._matcher = self.controls.grammar.fork()
        return self._matcher

    def edits(self) -> Edits:
        edits = Edits()
        for rule in self.controls.rules:
            rule(edits, self)
        return edits

    def fork(self) -> Self:
        twin = copy.copy(self)
        twin.token_ids, twin.logprobs, twin.text_ends = self.token_ids[:], self.logprobs[:], self.text_ends[:]
        twin.detokenizer = copy.copy(self.detokenizer)
        twin._matcher = self._matcher and self._matcher.fork()  # noqa: SLF001
        return twin

    def append(self, token: int) -> None:
        request = self.request
        is_stop = token in request.stop_tokens
        if self.controls.grammar and not is_stop:
            self.matcher.consume(token)
        self.token_ids.append(token)
        if is_stop:
            self.finish_reason, self.stop_reason = "stop", request.stop_tokens[token]
        elif self.num_generated == request.max_tokens:
            self.finish_reason = "length"

        is_hidden = is_stop and not request.params.include_stop_str_in_output
        self._add_text(b"" if is_hidden else self.controls.text_bytes(token))
        if self.finish_reason:
            self._matcher = None

    def _add_text(self, piece: bytes) -> None:
        params, checked = self.request.params, len(self.detokenizer.text)
        self.detokenizer.add(piece, last=bool(self.finish_reason))
        self.text_ends.append(len(self.detokenizer.text))
        if not params.stop or self.num_generated <= params.min_tokens:
            return
        if stop := self.detokenizer.cut_at_stop(params.stop, checked, keep_stop=params.include_stop_str_in_output):
            self.finish_reason, self.stop_reason = "stop", stop

    def settled_length(self) -> int:
        """How much of the text no later token can take back."""
        params = self.request.params
        nothing_to_cut = self.finish_reason or params.include_stop_str_in_output
        return self.detokenizer.settled_length(() if nothing_to_cut else params.stop or ())
