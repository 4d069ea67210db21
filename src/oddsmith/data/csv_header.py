"""Finds the header of a CSV or TSV file: the first row that names a column which the job wants."""

import csv
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from oddsmith.base.checks import shown
from oddsmith.base.files import read_lines, warn_once
from oddsmith.data.records import WantedColumns
from oddsmith.errors import InvalidRequestError

_DELIMITERS = ",;\t|"
# No text holds this, so it leaves the rows of a single column whole.
_NO_DELIMITER = "\0"
_MOST_TITLE_LINES = 19
# Enough for the titles, a header with wrapped cells, and some rows.
_LINES_SEARCHED = 100
_EXCEL_DELIMITER_HINT = re.compile(r"sep=.\n", re.IGNORECASE)


@dataclass(frozen=True)
class _Row:
    start: int
    """How many lines stand above it."""
    text: str
    delimiter: str
    cells: list[str]

    @property
    def end(self) -> int:
        """The number of its last line."""
        return self.start + self.text.removesuffix("\n").count("\n") + 1

    @property
    def width(self) -> int:
        """Empty cells at the end do not count, since a spreadsheet fills every line up with them."""
        return max((number for number, cell in enumerate(self.cells, 1) if cell.strip()), default=0)

    @property
    def padded(self) -> bool:
        return 0 < self.text.count(f"{self.delimiter} ") == self.text.count(self.delimiter)

    @property
    def quoted(self) -> bool:
        return self.text.startswith('"') or f'{self.delimiter}"' in self.text


@dataclass(frozen=True)
class Header:
    names: list[str]
    last_line: int
    delimiter: str
    padded: bool
    """A space can be part of a prompt. It is padding only if the header has one after each delimiter too."""
    quoted: bool
    """Quotes in the header show that the file's writer uses them to enclose cells."""


def find_header(path: Path, wanted: WantedColumns) -> Header:
    lines = list(itertools.islice(read_lines(path), _LINES_SEARCHED))
    if lines and _EXCEL_DELIMITER_HINT.fullmatch(lines[0]):
        lines[0] = "\n"
    row = _first_naming(wanted, lines)
    if row is None:
        raise _no_header(path, wanted, lines)
    _check_lines_above(path, wanted, lines, row)
    _check_line_below(path, wanted, lines, row)
    delimiter = row.delimiter
    if len(row.cells) == 1:
        delimiter = "\t" if path.suffix.lower() == ".tsv" else _NO_DELIMITER
    return Header(_names(path, wanted, row), row.end, delimiter, row.padded, row.quoted)


def _row_at(lines: list[str], start: int, delimiter: str) -> _Row:
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        cells = next(reader)
    except csv.Error:  # A stray quote in a title must not swallow the header.
        cells = next(csv.reader([lines[start]], delimiter=delimiter, skipinitialspace=True))
        return _Row(start, lines[start], delimiter, cells)
    return _Row(start, "".join(lines[start : start + reader.line_num]), delimiter, cells)


def _filled_rows(lines: list[str], delimiter: str, start: int = 0) -> Iterator[_Row]:
    while start < len(lines):
        row = _row_at(lines, start, delimiter)
        if row.width:
            yield row
        start = row.end


def _first_naming(wanted: WantedColumns, lines: list[str]) -> _Row | None:
    for start in range(min(len(lines), _MOST_TITLE_LINES + 1)):
        readings = [_row_at(lines, start, delimiter) for delimiter in _DELIMITERS]
        fitting = [row for row in readings if wanted.among(row.cells)]
        if fitting:
            return max(fitting, key=lambda row: len(row.cells))
    return None


def _check_lines_above(path: Path, wanted: WantedColumns, lines: list[str], header: _Row) -> None:
    """A row of data can hold a word such as "text", and the rows above it are no titles."""
    titles = [row for row in _filled_rows(lines, header.delimiter) if row.start < header.start]
    if not titles:
        return
    rival = _earlier_header(lines, header)
    if rival is None and len(header.cells) == 1 and titles[-1].end >= header.start:
        rival = titles[0]  # With a single column, only a blank line sets a title apart.
    if rival is not None:
        raise InvalidRequestError(
            f"{path} has none of the columns {', '.join(wanted.names)} on line {rival.start + 1}. "
            f"It has {_listed(rival)}; choose one with --column. "
            f"If the header is line {header.start + 1}, delete the lines above it."
        )
    warn_once(f"The header of {path} is on line {header.start + 1}. The lines above it are skipped.")


def _earlier_header(lines: list[str], header: _Row) -> _Row | None:
    """A row above `header` that is wide enough to head a table in which `header` is data."""
    for delimiter in _DELIMITERS:
        rows = list(_filled_rows(lines, delimiter))
        above = [row for row in rows if row.end <= header.start]
        table = rows[len(above) :]
        if not table or len(table[0].cells) == 1:
            continue
        for row in above:
            is_sentence = row.padded and not table[0].padded
            groups_columns = not all(cell.strip() for cell in row.cells[1 : row.width])  # Merged cells leave gaps.
            if row.width < 2 or is_sentence or groups_columns:
                continue
            fits_next_row = len(table) > 1 and len(table[1].cells) == row.width
            if row.width >= table[0].width or fits_next_row:
                return row
    return None


def _check_line_below(path: Path, wanted: WantedColumns, lines: list[str], header: _Row) -> None:
    """A title can be a word such as "Text", and the table below it is no single column."""
    if header.width > 1:
        return
    for delimiter in _DELIMITERS:
        below = next(_filled_rows(lines, delimiter, header.end), None)
        if below is not None and below.width > 1 and wanted.among(below.cells):
            raise InvalidRequestError(
                f"The header of {path} could be line {header.start + 1} or line {below.start + 1}. "
                "Delete the first if it is a title, or quote the second if it is one cell."
            )


def _names(path: Path, wanted: WantedColumns, header: _Row) -> list[str]:
    cells = header.cells[: header.width]
    names = wanted.respell([cell.strip() or f"column_{number}" for number, cell in enumerate(cells, 1)])
    for name in names:
        if names.count(name) > 1:
            raise InvalidRequestError(f"{path} has two columns named {shown(name)}. Rename one.")
    return names


def _no_header(path: Path, wanted: WantedColumns, lines: list[str]) -> InvalidRequestError:
    message = f"{path} has no header with one of the columns {', '.join(wanted.names)}. "
    first_rows = [row for delimiter in _DELIMITERS for row in itertools.islice(_filled_rows(lines, delimiter), 1)]
    if first_rows:
        widest = max(first_rows, key=lambda row: row.width)
        message += f"Line {widest.start + 1} has {_listed(widest)}. "
    return InvalidRequestError(message + "Add a header, or name your column with --column or in --template.")


def _listed(row: _Row) -> str:
    return ", ".join(shown(cell.strip()) for cell in row.cells[: min(row.width, 20)])
