"""The tidy form of a surprisal job's output: a row for each word."""

from collections.abc import Iterable

import pyarrow as pa

from oddsmith.base.checks import in_bytes
from oddsmith.data.arrow_types import DataType, Table
from oddsmith.data.readers import Record
from oddsmith.data.schema import ERROR, UNIT, Row
from oddsmith.errors import InvalidRequestError

_OF_THE_ROW = {"request_id": pa.int64(), ERROR: pa.string()}
WORD_COLUMNS: dict[str, DataType] = {
    "word_index": pa.int64(),
    **{"word" if name == "text" else name: kind for name, kind in UNIT.items()},
    **_OF_THE_ROW,
}
_MOST_REPEATED_BYTES = 256 << 20
_CHARACTERS_PER_WORD = 4


def check_repeated_size(cells: Iterable[object], request: Row) -> None:
    """Every word's row repeats the input's cells, the text among them, so the output grows as the square."""
    words = len(str(request.get("regions") or request["text"])) // _CHARACTERS_PER_WORD
    size = words * sum(cell.nbytes if isinstance(cell, pa.Array) else len(str(cell)) for cell in cells)
    if size > _MOST_REPEATED_BYTES:
        raise InvalidRequestError(
            f"A copy of this row for each of its words could take {in_bytes(size)}, over the limit of "
            f"{in_bytes(_MOST_REPEATED_BYTES)}. Divide the text among rows, or use oddsmith score --words --json."
        )


def by_word(records: list[Record], table: Table) -> tuple[list[Record], Table]:
    """A row that failed stays one row, with no word."""
    repeated, rows = [], []
    for record, row in zip(records, table.select(["units", *_OF_THE_ROW]).to_pylist(), strict=True):
        words = [{"word_index": index, "word": unit["text"], **unit} for index, unit in enumerate(row["units"])] or [{}]
        rows += [row | word for word in words]
        repeated += [record] * len(words)
    return repeated, pa.Table.from_pylist(rows, pa.schema(WORD_COLUMNS, table.schema.metadata))
