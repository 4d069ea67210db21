"""JSON and the dialects of it that models write. Numbers keep their digits, which a float could change."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

# A string matches even if it is never closed, which keeps a search linear.
_STRING = r'"(?:\\.|[^"\\])*"?'
_PYTHON_PIECE = re.compile(
    rf"""(?P<string>{_STRING}|'(?:\\.|[^'\\])*'?) | (?P<word>[\w.-]+)\s*(?P<role>[(=]?) | \)""", re.DOTALL | re.VERBOSE
)
_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_QUOTE_OR_ESCAPE = re.compile(r'\\.|"', re.DOTALL)
_JSON_QUOTING = {"\\'": "'", '"': '\\"'}


@dataclass(frozen=True)
class Number:
    text: str


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON.")


def loads(text: str, *, strict: bool = True) -> Any:
    return json.loads(text, parse_int=Number, parse_float=Number, parse_constant=_refuse_constant, strict=strict)


def dumps(value: object) -> str:
    if isinstance(value, Number):
        return value.text
    if isinstance(value, dict):
        return "{" + ", ".join(f"{dumps(key)}: {dumps(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(dumps, value)) + "]"
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def loads_dialect(text: str, string_delimiters: Sequence[Sequence[str]], unquoted_keys: bool) -> Any:
    """As Gemma 4 writes it: `{city:<|"|>Oslo<|"|>}`."""
    quoted = [f"{re.escape(opening)}(.*?){re.escape(closing)}" for opening, closing in string_delimiters]
    keys = [r"(?<=[{,])\s*([\w$.-]+)\s*(?=:)"] if unquoted_keys else []

    if not (quoted or keys):
        return loads(text)

    def as_json(found: re.Match[str]) -> str:
        return dumps(found[found.lastindex]) if found.lastindex else found[0]

    return loads(re.sub("|".join([*quoted, _STRING, *keys]), as_json, text, flags=re.DOTALL))


def loads_python_calls(text: str) -> Any:
    """`[weather(city='Oslo')]`, as a list with each call's `name` and `arguments`."""
    return loads(_PYTHON_PIECE.sub(_python_as_json, text), strict=False)


def _python_as_json(found: re.Match[str]) -> str:
    if string := found["string"]:
        return '"' + _QUOTE_OR_ESCAPE.sub(lambda piece: _JSON_QUOTING.get(piece[0], piece[0]), string[1:-1]) + '"'
    if not (word := found["word"]):
        return "}}"
    if found["role"] == "(":
        return f'{{"name": "{word}", "arguments": {{'
    if found["role"] == "=":
        return f'"{word}":'
    return _PYTHON_CONSTANTS.get(word, word) + " "
