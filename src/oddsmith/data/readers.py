"""Streams the rows of a file, as people save them."""

import itertools
import json
from collections.abc import Collection, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet

from oddsmith.base.checks import nests_within, shown
from oddsmith.base.files import read_lines
from oddsmith.data.csv_reader import CsvReader
from oddsmith.data.records import Record, WantedColumns
from oddsmith.data.schema import Row
from oddsmith.errors import InvalidRequestError, first_line

__all__ = ["PARQUET_ENDINGS", "Reader", "Record", "as_python", "format_of", "has_format"]

PARQUET_ENDINGS = (".parquet", ".pq")
_FORMATS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys(PARQUET_ENDINGS, "parquet"),
    ".txt": "text",
}
_MAX_DEPTH = 100


def has_format(path: Path) -> bool:
    return path.suffix.lower() in _FORMATS


def format_of(path: Path, allowed: Collection[str] = _FORMATS.values()) -> str:
    if (found := _FORMATS.get(path.suffix.lower(), "")) not in allowed:
        endings = ", ".join(ending for ending, name in _FORMATS.items() if name in allowed)
        raise InvalidRequestError(f"The name {path} does not tell its format. End it in one of {endings}.")
    return found


class Reader:
    """Each pass reads the file anew. `wanted` columns are found in any case; plain text fills the first of them."""

    def __init__(self, path: Path, format: str, wanted: list[str]) -> None:
        if path.exists() and not path.is_file():
            raise InvalidRequestError(f"{path} is not a plain file. A job reads its input more than once.")
        self.path, self._format, self._wanted = path, format, WantedColumns(wanted)

    def __iter__(self) -> Iterator[Record]:
        return {"jsonl": self._jsonl, "csv": self._csv, "parquet": self._parquet, "text": self._text}[self._format]()

    def stored_types(self) -> Row | None:
        """The columns' types, if the format has them."""
        if self._format != "parquet":
            return None
        schema = self._open_parquet().schema_arrow
        return dict(zip(self._wanted.respell(schema.names), schema.types, strict=True))

    def _filled_lines(self) -> Iterator[tuple[str, str]]:
        lines = enumerate(read_lines(self.path), 1)
        return ((f"Line {number}", line.removesuffix("\n")) for number, line in lines if line.strip())

    def _text(self) -> Iterator[Record]:
        column = self._wanted.names[0]
        return (Record(place, {column: line}) for place, line in self._filled_lines())

    def _jsonl(self) -> Iterator[Record]:
        for index, (place, line) in enumerate(self._filled_lines()):
            if not index and (line.lstrip().startswith("[") or line.strip() == "{"):
                raise InvalidRequestError(f"{self.path} is one JSON document. Save it with an object on each line.")
            try:
                cells = _json_object(line.removeprefix("\ufeff"))  # Joined files keep their marks.
                yield Record(place, dict(zip(self._wanted.respell(cells), cells.values(), strict=True)))
            except (ValueError, RecursionError) as error:
                reason = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
                yield Record(place, {}, InvalidRequestError(f"{shown(line)} is not a JSON object: {reason}."))

    @cached_property
    def _csv_reader(self) -> CsvReader:
        return CsvReader(self.path, self._wanted)

    def _csv(self) -> Iterator[Record]:
        yield from self._csv_reader

    def _open_parquet(self) -> pyarrow.parquet.ParquetFile:
        try:
            return pyarrow.parquet.ParquetFile(self.path, buffer_size=1 << 20, pre_buffer=False)
        except (OSError, pa.ArrowException) as error:
            raise self._damaged(error) from error

    def _damaged(self, error: Exception) -> InvalidRequestError:
        return InvalidRequestError(f"Could not read {self.path} as Parquet: {first_line(error)}")

    def _parquet(self) -> Iterator[Record]:
        file, numbers = self._open_parquet(), itertools.count(1)
        names = self._wanted.respell(file.schema_arrow.names)
        try:
            for batch in file.iter_batches(64, use_threads=False):
                for at in range(len(batch)):
                    # Arrow arrays of one value, which go back out unchanged. Python has no nanoseconds, for one.
                    cells = {name: column.slice(at, 1) for name, column in zip(names, batch.columns, strict=True)}
                    yield Record(f"Row {next(numbers)}", cells)
        except (OSError, pa.ArrowException) as error:
            raise self._damaged(error) from error


def as_python(cell: Any) -> Any:
    return cell[0].as_py() if isinstance(cell, pa.Array) else cell


def _json_object(line: str) -> Row:
    value = json.loads(line)
    if not isinstance(value, dict):
        raise ValueError(f"it is a {type(value).__name__}")
    if not nests_within(value, _MAX_DEPTH):
        raise ValueError(f"it is nested more than {_MAX_DEPTH} deep")
    if "\\ud" in line.lower():
        json.dumps(value, ensure_ascii=False).encode()  # A lone surrogate could not be written out again.
    return value
