"""Counts a continuation's thinking, and ends it when its budget is spent."""

from collections.abc import Iterable
from typing import NamedTuple, Self

from oddsmith.text.control_tokens import ControlTokens
from oddsmith.text.replies.syntax import Thinking
from oddsmith.text.tokenizer import Tokenizer

_LONGEST_CONTINUATION = 3
"""The most bytes that can follow the first of a character."""


def _control_bytes(token: int) -> bytes:
    """No text spells these, since UTF-8 has no 0xFF."""
    return b"\xff%d\xff" % token


def _marker_bytes(pieces: Iterable[str | int]) -> bytes:
    return b"".join(piece.encode() if isinstance(piece, str) else _control_bytes(piece) for piece in pieces)


class ThinkingBudget(NamedTuple):
    """As it stands after some tokens."""

    opening: bytes
    closing: bytes
    control_ids: frozenset[int]
    closing_ids: tuple[int, ...]
    left: int
    is_open: bool
    only_leads: bool = False
    """Under a grammar, thinking can only begin a reply. A later marker is part of an answer or of a call."""
    recent: bytes = b""
    """The end of the output, in which a marker may have begun."""
    forced: int = 0
    """How many of `closing_ids` have been written."""

    @classmethod
    def of(cls, thinking: Thinking, controls: ControlTokens, tokenizer: Tokenizer, tokens: int, is_open: bool) -> Self:
        opening, closing = controls.split(thinking.opening), controls.split(thinking.closing)
        ids = frozenset(piece for piece in (*opening, *closing) if isinstance(piece, int))
        spelled = (tokenizer.spell(piece) if isinstance(piece, str) else [piece] for piece in closing)
        closing_ids = tuple(token for piece in spelled for token in piece)
        return cls(_marker_bytes(opening), _marker_bytes(closing), ids, closing_ids, tokens, is_open)

    def due_token(self, *, inside_character: bool) -> int | None:
        """The token that must come next, if any. A character that has begun is finished first."""
        may_wait = inside_character and self.left > -_LONGEST_CONTINUATION and not self.forced
        if self.is_open and self.left <= 0 and not may_wait:
            return self.closing_ids[self.forced]
        return None

    def after(self, token: int, new_bytes: bytes) -> Self | None:
        """None once no more thinking can come."""
        recent = self.recent + (_control_bytes(token) if token in self.control_ids else new_bytes)
        marker = self.closing if self.is_open else self.opening
        if self.only_leads and self._is_past_thinking(recent):
            return None
        left = self.left - 1 if self.is_open else self.left
        if marker in recent:
            return self._replace(left=left, is_open=not self.is_open, recent=b"", forced=0)
        is_forced = self.is_open and self.left <= 0 and token == self.closing_ids[self.forced]
        return self._replace(left=left, recent=recent[-len(marker) :], forced=self.forced + 1 if is_forced else 0)

    def _is_past_thinking(self, recent: bytes) -> bool:
        if self.is_open:
            return self.closing in recent
        return not self.opening.startswith(recent[: len(self.opening)])
