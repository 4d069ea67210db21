"""Finds the regions of a response template in a growing transcript."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from oddsmith.base.json_data import JsonObject
from oddsmith.text.replies import arguments
from oddsmith.text.replies.json_text import dumps
from oddsmith.text.replies.syntax import Stage
from oddsmith.text.replies.template import Field, Kind, Marker
from oddsmith.text.replies.transcript import Found, Transcript
from oddsmith.text.replies.turn import Turn
from oddsmith.text.replies.values import MISFITS

Constraint = Literal["json", "other"] | None
_SELF_CLOSING = ("json", "python-call-list")
"""These parsers fail on a text that is cut short, and their syntax quotes its strings."""
_MOST_MISREADINGS = 256
"""Each may cost a pass over the reply, and a model that is stuck in a loop can write thousands of broken calls."""


class Stretch(NamedTuple):
    """Some of a region's text, or a whole call."""

    kind: Kind
    text: str
    start: int
    end: int
    name: str | None = None


class _Region:
    """Gives the text of a field, less the whitespace that the field strips from its ends."""

    def __init__(self, field: Field, opened: Found | None = None) -> None:
        self.field, self.opened = field, opened
        self.has_text = False
        self.blank = ""

    def take(self, text: str) -> str:
        if self.field.options.get("strip", True):
            text = self.blank + text if self.has_text else text.lstrip()
            stripped = text.rstrip()
            text, self.blank = stripped, text[len(stripped) :]
        self.has_text |= bool(text)
        return text


class Scanner:
    """What looks like a call, but is not a valid one to a tool that can be called, stays content."""

    def __init__(self, turn: Turn, transcript: Transcript, constraint: Constraint) -> None:
        self._turn, self._transcript, self._constraint = turn, transcript, constraint
        self._fields = turn.format.template.fields
        self._content = turn.format.template.of_kind("content")[0]
        self._implicit = next((field for field in self._fields if not field.opening), None)
        self._region = self._outside()
        self._position = 0
        self._opens_from = 0
        """A marker may have no width, and must not open twice in one place."""
        self._written: set[Kind] = set()
        self._misreadings_left = _MOST_MISREADINGS

    def scan(self, *, last: bool = False, is_cut: bool = False) -> Iterator[Stretch]:
        """What has become certain. `is_cut` says that the model did not end the reply itself."""
        while True:
            field, found = self._next_marker(last)
            yield from self._text_until(found.start if found else len(self._transcript))
            if found and found.is_final:
                yield from self._cross(field, found)
            elif last and (call := self._open_call):
                yield from self._end_last_call(*call, is_cut)
            else:
                break
        if not self._open_call:
            self._transcript.forget(self._position)

    def _outside(self) -> _Region | None:
        return _Region(self._implicit) if self._implicit else None

    @property
    def _open_call(self) -> tuple[Field, Found] | None:
        region = self._region
        return (region.field, region.opened) if region and region.opened and region.field.kind == "tool_call" else None

    def _can_open(self, field: Field) -> bool:
        """Text that a grammar wrote may look like a marker, as a JSON string with `<think>` in it does."""
        tools = self._turn.tools
        if field.kind == "reasoning" and (self._constraint or tools.is_enforced):
            return self._turn.stage is not Stage.ANSWERING and not self._written
        if field.kind == "tool_call" and self._implicit:
            is_in_answer = self._constraint == "json" and "content" in self._written
            return bool(tools.functions) and not tools.is_named and not is_in_answer
        return True

    def _watched(self) -> Iterator[tuple[Field | None, Marker, int]]:
        """Each marker that could come next, with the field that it opens and where to look from."""
        region = self._region
        if region is None or not region.opened:
            for field in self._fields:
                if field.opening and self._can_open(field):
                    yield field, field.opening, max(self._position, self._opens_from)
        if region and region.field.closing:
            yield None, region.field.closing, self._position

    def _next_marker(self, last: bool) -> tuple[Field | None, Found | None]:
        """The earliest. Of those in one place, one that is still in doubt, and then the longest."""
        candidates = []
        is_outside = self._region is None or not self._region.opened
        for field, marker, position in self._watched():
            found = self._transcript.find(marker, position, last=last) if position <= len(self._transcript) else None
            closes_nothing = found and is_outside and not field and found.is_final and found.end == self._position
            if found and not closes_nothing:
                candidates.append((field, found))
        return min(candidates, key=lambda one: (one[1].start, one[1].is_final, -one[1].end), default=(None, None))

    def _text_until(self, end: int) -> Iterator[Stretch]:
        start, self._position = self._position, end
        if self._region is None or self._open_call:
            return
        generated = len(self._turn.start)
        if start < min(end, generated):  # The prompt's own text is not given back.
            self._text(self._region, start, min(end, generated))
            self._region.blank = ""
        if max(start, generated) < end:
            yield self._text(self._region, max(start, generated), end)

    def _text(self, region: _Region, start: int, end: int) -> Stretch:
        field, is_first = region.field, not region.has_text
        text = region.take(self._transcript.shown(start, end))
        if text and is_first and field.kind in self._written:
            joint = field.spec.get("join")
            text = ("\n" if joint is None else joint) + text
        if text.strip():
            self._written.add(field.kind)
        return Stretch(field.kind, text, start, end)

    def _cross(self, opens: Field | None, marker: Found) -> list[Stretch]:
        if opens and opens.kind == "tool_call" and not self._misreadings_left:
            return self._give_up_call(marker)
        if opens:
            self._region, self._position = _Region(opens, marker), marker.end
            self._opens_from = marker.start + 1
            return []
        if not (call := self._open_call):
            self._region, self._position = self._outside(), marker.end
            return []
        values = self._read(*call, marker)
        if values is None and self._misreadings_left and marker.start < len(self._transcript):
            self._position = marker.start + 1  # It may be inside a string, with the true one still to come.
            return []
        return self._end_call(*call, marker, values)

    def _end_last_call(self, field: Field, opened: Found, is_cut: bool) -> list[Stretch]:
        """A call need not be closed, since many end with a stop token."""
        end = len(self._transcript)
        closed = Found(self._transcript.shown_end(opened.end, end), end, {}, is_final=True)
        may_be_whole = not is_cut or field.parser in _SELF_CLOSING
        return self._end_call(field, opened, closed, self._read(field, opened, closed) if may_be_whole else None)

    def _read(self, field: Field, opened: Found, closed: Found) -> list[Any] | None:
        """None if the text between the markers is not in the field's syntax."""
        try:
            return field.values(self._transcript.marked(opened.end, closed.start), opened.captures | closed.captures)
        except MISFITS:
            self._misreadings_left -= 1
            return None

    def _end_call(self, field: Field, opened: Found, closed: Found, values: list[Any] | None) -> list[Stretch]:
        """It is given up unless all the region's calls are valid."""
        if values is None or self._escapes_grammar(opened):
            return self._give_up_call(opened)
        try:
            calls = [self._call(value["function"], field) for value in values]
        except MISFITS:
            return self._give_up_call(opened)
        self._region, self._position = self._outside(), closed.end
        self._written.add("tool_call")
        if closed.start <= len(self._turn.start):  # It is the prompt's own.
            return []
        return [Stretch("tool_call", text, opened.start, closed.start, name) for name, text in calls]

    def _escapes_grammar(self, opened: Found) -> bool:
        """Whether the call was written as free text, which the grammar for calls has not checked."""
        syntax = self._turn.format.calls
        trigger = syntax.trigger if syntax and self._turn.tools.is_enforced else ""
        return trigger not in self._transcript.marked(opened.start, opened.end + len(trigger))

    def _give_up_call(self, opened: Found) -> list[Stretch]:
        """Its opening becomes content, and what follows is read again."""
        self._region, self._position = _Region(self._implicit or self._content), opened.start
        self._opens_from = max(opened.end, opened.start + 1)
        self._transcript.reveal(opened.start, opened.end)
        return list(self._text_until(opened.end))

    def _call(self, function: JsonObject, field: Field) -> tuple[str, str]:
        marks = self._turn.format.controls.marks
        name = marks.unmarked(function["name"])
        parameters, given = self._turn.tools.parameters(name), function.get("arguments")
        if isinstance(given, dict) and "value_parser_by" not in field.options:
            given = arguments.typed(given, parameters, are_quoted=field.parser in _SELF_CLOSING)
        text = given if isinstance(given, str) else dumps({} if given is None else given)
        # JSON can escape half of a surrogate pair, which UTF-8 cannot hold.
        return name, marks.unmarked(text).encode(errors="backslashreplace").decode()
