"""Tool calls in the Hermes format: `<tool_call>{"name": ..., "arguments": {...}}</tool_call>`."""

import json
import re
from collections.abc import Sequence
from typing import NamedTuple

from oddsmith.text.detokenizer import Detokenizer

OPEN, CLOSE = "<tool_call>", "</tool_call>"
_DECODER = json.JSONDecoder(parse_constant=int)  # Which refuses NaN and Infinity.
_PUNCTUATION = re.compile(r"\s*[{:,]?\s*")


class ToolCall(NamedTuple):
    name: str
    arguments: str
    """JSON, exactly as the model wrote it."""


def call_frame(name: str) -> tuple[str, str]:
    """The text before a call's arguments, and after them."""
    return f'{OPEN}\n{{"name": {json.dumps(name, ensure_ascii=False)}, "arguments": ', f"}}\n{CLOSE}"


class ToolCallParser:
    """Parts growing text into content and calls, alike however the text is cut. What is no valid call stays content."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._held = ""
        self._after_call = False

    def feed(self, text: str, *, last: bool) -> tuple[str, list[ToolCall]]:
        self._held += text
        content, calls = "", list[ToolCall]()
        while True:
            if self._after_call:
                self._held = self._held.lstrip()
                self._after_call = not self._held
            start = self._held.find(OPEN)
            if start < 0:
                start = len(self._held) if last else Detokenizer(self._held).settled_length([OPEN])
            content, self._held = content + self._held[:start], self._held[start:]
            if not self._held.startswith(OPEN) or not (last or CLOSE in self._held):
                return content, calls
            if parsed := self._parse(last):
                calls.append(parsed[0])
                self._held, self._after_call = parsed[1], True
            elif last:
                content, self._held = content + OPEN, self._held[len(OPEN) :]
            else:  # The closing tag may be inside a string.
                return content, calls

    def _parse(self, last: bool) -> tuple[ToolCall, str] | None:
        """The call at the start of the held text, and what follows it."""
        body = self._held[len(OPEN) :].lstrip()
        try:
            call, end = _DECODER.raw_decode(body)
        except (ValueError, RecursionError):
            return None
        rest = body[end:].lstrip()
        closed = rest.startswith(CLOSE) or (last and not rest)
        if not closed or not isinstance(call, dict) or call.get("name") not in self._names:
            return None
        return ToolCall(call["name"], _member_text(body, len(call), "arguments") or "{}"), rest.removeprefix(CLOSE)


def _member_text(source: str, members: int, wanted: str) -> str | None:
    """Parsing a value and writing it again could change its numbers."""
    end = 0
    for _ in range(members):
        key, end = _DECODER.raw_decode(source, _skip_punctuation(source, end))
        start = _skip_punctuation(source, end)
        _, end = _DECODER.raw_decode(source, start)
        if key == wanted:
            return source[start:end]
    return None


def _skip_punctuation(source: str, at: int) -> int:
    match = _PUNCTUATION.match(source, at)
    return match.end() if match else at
