"""A prompt with a place for each of some columns, as `--template` gives it."""

import json
import re
from collections.abc import Mapping

from oddsmith.base import checks as check
from oddsmith.errors import InvalidRequestError

# A shell passes \n on as two characters.
_ESCAPES = {"{{": "{", "}}": "}", "\\n": "\n", "\\t": "\t", "\\\\": "\\"}
_PIECE = re.compile(r"\{\{|\}\}|\\[nt\\]|\{(?P<column>[^{}]+)\}|[{}]")


def template_columns(template: str) -> list[str]:
    """Refuses a template that is not well formed."""
    pieces = list(_PIECE.finditer(check.text("--template", template)))
    if stray := next((piece for piece in pieces if piece[0] in ("{", "}")), None):
        raise InvalidRequestError(
            f"--template has a lone {stray[0]} at character {stray.start() + 1}. "
            "Write {name} for a column, and {{ or }} for a brace."
        )
    columns = list(dict.fromkeys(piece["column"] for piece in pieces if piece["column"]))
    return columns or check.refuse("--template", template, "a text with a {column} in it")


def filled(template: str, cells: Mapping[str, object]) -> str:
    """A cell's own braces and backslashes stay as they are."""

    def replacement(piece: re.Match[str]) -> str:
        if not (column := piece["column"]):
            return _ESCAPES[piece[0]]
        if (cell := cells.get(column)) is None:
            raise InvalidRequestError(f"The row has no value for {{{column}}}.")
        return json.dumps(cell, ensure_ascii=False, default=str) if isinstance(cell, list | dict) else str(cell)

    return _PIECE.sub(replacement, template)
