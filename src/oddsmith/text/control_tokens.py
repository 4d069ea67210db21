"""Tells a control token, such as `<|im_end|>`, from text that only spells one.

In marked text, such a spelling has a surrogate in place of its first character. No valid text has one, no marker
matches it, and every position stays where it was.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

from oddsmith.base import checks as check

_FIRST_SURROGATE = 0xD800
_SURROGATE = re.compile("[\ud800-\udfff]")
_ESCAPED_SURROGATE = re.compile(r"\\u(d[89a-f][0-9a-f]{2})")


def any_of(texts: Iterable[str]) -> str:
    """A pattern for the longest that fits."""
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"


class Marks:
    """For all the added tokens of one tokenizer."""

    def __init__(self, tokens: Iterable[str]) -> None:
        self._tokens = list(filter(None, tokens))
        initials = sorted({token[0] for token in self._tokens})
        self._stand_ins = {initial: chr(_FIRST_SURROGATE + index) for index, initial in enumerate(initials)}
        self._initials = str.maketrans({stand_in: initial for initial, stand_in in self._stand_ins.items()})

    def marked(self, token: str) -> str:
        return self._stand_ins[token[0]] + token[1:]

    @cached_property
    def _spelling(self) -> re.Pattern[str]:
        return re.compile(any_of(map(self.marked, self._tokens)))

    def unmarked(self, text: str) -> str:
        if not _SURROGATE.search(text):
            return text
        return self._spelling.sub(lambda found: found[0].translate(self._initials), text)

    def pieces(self, text: str) -> Iterator[tuple[str, bool]]:
        """The text in order, unmarked, and whether each piece is a spelling."""
        at = 0
        for found in self._spelling.finditer(text) if _SURROGATE.search(text) else ():
            yield text[at : found.start()], False
            yield found[0].translate(self._initials), True
            at = found.end()
        yield text[at:], False

    def mended(self, text: str) -> str:
        """A template that prints a dict escapes its marks, and one that changes a spelling leaves a mark alone."""

        def unescaped(found: re.Match[str]) -> str:
            stand_in = chr(int(found[1], 16))
            is_mark = self._spelling.match(stand_in + found.string[found.end() : found.end() + self._longest])
            return stand_in if is_mark else found[0]

        def kept(found: re.Match[str]) -> str:
            is_whole = self._spelling.match(found.string, found.start())
            return found[0] if is_whole else found[0].translate(self._initials)

        return _SURROGATE.sub(kept, _ESCAPED_SURROGATE.sub(unescaped, text))

    @cached_property
    def _longest(self) -> int:
        return max(map(len, self._tokens), default=0)


class ControlTokens:
    """The special tokens, and the added ones that a chat template writes."""

    def __init__(self, ids: Mapping[str, int], marks: Marks) -> None:
        self.ids, self.marks = ids, marks
        self.id_set = frozenset(ids.values())
        self.longest = max(map(len, ids), default=0)
        self._spelling = re.compile(f"({any_of(ids)})")

    def split(self, text: str) -> list[str | int]:
        """With each control token as its id."""
        return [self.ids.get(piece, piece) for piece in self._spelling.split(text) if piece]

    def from_last(self, text: str) -> str:
        """From the last control token on, or all of a text that has none."""
        return text[max((found.start() for found in self._spelling.finditer(text)), default=0) :]

    def mark(self, text: str) -> str:
        return self._spelling.sub(lambda found: self.marks.marked(found[0]), text)

    def mark_within(self, value: Any) -> Any:
        """Marks every string in some JSON data, keys included."""
        if isinstance(value, str):
            return self.mark(check.text("messages", value))
        if isinstance(value, Mapping):
            return {self.mark_within(key): self.mark_within(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.mark_within(item) for item in value]
        return value
