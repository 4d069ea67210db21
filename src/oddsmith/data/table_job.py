"""`oddsmith batch`: a table of rows in, and the same table out with the engine's columns added."""

import base64
import itertools
import json
import math
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path

import orjson
import pyarrow as pa
import pyarrow.parquet

from oddsmith.base.json_data import json_safe
from oddsmith.config import EngineArgs
from oddsmith.data.arrow_types import Table
from oddsmith.data.column_types import ColumnTypes
from oddsmith.data.config import EngineProcessorConfig
from oddsmith.data.file_job import CHECKPOINT_SECONDS, FileJob, Numbered
from oddsmith.data.journal import Journal
from oddsmith.data.progress import FinishedRows
from oddsmith.data.ray_command import packed, results_of, spread, start_quietly
from oddsmith.data.readers import Reader, Record, as_python, format_of
from oddsmith.data.recipe import Recipe
from oddsmith.data.schema import (
    LATER_COLUMNS,
    Row,
    joined_provenance,
    provenance_of,
    sidecar,
    with_provenance,
)
from oddsmith.data.scored_columns import CONTEXTS, CONTINUATIONS
from oddsmith.data.spreadsheet import Spreadsheet
from oddsmith.data.table_rows import EngineTables, TableRows
from oddsmith.data.token_rows import ID_COLUMNS
from oddsmith.data.worker import InputRow

_ROW_GROUP_BYTES = 16 << 20


class TableJob(FileJob):
    def __init__(
        self, source: Path, target: Path, args: EngineArgs, recipe: Recipe, actors: int, note: Callable[[str], None]
    ) -> None:
        """With no `actors`, it runs in this process."""
        self._format = format_of(target, ("jsonl", "parquet", "csv"))
        self._as_json = self._format == "jsonl"
        reader = Reader(source, format_of(source), recipe.header_columns())
        super().__init__(reader, [target] if self._format == "parquet" else [target, sidecar(target)], args, note)
        self._recipe, self._actors, self._rows = recipe, actors, TableRows(recipe, {})

    def settings(self) -> Row:
        recipe = self._recipe
        settings = {"command": "batch", **{name: value for name, value in vars(recipe).items() if value}}
        # Version 0.1.0 scored these otherwise, and its rows must not be mixed with ours.
        if recipe.task == "score" and not recipe.column:
            changed_columns = {*CONTINUATIONS, *ID_COLUMNS} - {"continuation"}
            if self._rows.inputs.keys() & {*CONTEXTS}:
                changed_columns -= {*ID_COLUMNS}
            settings["scored_columns"] = sorted(self._rows.inputs.keys() & changed_columns) or None
        elif recipe.task == "score" and recipe.column in ID_COLUMNS:
            settings["scored_columns"] = [recipe.column]
        later_columns = sorted(LATER_COLUMNS & self._rows.outputs.keys())
        return settings | {"generation_defaults": recipe.generation_defaults, "later_columns": later_columns}

    def survey(self) -> int:
        stored, seen, total = self.reader.stored_types(), ColumnTypes(), 0
        for record in self.reader:
            total += 1
            if stored is None:
                seen.observe(record.cells)
        self._rows.inputs = stored or seen.types()
        if total:
            self._rows.check_columns(self.reader.path, next(iter(self.reader)).fault)
        for note in self._rows.notes():
            self.note(note)
        return total

    def blocks(self, records: Numbered, seed: int, journal: Journal) -> Iterator[FinishedRows]:
        defaults = journal.settings.get("generation_defaults", {})
        if defaults != self._recipe.generation_defaults:
            self.note("An earlier version began this job without its generation config, so it goes on without.")
        if "later_columns" not in journal.settings:  # It keeps the columns that it began with.
            self._rows.outputs = {name: kind for name, kind in self._rows.outputs.items() if name not in LATER_COLUMNS}
        config = self._rows.config(self.args, seed, self._actors or 1)
        options: Row = {
            "sampling": self._recipe.sampling | defaults,
            "impossible": json_safe(-math.inf) if self._as_json else -math.inf,
            "reading": self._rows.reading(),
        }
        waiting = deque[Record]()

        def requests(remember: Callable[[Record], object]) -> Iterator[InputRow[None]]:
            for number, record in records:
                remember(record)
                yield self._rows.request(number, record)

        if self._actors:
            tables = _on_ray(requests(lambda record: None), config, options)
            return self._joined(tables, None)
        tables = EngineTables(config, 1, **options)(requests(waiting.append), CHECKPOINT_SECONDS)
        return self._joined(tables, iter(waiting.popleft, None))

    def _joined(self, tables: Iterator[Table], records: Iterator[Record] | None) -> Iterator[FinishedRows]:
        """Puts the input's columns beside the engine's. Without `records`, they are read again."""
        for table in tables:
            records = records or itertools.islice(self.reader, table["request_id"][0].as_py(), None)
            own, shaped, errors, tokens = self._rows.answered(list(itertools.islice(records, len(table))), table)
            payload = self._json_lines(own, shaped) if self._as_json else self._arrow_stream(own, shaped)
            yield FinishedRows(len(table), errors, tokens, payload)

    def _arrow_stream(self, records: list[Record], table: Table) -> bytes:
        table = self._rows.with_inputs(records, table)
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema, options=pa.ipc.IpcWriteOptions(compression="lz4")) as writer:
            writer.write_table(table)
        return bytes(sink.getvalue())

    def _json_lines(self, records: list[Record], table: Table) -> bytes:
        """The first line is the provenance."""
        lines = [orjson.dumps(provenance_of(table.schema))]
        for at, record in enumerate(records):
            cells = {self._rows.kept(name): _json_ready(as_python(cell)) for name, cell in record.cells.items()}
            lines.append(orjson.dumps(cells | table.slice(at, 1).to_pylist()[0], default=str))
        return b"\n".join([*lines, b""])

    def assemble(self, journal: Journal, *drafts: Path) -> None:
        def tables() -> Iterator[Table]:
            return (pa.ipc.open_stream(payload).read_all() for payload in journal.payloads())

        provenance_in = _json_provenance if self._as_json else _arrow_provenance
        source = joined_provenance((provenance_in(payload), counts.rows) for counts, payload in journal.entries())
        if self._format == "parquet":
            with pyarrow.parquet.ParquetWriter(drafts[0], with_provenance(next(tables()).schema, source)) as writer:
                write_row_groups(writer, tables())
            return
        if self._as_json:
            with drafts[0].open("wb") as stream:
                stream.writelines(payload.partition(b"\n")[2] for payload in journal.payloads())
        else:
            delimiter = "\t" if self.targets[0].suffix.lower() == ".tsv" else ","
            Spreadsheet(tables, self._rows.outputs).write(drafts[0], delimiter)
        drafts[1].write_text(json.dumps(source, indent=2) + "\n")


def write_row_groups(writer: pyarrow.parquet.ParquetWriter, tables: Iterator[Table]) -> None:
    group, size = [], 0
    for table in tables:
        group.append(table)
        if (size := size + table.nbytes) >= _ROW_GROUP_BYTES:
            writer.write_table(pa.concat_tables(group))
            group, size = [], 0
    if group:
        writer.write_table(pa.concat_tables(group))


def _json_provenance(payload: bytes) -> Row:
    return dict(json.loads(payload.partition(b"\n")[0]))


def _arrow_provenance(payload: bytes) -> Row:
    return provenance_of(pa.ipc.open_stream(payload).schema) or {}


def _json_ready(value: object) -> object:
    if isinstance(value, dict):
        return {str(key): _json_ready(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_json_ready(item) for item in value]
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return orjson.Fragment(str(value)) if type(value) is int else value  # orjson stops at 64 bits.


def _on_ray(requests: Iterator[InputRow[None]], config: EngineProcessorConfig, options: Row) -> Iterator[Table]:
    start_quietly(in_order=True)
    import ray

    # Through the object store, which spills to disk and which every node can reach, as our file may not be.
    chunks = iter(lambda: list(itertools.islice(requests, config.batch_size)), [])
    pieces = [ray.put(packed(chunk)) for chunk in chunks]
    config = spread(config, len(pieces), len(pieces) * config.batch_size)
    yield from results_of(ray.data.from_arrow_refs(pieces), config, make_work=EngineTables, **options)
