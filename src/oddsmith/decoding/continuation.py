"""One way of continuing a prompt: a sample or a beam."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

from oddsmith.backends.sampler import Edits
from oddsmith.base.arrays import Floats, Ints
from oddsmith.decoding.grammar import Matcher
from oddsmith.decoding.request import Request
from oddsmith.decoding.spellings import Spellings
from oddsmith.errors import GenerationError
from oddsmith.logprobs import LogprobArrays
from oddsmith.text.detokenizer import Detokenizer, SpecialStops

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
    token_bytes: Callable[[int], bytes]
    """What it would add, if special tokens were shown."""
    unspaced_ids: frozenset[int]
    """The decoder's space between two of these is left out."""
    special_stops: SpecialStops | None
    """As they stand before the first token."""
    spell: Callable[[str], list[int]]
    spell_bytes: Callable[[bytes], list[int]]
    spellings: Spellings | None
    """Of the choices of a beam search."""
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
        self.masks: list[Ints] = []
        """The ids that each was drawn from, if they are wanted. Beams draw nothing, so a fork has none."""
        self.cumulative_logprob = 0.0
        self.held = b"".join(map(controls.token_bytes, request.healed_ids))
        """The end of a healed prompt, which the next tokens must spell and which is no part of the text."""
        self.detokenizer = Detokenizer()
        self.text_ends: list[int] = []
        """The length of the text after each generated token."""
        self.finish_reason: str | None = None
        self.stop_reason: int | str | None = None
        self._matcher: Matcher | None = None
        self._special_stops = controls.special_stops
        self.thinking_budget = request.framing.budget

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

    def new_bytes(self, token: int) -> bytes:
        """What a token would add to the text."""
        return self.controls.text_bytes(token)[len(self.held) :]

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
            for part in self.controls.spell_bytes(self.new_bytes(token)) if self.held else [token]:
                self.matcher.consume(part)
        self.token_ids.append(token)
        if self.thinking_budget and (written := self.controls.token_bytes(token)[len(self.held) :]):
            self.thinking_budget = self.thinking_budget.after(token, written)
        if is_stop:
            self.finish_reason, self.stop_reason = "stop", request.stop_tokens[token]
        elif self.num_generated == request.max_tokens:
            if request.cache_shortage:
                raise GenerationError(request.cache_shortage)
            self.finish_reason = "length"

        checked = len(self.detokenizer.text)
        self._add_text(token, is_stop)
        self.held = self.held[len(self.controls.token_bytes(token)) :]
        if request.params.stop and self.num_generated > request.params.min_tokens:
            self._cut_at_stop(request.params.stop, checked)
        if self.finish_reason:
            self._matcher = None

    def _add_text(self, token: int, is_stop: bool) -> None:
        controls, start = self.controls, len(self.detokenizer.text)
        is_left_out = is_stop and not self.request.params.include_stop_str_in_output
        piece = b"" if is_left_out else self.new_bytes(token)
        if token in controls.unspaced_ids and self.num_generated > 1 and self.token_ids[-2] in controls.unspaced_ids:
            piece = piece.removeprefix(b" ")
        self.detokenizer.add(piece, last=bool(self.finish_reason))
        self.text_ends.append(len(self.detokenizer.text))
        if self._special_stops:
            is_skipped = not (piece or is_stop or self.held)
            spelled = controls.token_bytes(token).decode() if is_skipped else self.detokenizer.text[start:]
            self._special_stops = self._special_stops.after(spelled, is_hidden=is_skipped)

    def _cut_at_stop(self, stops: Sequence[str], checked: int) -> None:
        """At the first to end beyond `checked` characters."""
        matches = self.detokenizer.find_stops(stops, checked)
        if self._special_stops:
            matches += self._special_stops.matches()
        if matches:
            stop, start, end = min(matches, key=lambda match: match.end)
            kept = end if self.request.params.include_stop_str_in_output else start
            self.detokenizer.text = self.detokenizer.text[:kept]
            self.finish_reason, self.stop_reason = "stop", stop

    def settled_length(self) -> int:
        """How much of the text no later token can take back."""
        params = self.request.params
        if self.finish_reason or params.include_stop_str_in_output:
            return len(self.detokenizer.text)
        settled = self.detokenizer.settled_length(params.stop or ())
        return min(settled, self._special_stops.settled_length()) if self._special_stops else settled
