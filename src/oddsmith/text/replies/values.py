"""The content parsers and the transforms of Transformers' `response_template`. Text that does not fit raises."""

import re
from collections.abc import Callable, Iterator
from typing import Any

import regex

from oddsmith.base.json_data import JsonObject
from oddsmith.text.replies import json_text

MISFITS = (ValueError, LookupError, TypeError, RecursionError)
_PLACEHOLDER = re.compile(r"\{(\w+(?:\.\w+)*)\}")


def _text(text: str, options: JsonObject) -> str:
    return text.strip() if options.get("strip", True) else text


def _json(text: str, options: JsonObject) -> Any:
    delimiters, unquoted_keys = options.get("string_delims", ()), options.get("unquoted_keys", False)
    try:
        return json_text.loads_dialect(text, delimiters, unquoted_keys)
    except ValueError:
        if options.get("allow_non_json"):
            return _text(text, options)
        raise


def _nested(text: str, parser: JsonObject | None) -> Any:
    return text if parser is None else PARSERS[parser.get("name", "text")](text, parser.get("args", {}))


def _tags_alone(pattern: regex.Pattern[str], text: str) -> Iterator[regex.Match[str]]:
    """An argument that is never closed fails the call, and is not lost."""
    while text := text.lstrip():
        if not (tag := pattern.match(text)) or not tag.end():
            raise ValueError("There is text outside the tags.")
        yield tag
        text = text[tag.end() :]


def _tags(text: str, options: JsonObject) -> JsonObject:
    """`only_tags` is not Transformers'."""
    pattern = regex.compile(options["tag_pattern"], regex.DOTALL)
    values: dict[str, list[object]] = {}
    for tag in _tags_alone(pattern, text) if options.get("only_tags") else pattern.finditer(text):
        parser = options.get("value_parser")
        if choice := options.get("value_parser_by"):
            parser = choice["parsers"].get(tag[choice["group"]], parser)
        values.setdefault(tag["key"], []).append(_nested(tag.groupdict().get("value") or "", parser))
    merges = options.get("merge_duplicates")
    return {key: found if merges and len(found) > 1 else found[-1] for key, found in values.items()}


def _lines(text: str, options: JsonObject) -> JsonObject:
    lines = text.split(options.get("line_sep", "\n"))
    pairs = (_text(line, options).partition(options.get("kv_sep", ":")) for line in lines)
    return {
        _text(key, options): _nested(_text(value, options), options.get("value_parser"))
        for key, separator, value in pairs
        if separator
    }


PARSERS: dict[str, Callable[[str, JsonObject], Any]] = {
    "text": _text,
    "int": lambda text, options: int(text),
    "float": lambda text, options: float(text),
    "bool": lambda text, options: _text(text, options).lower() in ("true", "1"),
    "json": _json,
    "xml-inline": _tags,
    "kv-lines": _lines,
    "python-call-list": lambda text, options: json_text.loads_python_calls(text),
}


def transformed(shape: object, scope: JsonObject) -> Any:
    """`shape`, with each string such as "{content.name}" replaced by what it names in `scope`."""
    if isinstance(shape, dict):
        return {key: transformed(item, scope) for key, item in shape.items()}
    if isinstance(shape, list):
        return [transformed(item, scope) for item in shape]
    if not isinstance(shape, str) or not (placeholder := _PLACEHOLDER.fullmatch(shape)):
        return shape
    value: Any = scope
    for key in placeholder[1].split("."):
        value = value[key]
    return value
