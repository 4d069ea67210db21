"""Transformers' `response_template`, compiled: the fields of a reply, and what opens and closes each."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import regex

from oddsmith.base import checks as check
from oddsmith.base.json_data import JsonObject
from oddsmith.errors import InvalidRequestError
from oddsmith.text.control_tokens import any_of
from oddsmith.text.messages import REASONING_KEYS
from oddsmith.text.replies.values import PARSERS, transformed

Kind = Literal["reasoning", "content", "tool_call"]
_KINDS: dict[str, Kind] = {"tool_calls": "tool_call", **dict.fromkeys(REASONING_KEYS, "reasoning")}
_VERSION = 1


class Marker(NamedTuple):
    pattern: regex.Pattern[str]
    literals: tuple[str, ...]
    """Empty if it was given as a pattern."""

    @property
    def can_grow(self) -> bool:
        """Whether more text could lengthen a match that ends the text so far."""
        literals = self.literals
        return not literals or any(one != other and one.startswith(other) for one in literals for other in literals)


@dataclass(frozen=True, eq=False)
class Field:
    kind: Kind
    opening: Marker | None
    """The field that has none takes the text outside the others."""
    closing: Marker | None
    spec: JsonObject

    @property
    def parser(self) -> str:
        return str(self.spec.get("content", "text"))

    @property
    def options(self) -> JsonObject:
        return self.spec.get("content_args") or {}

    def values(self, body: str, captures: JsonObject) -> list[Any]:
        """What one region holds. That may be several calls."""
        value, shape = PARSERS[self.parser](body, self.options), self.spec.get("transform")
        if self.spec.get("transform_each"):
            return [transformed(shape, captures | item) for item in value]
        if shape is not None:
            value = transformed(shape, captures | {"content": value})
        return value if isinstance(value, list) else [value]


class ResponseTemplate(NamedTuple):
    anchor: Marker
    """Its last match in a prompt is where the assistant's turn begins."""
    fields: tuple[Field, ...]

    def of_kind(self, kind: Kind) -> list[Field]:
        return [field for field in self.fields if field.kind == kind]


def read_response_template(given: object) -> ResponseTemplate:
    spec = check.mapping("response_template", given)
    check.integer("version", spec.get("version", _VERSION), _VERSION, _VERSION)
    fields = tuple(read_field(name, field) for name, field in check.mapping("fields", spec.get("fields")).items())
    check.require(sum(not field.opening for field in fields) <= 1, None, "Only one field may lack open.")
    anchor = read_marker(spec, "start_anchor") or check.refuse("start_anchor", None, "given")
    return ResponseTemplate(anchor, fields)


def read_field(name: str, given: object) -> Field:
    """A field that OpenAI's messages lack counts as content, so that its text is not lost."""
    spec = check.mapping(name, given)
    field = Field(_KINDS.get(name, "content"), read_marker(spec, "open"), read_marker(spec, "close"), spec)
    check.one_of("content", field.parser, PARSERS)
    check.mapping("content_args", field.options)
    check.text("join", spec.get("join") or "")
    check.require(field.opening or field.kind != "tool_call", None, "tool_calls needs open or open_pattern.")
    return field


def read_marker(spec: JsonObject, key: str) -> Marker | None:
    if key in spec:
        literals = check.phrases(key, spec[key], most=256, longest=1024)
        return Marker(regex.compile(any_of(literals)), tuple(literals))
    if (name := f"{key}_pattern") not in spec:
        return None
    try:
        return Marker(regex.compile(check.text(name, spec[name]), regex.DOTALL), ())
    except regex.error as error:
        raise InvalidRequestError(f"{name} is not a regular expression: {error}.", name) from None
