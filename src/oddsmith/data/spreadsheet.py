"""A job's output as CSV or TSV, which a spreadsheet, R and pandas all open."""

import base64
import csv
import json
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from oddsmith.data.arrow_types import Table
from oddsmith.data.schema import Row, kept_name

_LEFT_OUT = {
    *("prompt_token_ids", "generated_tokens", "scored_positions"),
    *("params", "batch_uuid", "time_taken_llm", "metrics"),
}
_ON_REQUEST = {"logprobs", "prompt_logprobs", "completions", "completion_scores", "embeddings", "generated_messages"}
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NUMBER = re.compile(r"[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?")


def _spelled(value: object) -> str:
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


def _as_cell(value: object) -> object:
    """An apostrophe keeps a spreadsheet from running text as a formula."""
    if isinstance(value, int | float | None):
        return value
    text = (
        json.dumps(value, ensure_ascii=False, default=_spelled) if isinstance(value, list | dict) else _spelled(value)
    )
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


class Spreadsheet:
    def __init__(self, tables: Callable[[], Iterator[Table]], outputs: Collection[str]) -> None:
        """It reads the tables twice, since a column for a label can turn up in any row."""
        self._tables, labels, filled = tables, dict[str, None](), set[str]()
        self._has_labels, names = "label_scores" in outputs, next(tables()).schema.names
        for table in tables():
            filled.update(name for name in _ON_REQUEST & {*names} if any(table[name].to_pylist()))
            for scores in table["label_scores"].to_pylist() if self._has_labels else ():
                labels |= dict.fromkeys(score["label"] for score in scores)
        left_out = (_LEFT_OUT | (_ON_REQUEST - filled)) & {*outputs}
        self._names = [name for name in names if name not in left_out]
        self._label_columns = _label_columns(labels)

    def write(self, path: Path, delimiter: str) -> None:
        # Excel needs the byte-order mark to read UTF-8.
        with path.open("w", encoding="utf-8-sig", newline="") as stream:
            writer = csv.writer(stream, delimiter=delimiter, quoting=csv.QUOTE_NONNUMERIC)
            writer.writerow(map(_as_cell, self._header()))
            for table in self._tables():
                writer.writerows(map(_as_cell, self._cells(row)) for row in table.select(self._names).to_pylist())

    def _header(self) -> Iterator[str]:
        for name in self._names:
            if self._has_labels and name == "label_scores":
                yield from self._label_columns.values()
            else:
                yield kept_name(name, self._label_columns.values(), self._names)

    def _cells(self, row: Row) -> Iterator[object]:
        for name, cell in row.items():
            if self._has_labels and name == "label_scores":
                shares = {score["label"]: score["probability"] for score in cell}
                yield from map(shares.get, self._label_columns)
            else:
                yield cell


def _label_columns(labels: Collection[str]) -> dict[str, str]:
    """A label's outer spaces are left out of its column's name, unless they tell it from another."""
    can_strip = len({label.strip() for label in labels}) == len(labels)
    return {label: f"probability_{label.strip() if can_strip else label}" for label in labels}
