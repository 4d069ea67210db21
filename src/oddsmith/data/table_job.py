"""`oddsmith batch`: a table of rows in, and the same table out with the engine's columns added."""

import base64
import itertools
import json
import math
import pickle
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path

import orjson
import pyarrow as pa
import pyarrow.parquet

from oddsmith.base.checks import shown
from oddsmith.base.json_data import json_safe
from oddsmith.base.options import changed
from oddsmith.config import EngineArgs
from oddsmith.data.arrow_types import Schema, Table
from oddsmith.data.blocks import in_blocks
from oddsmith.data.column_types import ColumnTypes, as_array
from oddsmith.data.config import EngineProcessorConfig
from oddsmith.data.file_job import CHECKPOINT_SECONDS, FileJob, FinishedRows, Numbered
from oddsmith.data.journal import Journal
from oddsmith.data.placement import share_node
from oddsmith.data.processor import map_on_actors
from oddsmith.data.ray_start import start_ray
from oddsmith.data.readers import Reader, Record, as_python, format_of
from oddsmith.data.recipe import Recipe
from oddsmith.data.schema import (
    ERROR,
    LATER_COLUMNS,
    Row,
    joined_provenance,
    kept_name,
    output_types,
    provenance_of,
    sidecar,
    with_provenance,
)
from oddsmith.data.scored_columns import CONTEXTS, CONTINUATIONS
from oddsmith.data.spreadsheet import Spreadsheet
from oddsmith.data.token_rows import ID_COLUMNS
from oddsmith.data.word_rows import WORD_COLUMNS, by_word, check_repeated_size
from oddsmith.data.worker import InputRow, Worker
from oddsmith.errors import InvalidRequestError

_ROW_GROUP_BYTES = 16 << 20
_Requests = Iterator[InputRow[None]]


class _Tables:
    """Gives the engine's columns, as Arrow tables. In a Ray job, this is the actor."""

    def __init__(
        self, config: EngineProcessorConfig, neighbours: int, sampling: Row, impossible: float, reading: Row
    ) -> None:
        self._worker = Worker[None](share_node(config, neighbours), sampling, impossible)
        source = self._worker.provenance | {
            "engine": config.engine_kwargs,
            "sampling_params": sampling,
            "input": reading,
        }
        self._schema = with_provenance(pa.schema(self._worker.types), source)

    def run(self, requests: _Requests, seconds: float) -> Iterator[Table]:
        untimed = dict.fromkeys(("batch_uuid", "time_taken_llm", "metrics"))  # So that the file repeats.
        for block in in_blocks(self._worker.run(requests), seconds):
            yield pa.Table.from_pylist([result.columns | untimed for result in block], self._schema)

    def __call__(self, batch: Table) -> Iterator[Table]:
        yield from self.run(map(pickle.loads, batch["request"].to_pylist()), math.inf)


class TableJob(FileJob):
    def __init__(
        self, source: Path, target: Path, args: EngineArgs, recipe: Recipe, actors: int, note: Callable[[str], None]
    ) -> None:
        """With no `actors`, it runs in this process."""
        self._format = format_of(target, ("jsonl", "parquet", "csv"))
        self._as_json = self._format == "jsonl"
        reader = Reader(source, format_of(source), recipe.header_columns())
        super().__init__(reader, [target] if self._format == "parquet" else [target, sidecar(target)], args, note)
        self._recipe, self._actors, self._by_word = recipe, actors, recipe.task == "surprisal"
        self._outputs = WORD_COLUMNS if self._by_word else output_types(recipe.task)
        self._inputs: Row = {}

    def settings(self) -> Row:
        recipe = self._recipe
        settings = {"command": "batch", **{name: value for name, value in vars(recipe).items() if value}}
        # Version 0.1.0 scored these otherwise, and its rows must not be mixed with ours.
        if recipe.task == "score" and not recipe.column:
            changed_columns = {*CONTINUATIONS, *ID_COLUMNS} - {"continuation"}
            if self._inputs.keys() & {*CONTEXTS}:
                changed_columns -= {*ID_COLUMNS}
            settings["scored_columns"] = sorted(self._inputs.keys() & changed_columns) or None
        elif recipe.task == "score" and recipe.column in ID_COLUMNS:
            settings["scored_columns"] = [recipe.column]
        later_columns = sorted(LATER_COLUMNS & self._outputs.keys())
        return settings | {"generation_defaults": recipe.generation_defaults, "later_columns": later_columns}

    def survey(self) -> int:
        stored, seen, total = self.reader.stored_types(), ColumnTypes(), 0
        for record in self.reader:
            total += 1
            if stored is None:
                seen.observe(record.cells)
        self._inputs = stored or seen.types()
        if total:
            self._check_columns()
        kept = [kept_name(name, self._outputs, self._inputs) for name in self._inputs]
        if renamed := [name for name in kept if name not in self._inputs]:
            self.note(f"Input columns whose names the output needs are kept as {', '.join(renamed)}.")
        return total

    def _check_columns(self) -> None:
        path, present = self.reader.path, ", ".join(list(self._inputs)[:20])
        if self._recipe.template is not None:
            if missing := [name for name in self._recipe.named_columns() if name not in self._inputs]:
                raise InvalidRequestError(f"{path} has no column {shown(missing[0])} for --template. It has {present}.")
        elif not self._inputs.keys() & self._recipe.columns():
            fault = next(iter(self.reader)).fault
            raise InvalidRequestError(
                f"{path} has none of the columns {', '.join(self._recipe.columns())}. "
                + (str(fault) if fault else f"It has {present}; choose one with --column.")
            )

    def _request(self, record: Record) -> Row | Exception:
        if record.fault:
            return record.fault
        try:
            request = self._recipe.request(record.cells)
            if self._by_word:
                check_repeated_size(record.cells.values(), request)
            return request
        except InvalidRequestError as error:
            return error

    def blocks(self, records: Numbered, seed: int, journal: Journal) -> Iterator[FinishedRows]:
        defaults = journal.settings.get("generation_defaults", {})
        if defaults != self._recipe.generation_defaults:
            self.note("An earlier version began this job without its generation config, so it goes on without.")
        if "later_columns" not in journal.settings:  # It keeps the columns that it began with.
            self._outputs = {name: kind for name, kind in self._outputs.items() if name not in LATER_COLUMNS}
        config = EngineProcessorConfig(
            model_source=str(self.args.model),
            engine_kwargs=changed(self.args) | {"seed": seed},
            task_type=self._recipe.task,
            concurrency=self._actors or 1,
        )
        options: Row = {
            "sampling": self._recipe.sampling | defaults,
            "impossible": json_safe(-math.inf) if self._as_json else -math.inf,
            "reading": {"columns": list(self._inputs), "flags": self._recipe.flags()},
        }
        waiting = deque[Record]()

        def requests(remember: Callable[[Record], object]) -> _Requests:
            for number, record in records:
                remember(record)
                yield InputRow(None, number, self._request(record))

        if self._actors:
            tables = _on_ray(requests(lambda record: None), config, options)
            return self._joined(tables, None)
        tables = _Tables(config, 1, **options).run(requests(waiting.append), CHECKPOINT_SECONDS)
        return self._joined(tables, iter(waiting.popleft, None))

    def _joined(self, tables: Iterator[Table], records: Iterator[Record] | None) -> Iterator[FinishedRows]:
        """Puts the input's columns beside the engine's. Without `records`, they are read again."""
        for table in tables:
            records = records or itertools.islice(self.reader, table["request_id"][0].as_py(), None)
            own = list(itertools.islice(records, len(table)))
            errors = [e and f"{record.place}: {e}" for record, e in zip(own, table[ERROR].to_pylist(), strict=True)]
            table = table.drop_columns([ERROR, *self._inputs.keys() & self._outputs & {"prompt"}])
            table = table.append_column(ERROR, pa.array(errors, pa.string()))
            counted = {"num_input_tokens", "num_generated_tokens"} & {*table.schema.names}
            tokens = sum(sum(table[name].to_pylist()) for name in counted)
            if self._by_word:
                own, table = by_word(own, table)
            table = table.select([name for name in table.schema.names if name in self._outputs])
            payload = self._json_lines(own, table) if self._as_json else self._arrow_stream(own, table)
            yield FinishedRows(len(errors), list(filter(None, errors)), tokens, payload)

    def _kept(self, name: str) -> str:
        return kept_name(name, self._outputs, self._inputs)

    def _arrow_stream(self, records: list[Record], table: Table) -> bytes:
        for at, (name, kind) in enumerate(self._inputs.items()):
            table = table.add_column(at, self._kept(name), as_array([r.cells.get(name) for r in records], kind))
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema, options=pa.ipc.IpcWriteOptions(compression="lz4")) as writer:
            writer.write_table(table)
        return bytes(sink.getvalue())

    def _json_lines(self, records: list[Record], table: Table) -> bytes:
        """The first line is the provenance."""
        lines = [orjson.dumps(provenance_of(table.schema))]
        for at, record in enumerate(records):
            cells = {self._kept(name): _json_ready(as_python(cell)) for name, cell in record.cells.items()}
            lines.append(orjson.dumps(cells | table.slice(at, 1).to_pylist()[0], default=str))
        return b"\n".join([*lines, b""])

    def assemble(self, journal: Journal, *drafts: Path) -> None:
        def tables() -> Iterator[Table]:
            return (pa.ipc.open_stream(payload).read_all() for payload in journal.payloads())

        provenance_in = _json_provenance if self._as_json else _arrow_provenance
        source = joined_provenance((provenance_in(payload), counts.rows) for counts, payload in journal.entries())
        if self._format == "parquet":
            _write_parquet(drafts[0], with_provenance(next(tables()).schema, source), tables())
            return
        if self._as_json:
            with drafts[0].open("wb") as stream:
                stream.writelines(payload.partition(b"\n")[2] for payload in journal.payloads())
        else:
            delimiter = "\t" if self.targets[0].suffix.lower() == ".tsv" else ","
            Spreadsheet(tables, self._outputs).write(drafts[0], delimiter)
        drafts[1].write_text(json.dumps(source, indent=2) + "\n")


def _write_parquet(path: Path, schema: Schema, tables: Iterator[Table]) -> None:
    with pyarrow.parquet.ParquetWriter(path, schema) as writer:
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


def _on_ray(requests: _Requests, config: EngineProcessorConfig, options: Row) -> Iterator[Table]:
    start_ray(log_to_driver=False)
    import ray

    context = ray.data.DataContext.get_current()
    context.execution_options.preserve_order, context.enable_progress_bars = True, False
    # Through the object store, which spills to disk and which every node can reach, as our file may not be.
    chunks = iter(lambda: list(map(pickle.dumps, itertools.islice(requests, config.batch_size))), [])
    dataset = ray.data.from_arrow_refs([ray.put(pa.table({"request": chunk})) for chunk in chunks])
    yield from map_on_actors(dataset, _Tables, config, **options).iter_batches(batch_size=None, batch_format="pyarrow")
