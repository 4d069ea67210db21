"""Streams the rows of a file, as people save them."""

import csv
import itertools
import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet

from oddsmith.base.checks import INT32_MAX, nests_within, shown
from oddsmith.base.files import read_lines
from oddsmith.data.schema import Row
from oddsmith.errors import InvalidRequestError, first_line

_FORMATS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    ".txt": "text",
}
_DELIMITERS = ",;\t|"
_MOST_TITLE_LINES = 20
_MAX_DEPTH = 100


class Record(NamedTuple):
    place: str
    """Such as "Line 3"."""
    cells: Row
    fault: InvalidRequestError | None = None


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
        self.path, self._format, self._first = path, format, wanted[:1]
        self._wanted = {name.casefold(): name for name in wanted}

    def __iter__(self) -> Iterator[Record]:
        return {"jsonl": self._jsonl, "csv": self._csv, "parquet": self._parquet, "text": self._text}[self._format]()

    def stored_types(self) -> Row | None:
        """The columns' types, if the format has them."""
        if self._format != "parquet":
            return None
        schema = self._open_parquet().schema_arrow
        return dict(zip(self._names(schema.names), schema.types, strict=True))

    def _names(self, given: Collection[str]) -> list[str]:
        spelled = [self._wanted.get(name.strip().casefold(), name) for name in given]
        return [name if spelled.count(new) > 1 else new for name, new in zip(given, spelled, strict=True)]

    def _filled_lines(self) -> Iterator[tuple[str, str]]:
        lines = enumerate(read_lines(self.path), 1)
        return ((f"Line {number}", line.removesuffix("\n")) for number, line in lines if line.strip())

    def _text(self) -> Iterator[Record]:
        return (Record(place, dict.fromkeys(self._first, line)) for place, line in self._filled_lines())

    def _jsonl(self) -> Iterator[Record]:
        for index, (place, line) in enumerate(self._filled_lines()):
            if not index and (line.lstrip().startswith("[") or line.strip() == "{"):
                raise InvalidRequestError(f"{self.path} is one JSON document. Save it with an object on each line.")
            try:
                cells = _json_object(line.removeprefix("\ufeff"))  # Joined files keep their marks.
                yield Record(place, dict(zip(self._names(cells), cells.values(), strict=True)))
            except (ValueError, RecursionError) as error:
                reason = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
                yield Record(place, {}, InvalidRequestError(f"{shown(line)} is not a JSON object: {reason}."))

    def _header(self) -> tuple[int, str]:
        """How many lines stand above the header, and the delimiter."""
        for above, line in enumerate(itertools.islice(read_lines(self.path), _MOST_TITLE_LINES)):
            splits = {mark: next(csv.reader([line], delimiter=mark, skipinitialspace=True), []) for mark in _DELIMITERS}
            fitting = [m for m, cells in splits.items() if any(c.strip().casefold() in self._wanted for c in cells)]
            if fitting:
                mark = max(fitting, key=lambda mark: len(splits[mark]))
                return above, "\t" if len(splits[mark]) == 1 and self.path.suffix.lower() == ".tsv" else mark
        raise InvalidRequestError(
            f"{self.path} has no header with one of the columns {', '.join(self._wanted.values())}. "
            "Add one, or name yours with --column."
        )

    def _csv(self) -> Iterator[Record]:
        csv.field_size_limit(INT32_MAX)
        above, delimiter = self._header()
        lines = itertools.islice(read_lines(self.path), above, None)
        header = next(csv.reader([line := next(lines)], delimiter=delimiter, skipinitialspace=True))
        # A space can be part of a prompt. It is padding only if the header has one after each delimiter too.
        padded = 0 < line.count(f"{delimiter} ") == line.count(delimiter)
        while not header[-1].strip():
            header.pop()
        names = self._names([name.strip() or f"column_{number}" for number, name in enumerate(header, 1)])
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise InvalidRequestError(f"{self.path} has two columns named {shown(twice)}. Rename one.")
        rows, start = csv.reader(lines, delimiter=delimiter, skipinitialspace=padded, strict=True), above + 2
        try:
            for cells in rows:
                place, start = f"Line {start}", above + 2 + rows.line_num
                fault = None
                if any(cell.strip() for cell in cells[len(names) :]):
                    fault = InvalidRequestError(
                        f"The row has {len(cells)} cells, not {len(names)}. Quote cells that hold {delimiter!r}."
                    )
                if any(cell.strip() for cell in cells):
                    yield Record(place, dict(itertools.zip_longest(names, cells[: len(names)], fillvalue="")), fault)
        except csv.Error as error:
            raise InvalidRequestError(
                f"The row on line {start} of {self.path} has a stray or unclosed quote ({error}). "
                "Double each quote inside a quoted cell."
            ) from error

    def _open_parquet(self) -> Any:
        try:
            return pyarrow.parquet.ParquetFile(self.path, buffer_size=1 << 20, pre_buffer=False)
        except (OSError, pa.ArrowException) as error:
            raise self._damaged(error) from error

    def _damaged(self, error: Exception) -> InvalidRequestError:
        return InvalidRequestError(f"Could not read {self.path} as Parquet: {first_line(error)}")

    def _parquet(self) -> Iterator[Record]:
        file, numbers = self._open_parquet(), itertools.count(1)
        names = self._names(file.schema_arrow.names)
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
