"""Streams the rows of a CSV or TSV file, and lets no quote merge rows without a word."""

import csv
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from oddsmith.base.checks import INT32_MAX
from oddsmith.base.files import read_lines, warn_once
from oddsmith.data.csv_header import find_header
from oddsmith.data.records import Record, WantedColumns
from oddsmith.errors import InvalidRequestError


class _SplitRow(NamedTuple):
    first_line: int
    lines: list[str]
    cells: list[str]


class CsvReader:
    def __init__(self, path: Path, wanted: WantedColumns) -> None:
        csv.field_size_limit(INT32_MAX)
        self._path = path
        self._header = find_header(path, wanted)
        self._quotes_are_text = self._is_unquoted_tsv()
        if self._quotes_are_text:
            warn_once(f"The quotes in {path} do not enclose whole cells, so all of them are kept as text.")

    def __iter__(self) -> Iterator[Record]:
        warned = False
        for row in self._split(self._quotes_are_text):
            if not warned and self._may_be_several_rows(row):
                self._report_merge(row)
                warned = True
            if _has_text(row.cells):
                yield self._record(row)

    def _split(self, quotes_are_text: bool) -> Iterator[_SplitRow]:
        header = self._header
        lines, copies = itertools.tee(itertools.islice(read_lines(self._path), header.last_line, None))
        reader = csv.reader(
            lines,
            delimiter=header.delimiter,
            skipinitialspace=header.padded,
            quoting=csv.QUOTE_NONE if quotes_are_text else csv.QUOTE_MINIMAL,
            strict=True,
        )
        first_line = header.last_line + 1
        try:
            for cells in reader:
                next_line = header.last_line + reader.line_num + 1
                yield _SplitRow(first_line, list(itertools.islice(copies, next_line - first_line)), cells)
                first_line = next_line
        except csv.Error as error:
            raise _StrayQuoteError(
                f"The row on line {first_line} of {self._path} has a stray or unclosed quote ({error}). "
                "Put the cell in quotes, and double each quote inside it."
            ) from error

    def _is_unquoted_tsv(self) -> bool:
        """Spreadsheets quote the cells of a TSV file. Most other programs write a line for each row, as it is."""
        if self._header.delimiter != "\t" or self._header.quoted:
            return False
        try:
            for _ in self._split(quotes_are_text=False):
                pass
        except _StrayQuoteError:
            rows = (row for row in self._split(quotes_are_text=True) if _has_text(row.cells))
            return all(len(row.cells) >= len(self._header.names) for row in rows)
        return False

    def _may_be_several_rows(self, row: _SplitRow) -> bool:
        """Whether the quotes around a cell of several lines could be the text of two complete rows."""
        if len(row.lines) == 1 or self._header.quoted:
            return False
        delimiters_in_a_row = len(self._header.names) - 1
        return all(line.count(self._header.delimiter) >= delimiters_in_a_row for line in (row.lines[0], row.lines[-1]))

    def _report_merge(self, row: _SplitRow) -> None:
        last_line = row.first_line + len(row.lines) - 1
        span = f"A quote opens on line {row.first_line} of {self._path} and closes on line {last_line}"
        fix = "If they are separate rows, put those two cells in quotes, and double each quote inside them."
        # Tabs are rare inside a cell, except as indentation. Commas are not, and CSV always has quoting.
        has_tabs = self._header.delimiter == "\t" and len(self._header.names) > 1
        if has_tabs and not row.lines[-1].startswith("\t"):
            raise InvalidRequestError(
                f"{span}, but each of those lines is a complete row. {fix} "
                "If they are one row, quote the header's cells."
            )
        warn_once(f"{span}, so those lines are read as one row. {fix}")

    def _record(self, row: _SplitRow) -> Record:
        names = self._header.names
        fault = None
        if _has_text(row.cells[len(names) :]):
            fault = InvalidRequestError(
                f"The row has {len(row.cells)} cells, not {len(names)}. "
                f"Quote cells that hold {self._header.delimiter!r}."
            )
        cells = dict(itertools.zip_longest(names, row.cells[: len(names)], fillvalue=""))
        return Record(f"Line {row.first_line}", cells, fault)


class _StrayQuoteError(InvalidRequestError):
    pass


def _has_text(cells: list[str]) -> bool:
    return any(cell.strip() for cell in cells)
