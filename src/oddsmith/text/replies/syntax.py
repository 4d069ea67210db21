"""How a family writes its thinking and its calls, for a grammar to follow."""

import enum
import json
from collections.abc import Iterable
from typing import NamedTuple

from oddsmith.text.replies.json_text import dumps


class Stage(enum.Enum):
    """Where a prompt leaves the assistant's turn."""

    FRESH = enum.auto()
    THINKING = enum.auto()
    ANSWERING = enum.auto()


class Thinking(NamedTuple):
    opening: str
    closing: str
    resumption: str = ""
    """What must follow the closing, before an answer or a call."""

    def is_open_after(self, text: str) -> bool:
        return text.rfind(self.opening) > text.rfind(self.closing)


class CallSyntax(NamedTuple):
    call: str
    """With NAME and ARGUMENTS in their places."""
    trigger: str
    """How the first call begins. Free text ends there."""
    opening: str = ""
    closing: str = ""
    """These two enclose all the calls of a reply."""
    between_calls: str | None = None
    """None if a reply has at most one."""
    argument: str | None = None
    """With KEY and VALUE in their places. None if the arguments are one JSON object."""
    between_arguments: str = ""
    quote: str | None = None
    """What encloses a string that is written as it is. None if strings are JSON's."""
    sorts_keys: bool = False
    writes_python: bool = False
    """Whether a value may be `True`, `False` or `None`, and a string may have single quotes."""
    other_call: str | None = None
    """A second form of `call`."""

    @property
    def quotes_name(self) -> bool:
        return '"NAME"' in self.call

    def around_arguments(self, name: str) -> tuple[str, str]:
        before, after = self.call.split("ARGUMENTS")
        return before.replace("NAME", json.dumps(name, ensure_ascii=False)[1:-1] if self.quotes_name else name), after

    def around_value(self, key: str) -> tuple[str, str]:
        assert self.argument is not None
        before, after = self.argument.split("VALUE")
        return before.replace("KEY", key), after

    def write(self, calls: Iterable[tuple[str, object]]) -> str:
        """Takes each call's name and arguments. Arguments that are a string are written as they are."""
        written = [self._arguments(arguments).join(self.around_arguments(name)) for name, arguments in calls]
        separator = "\n" if self.between_calls is None else self.between_calls
        return self.opening + separator.join(written) + self.closing

    def _arguments(self, arguments: object) -> str:
        if isinstance(arguments, str):
            return arguments
        if self.argument is None or not isinstance(arguments, dict):
            return json.dumps(arguments, ensure_ascii=False)
        pairs = (self._value(value).join(self.around_value(key)) for key, value in arguments.items())
        return self.between_arguments.join(pairs)

    def _value(self, value: object) -> str:
        if isinstance(value, str) and self.quote is not None:
            return f"{self.quote}{value}{self.quote}"
        return dumps(value)
