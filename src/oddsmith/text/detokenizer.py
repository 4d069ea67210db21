"""Text that grows a token at a time and is never revised."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass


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

    def cut_at_stop(self, stops: Sequence[str], checked: int, *, keep_stop: bool) -> str | None:
        """Cuts the text at the first stop string to end beyond `checked` characters, and returns that string."""
        starts = ((self.text.find(stop, max(0, checked - len(stop) + 1)), stop) for stop in stops)
        matches = [(start + len(stop), stop) for start, stop in starts if start >= 0]
        if not matches:
            return None
        end, stop = min(matches, key=lambda match: match[0])
        self.text = self.text[: end if keep_stop else end - len(stop)]
        return stop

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
