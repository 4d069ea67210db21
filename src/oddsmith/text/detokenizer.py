"""Text that grows a token at a time and is never revised."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self


class StopMatch(NamedTuple):
    stop: str
    start: int
    end: int


@dataclass
class Detokenizer:
    text: str = ""
    pending: bytes = b""
    """The start of a character whose other bytes are still to come."""

    def add(self, token_bytes: bytes, *, last: bool) -> None:
        data = self.pending + token_bytes
        piece, used = codecs.utf_8_decode(data, "replace", last)
        self.text += piece
        self.pending = data[used:]

    def find_stops(self, stops: Sequence[str], checked: int) -> list[StopMatch]:
        """For each stop string, its first match that ends beyond `checked` characters."""
        starts = ((self.text.find(stop, max(0, checked - len(stop) + 1)), stop) for stop in stops)
        return [StopMatch(stop, start, start + len(stop)) for start, stop in starts if start >= 0]

    def settled_length(self, stops: Sequence[str]) -> int:
        """The length of the text, less any ending that could be the start of a stop string."""
        text = self.text
        settled = len(text)
        for stop in stops:
            start = text.find(stop[0], max(0, len(text) - len(stop) + 1), settled)
            while start >= 0 and not stop.startswith(text[start:]):
                start = text.find(stop[0], start + 1, settled)
            if start >= 0:
                settled = start
        return settled


class SpecialStops(NamedTuple):
    """Looks for stop strings that name a special token, in a text that leaves such tokens out.

    It follows the text with those tokens spelled out. The positions that it gives are in the text without them.
    """

    stops: Sequence[str]
    spelled: str = ""
    hidden: tuple[range, ...] = ()
    """Where the special tokens are in `spelled`."""
    checked: int = 0
    """The length of `spelled` before the last token."""

    def after(self, piece: str, *, is_hidden: bool) -> Self:
        start, spelled = len(self.spelled), self.spelled + piece
        hidden = (*self.hidden, range(start, len(spelled))) if is_hidden else self.hidden
        return self._replace(spelled=spelled, hidden=hidden, checked=start)

    def matches(self) -> list[StopMatch]:
        found = Detokenizer(self.spelled).find_stops(self.stops, self.checked)
        return [StopMatch(stop, self._visible(start), self._visible(end)) for stop, start, end in found]

    def settled_length(self) -> int:
        return self._visible(Detokenizer(self.spelled).settled_length(self.stops))

    def _visible(self, position: int) -> int:
        return position - sum(min(position, span.stop) - span.start for span in self.hidden if span.start < position)
