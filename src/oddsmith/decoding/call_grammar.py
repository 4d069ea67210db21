"""Lark rules for tool calls in a family's own syntax, whose arguments fit their schemas."""

import functools
import json
import re

from oddsmith.base import checks as check
from oddsmith.base.json_data import JsonObject
from oddsmith.base.json_schema import list_in, object_in
from oddsmith.decoding.lark import LarkWriter
from oddsmith.errors import InvalidRequestError
from oddsmith.text.replies.arguments import alternatives, is_bare_text, listed_values, types_of
from oddsmith.text.replies.syntax import CallSyntax
from oddsmith.text.replies.tool_use import ToolUse

_BARE_NAME = re.compile(r"[\w.-]+")
_JSON_TOKEN = re.compile(r'"(?:\\.|[^"\\])*"?|.', re.DOTALL)
_PYTHON_STRING = r"""/'(?:[^'\\\x00-\x1f]|\\['"\\nrt])*'/"""
_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}
_MOST_ARGUMENTS = 256
_DEEPEST_DIALECT = 4
_LOCAL_REFERENCE = '"$ref": "#'


def calls_rule(lark: LarkWriter, syntax: CallSyntax, tools: ToolUse, *, after_text: bool) -> str:
    """One call or more. With `after_text`, free text may come first."""
    forms = [syntax._replace(call=call) for call in (syntax.call, syntax.other_call) if call]
    calls = []
    for name in tools.functions:
        arguments = _Arguments(lark, syntax, name, tools.parameters(name)).rule()
        written = lark.controls.mark(name if syntax.quotes_name else _checked_bare(name))
        calls += [(*form.around_arguments(written), arguments) for form in forms]

    def literal(text: str) -> str:
        """Llama's call begins as a JSON answer does. The lexer keeps both in play only if it cuts them alike."""
        return " ".join(map(lark.literal, _JSON_TOKEN.findall(text) if text.startswith("{") else [text]))

    def call(opening: str, already_written: str = "") -> str:
        return lark.either(
            [
                f"{literal((opening + before).removeprefix(already_written))} {arguments} {lark.literal(after)}"
                for before, after, arguments in calls
                if (opening + before).startswith(already_written)
            ]
        )

    if after_text:
        body = f"{lark.text_through(syntax.trigger)} {call(syntax.opening, syntax.trigger)}"
    else:
        body = call(syntax.opening)
    if tools.is_parallel and syntax.between_calls is not None:
        body += f" {call(syntax.between_calls)}*"
    return lark.rule(f"{body} {lark.literal(syntax.closing)}")


class _Arguments:
    """Those of one function."""

    def __init__(self, lark: LarkWriter, syntax: CallSyntax, name: str, parameters: JsonObject) -> None:
        self._lark, self._syntax, self._name, self._root = lark, syntax, name, parameters
        self._value_of = functools.cache(self._value)

    def rule(self) -> str:
        if self._syntax.argument is None:
            return self._lark.arguments(self._root)
        shapes = alternatives({key: value for key, value in self._root.items() if key != "type"}, self._root)
        if others := {keyword for shape in shapes for keyword in shape} - _OBJECT_KEYWORDS:
            raise InvalidRequestError(
                f"The parameters of {check.shown(self._name)} have {check.shown(min(others))} at their top level, "
                "which this model's format of calls cannot enforce. List their properties.",
                "tools",
            )
        return self._lark.either([self._pairs(shape, 0) for shape in shapes])

    def _pairs(self, shape: JsonObject, depth: int) -> str:
        """For a syntax that writes each argument on its own. They come in one order, as JSON's do."""
        lark, separator = self._lark, self._lark.literal(self._syntax.between_arguments)
        properties, required = object_in(shape, "properties"), list_in(shape, "required")
        keys = check.items("tools", _keys_of(shape), _MOST_ARGUMENTS)
        # From the last argument back: what may follow if none has been written yet, and if one has.
        after_none = after_some = ""
        for key in reversed(sorted(keys, key=str.lower) if self._syntax.sorts_keys else keys):
            before, after = self._syntax.around_value(_checked_bare(key))
            pair = f"{lark.literal(before)} {self._value_of(json.dumps(properties.get(key, {})), after, depth)}"
            if key in required:
                after_none = lark.rule(f"{pair} {after_some}")
                after_some = lark.rule(f"{separator} {pair} {after_some}")
            else:
                after_none = lark.either([f"{pair} {after_some}", after_none])
                after_some = lark.rule(f"({separator} {pair})? {after_some}")
        return after_none

    def _value(self, source: str, after: str, depth: int) -> str:
        """A value of the schema in `source`, and what follows it. JSON can say what the family's dialect cannot."""
        lark, quote, schema = self._lark, self._syntax.quote, json.loads(source)
        rules = alternatives(schema, self._root)
        if quote is not None and types_of(schema, self._root) and is_bare_text(schema, self._root):
            return lark.either([text for rule in rules for text in self._bare_texts(rule, quote, after)])
        if quote and depth < _DEEPEST_DIALECT and len(rules) == 1 and (nested := self._nested(rules[0], depth + 1)):
            return lark.rule(f"{nested} {lark.literal(after)}")
        values = [lark.arguments(_standing_alone(schema, self._root))]
        if self._syntax.writes_python:
            values += [value for rule in rules for value in self._python_values(rule)]
        return lark.rule(f"{lark.either(values)} {lark.literal(after)}")

    def _bare_texts(self, rule: JsonObject, quote: str, after: str) -> list[str]:
        lark, types = self._lark, types_of(rule, {})
        if listed := listed_values(rule):
            texts = ("null" if value is None else quote + lark.controls.mark(str(value)) + quote for value in listed)
            return [f"{lark.literal(text)} {lark.literal(after)}" for text in texts]
        values = [lark.literal("null" + after)] if "null" in types else []
        if "string" in types or not types:
            values.append(f"{lark.literal(quote)} {self._free_text(quote + after)}")
        return values

    def _free_text(self, closing: str) -> str:
        """It ends where the parser will end it, with or without line breaks before the marker."""
        marker = closing.strip()
        return f"{self._lark.text_through(marker)} {self._lark.literal(closing.partition(marker)[2])}"

    def _nested(self, rule: JsonObject, depth: int) -> str | None:
        """Gemma 4's dialect goes on inside lists and objects."""
        if rule.get("type") == "array" and rule.keys() == {"type", "items"}:
            item = self._value_of(json.dumps(rule["items"]), "", depth)
            return f'"[" ({item} ("," {item})*)? "]"'
        is_plain_object = rule.get("type") == "object" and rule.keys() <= _OBJECT_KEYWORDS
        if is_plain_object and object_in(rule, "properties") and all(map(_BARE_NAME.fullmatch, _keys_of(rule))):
            return f'"{{" {self._pairs(rule, depth)} "}}"'
        return None

    def _python_values(self, rule: JsonObject) -> list[str]:
        if rule.keys() != {"type"}:
            words = (value for value in listed_values(rule) if isinstance(value, str) and _BARE_NAME.fullmatch(value))
            is_listed_text = self._syntax.quote is None and is_bare_text(rule, {})
            return [self._lark.literal(f"'{word}'") for word in words] if is_listed_text else []
        values = {"boolean": '"True" | "False"', "null": '"None"'}
        if self._syntax.quote is None:
            values["string"] = _PYTHON_STRING
        return [values[name] for name in types_of(rule, {}) if name in values]


def _keys_of(shape: JsonObject) -> list[str]:
    required = (key for key in list_in(shape, "required") if isinstance(key, str))
    return list(dict.fromkeys([*object_in(shape, "properties"), *required]))


def _checked_bare(name: str) -> str:
    if not _BARE_NAME.fullmatch(name):
        check.refuse("tools", name, "named with letters, digits, _, . and - in this model's format of calls")
    return name


def _standing_alone(schema: object, root: JsonObject) -> JsonObject:
    """An argument's schema, with what its references lead to."""
    if not isinstance(schema, dict):
        return {"allOf": [schema]}
    if _LOCAL_REFERENCE not in json.dumps(schema):
        return schema
    whole = json.dumps({**schema, "$defs": {"parameters": root}})
    return dict(json.loads(whole.replace(_LOCAL_REFERENCE, f"{_LOCAL_REFERENCE}/$defs/parameters")))
