"""The text of a reply's tokens, as markers are looked for in it and as it is shown."""

import bisect
from array import array
from collections.abc import Callable, Container
from typing import NamedTuple

from oddsmith.base.json_data import JsonObject
from oddsmith.text.control_tokens import ControlTokens
from oddsmith.text.detokenizer import Detokenizer
from oddsmith.text.replies.template import Marker

_HIDDEN = "\udfff"
_LOOK_BEHIND = 256


class Piece(NamedTuple):
    """What one token adds."""

    text: str
    is_control: bool
    is_hidden: bool


class Found(NamedTuple):
    start: int
    end: int
    captures: JsonObject
    is_final: bool
    """Whether no later text can change it."""


class PieceDecoder:
    def __init__(
        self, token_bytes: Callable[[int], bytes], control_ids: Container[int], hidden_ids: Container[int], held: int
    ) -> None:
        """After token healing, the first `held` bytes only write the prompt's ending again."""
        self._token_bytes, self._control_ids, self._hidden_ids = token_bytes, control_ids, hidden_ids
        self._held = held
        self._detokenizer = Detokenizer()

    def piece(self, token: int, *, is_left_out: bool) -> Piece:
        whole = self._token_bytes(token)
        data, is_control = whole[self._held :], token in self._control_ids and not self._held
        self._held = max(0, self._held - len(whole))
        if is_left_out or token in self._hidden_ids:
            return Piece(data.decode(errors="replace") if is_control else "", is_control, is_hidden=True)
        return Piece(self._decoded(data, last=False), is_control, is_hidden=False)

    def rest(self) -> str:
        """Of a character that was never finished."""
        return self._decoded(b"", last=True)

    def _decoded(self, data: bytes, last: bool) -> str:
        self._detokenizer.text = ""
        self._detokenizer.add(data, last=last)
        return self._detokenizer.text


class Transcript:
    """Positions count from the start of the turn, which may lie in the prompt."""

    def __init__(self, start: str, controls: ControlTokens) -> None:
        self._controls = controls
        self._marked, self._shown = start, controls.marks.unmarked(start)
        self._forgotten = 0
        self._ordinary = 0
        """How much of the text's end comes from ordinary tokens."""
        self._token_starts = array("q")

    def __len__(self) -> int:
        return self._forgotten + len(self._marked)

    def add_token(self, piece: Piece) -> None:
        self._token_starts.append(len(self))
        self.add(piece)

    def add(self, piece: Piece) -> None:
        self._shown += _HIDDEN * len(piece.text) if piece.is_hidden else piece.text
        if piece.is_control:
            self._marked, self._ordinary = self._marked + piece.text, 0
            return
        kept = len(self._marked) - min(self._ordinary, self._controls.longest, len(self._marked))
        self._marked = self._marked[:kept] + self._controls.mark(self._marked[kept:] + piece.text)
        self._ordinary += len(piece.text)

    def forget(self, position: int) -> None:
        """Nothing before it will be asked for. This keeps the cost of a token from growing with the text."""
        if (count := position - self._forgotten - _LOOK_BEHIND) > _LOOK_BEHIND:
            self._marked, self._shown = self._marked[count:], self._shown[count:]
            self._forgotten += count

    def find(self, marker: Marker, position: int, *, last: bool) -> Found | None:
        text, offset = self._marked, self._forgotten
        match = marker.pattern.search(text, position - offset, partial=not last)
        if match is None:
            return None
        is_at_end = match.end() == len(text) or text[match.end() :] == "\n"  # `$` matches there too.
        is_final = last or not (match.partial or (is_at_end and marker.can_grow))
        captures = {name: value for name, value in match.groupdict().items() if value is not None}
        return Found(offset + match.start(), offset + match.end(), captures, is_final)

    def marked(self, start: int, end: int) -> str:
        return self._marked[start - self._forgotten : end - self._forgotten]

    def shown(self, start: int, end: int) -> str:
        return self._shown[start - self._forgotten : end - self._forgotten].replace(_HIDDEN, "")

    def reveal(self, start: int, end: int) -> None:
        """Shows the special tokens here."""
        text = self._controls.marks.unmarked(self.marked(start, end))
        self._shown = self._shown[: start - self._forgotten] + text + self._shown[end - self._forgotten :]

    def shown_end(self, start: int, end: int) -> int:
        """Where this text ends, but for hidden tokens such as EOS."""
        return start + len(self._shown[start - self._forgotten : end - self._forgotten].rstrip(_HIDDEN))

    def tokens(self, start: int, end: int) -> range:
        """Those that write any of this text. Hidden ones at its end do not count."""
        end, starts = self.shown_end(start, end), self._token_starts
        if start == end or not starts:
            return range(0)
        writer = max(0, bisect.bisect_right(starts, start) - 1)
        # The first bytes of a character add no text, and so start where its last do.
        return range(bisect.bisect_left(starts, starts[writer]), bisect.bisect_left(starts, end))
