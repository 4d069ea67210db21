"""`oddsmith batch`: a table of rows in, and the same table out with the engine's columns added."""

import base64
import itertools
import json
import math
import pickle
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import orjson
import pyarrow as pa
import pyarrow.parquet

from oddsmith.base.json_data import json_safe
from oddsmith.base.options import changed
from oddsmith.config import EngineArgs
from oddsmith.data.arrow_types import Table
from oddsmith.data.blocks import in_blocks
from oddsmith.data.column_types import ColumnTypes, as_array
from oddsmith.data.config import EngineProcessorConfig, Task
from oddsmith.data.file_job import CHECKPOINT_SECONDS, FileJob, FinishedRows, Numbered
from oddsmith.data.journal import Journal
from oddsmith.data.placement import share_node
from oddsmith.data.processor import map_on_actors
from oddsmith.data.ray_start import start_ray
from oddsmith.data.readers import Reader, Record, as_python, format_of
from oddsmith.data.schema import (
    ERROR,
    Row,
    joined_provenance,
    kept_name,
    output_types,
    provenance_of,
    sidecar,
    with_provenance,
)
from oddsmith.data.scored_columns import CONTEXTS, CONTINUATIONS, OF_EARLIER_JOBS, POSSIBLE_REPLIES
from oddsmith.data.worker import InputRow, Worker
from oddsmith.errors import InvalidRequestError

# The columns that can hold a row's text. The first is the task's own, and `text` or `prompt` may stand in for it.
_TEXT_COLUMNS: dict[Task, list[str]] = {
    "generate": ["prompt", "text", "messages", "tokenized_prompt"],
    "score": ["text", "prompt", "messages", *CONTINUATIONS],
    "classify": ["context", "prompt", "text", "messages"],
}
_OTHER_COLUMNS = ["context", "labels", "sampling_params", "tokenization_kwargs"]
_ROW_GROUP_BYTES = 16 << 20
_Requests = Iterator[InputRow[None]]


@dataclass
class Recipe:
    """How the cells of a row become a request."""

    task: Task
    sampling: Row
    column: str | None = None
    chat: bool = False
    system: str | None = None
    labels: list[str] | None = None
    generation_defaults: Row = field(default_factory=dict)
    """What a generation config sets, and no flag does."""

    def flags(self) -> Row:
        """With the task, the keywords of a recipe that reads rows as this one does."""
        return {"column": self.column, "chat": self.chat, "system": self.system, "labels": self.labels}

    def columns(self) -> list[str]:
        return [self.column] if self.column else _TEXT_COLUMNS[self.task]

    def request(self, cells: Row) -> Row:
        if self.task == "score":
            return self._to_score(cells)
        row = {name: as_python(cells[name]) for name in (*self.columns(), *_OTHER_COLUMNS) if name in cells}
        own = _TEXT_COLUMNS[self.task][0]
        sources = [self.column] if self.column else [own, "prompt", "text"]
        row[own] = next((row[name] for name in sources if name in row), None)
        if self.chat and row[own] is not None and not row.get("messages"):
            opening = [] if self.system is None else [{"role": "system", "content": self.system}]
            row["messages"] = [*opening, {"role": "user", "content": row[own]}]
        if self.labels and row.get("labels") in (None, ""):
            row["labels"] = self.labels
        return row

    def _to_score(self, cells: Row) -> Row:
        if self.column:
            named = {"text": cells.get(self.column), "sampling_params": cells.get("sampling_params")}
        else:
            read = {*CONTEXTS, *CONTINUATIONS, *POSSIBLE_REPLIES, *OF_EARLIER_JOBS, "sampling_params"}
            named = {name: cell for name, cell in cells.items() if name in read}
        return {name: as_python(cell) for name, cell in named.items()}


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
        self._as_json = format_of(target, ("jsonl", "parquet")) == "jsonl"
        wanted = recipe.columns() if recipe.column else [*recipe.columns(), *_OTHER_COLUMNS]
        reader = Reader(source, format_of(source), wanted)
        super().__init__(reader, [target, sidecar(target)] if self._as_json else [target], args, note)
        self._recipe, self._actors, self._outputs = recipe, actors, output_types(recipe.task)
        self._inputs: Row = {}

    def settings(self) -> Row:
        settings = {"command": "batch", **{name: value for name, value in vars(self._recipe).items() if value}}
        if self._recipe.task == "score" and not self._recipe.column:
            # Version 0.1.0 scored the prompt beside these, and its rows must not be mixed with ours.
            settings["scored_columns"] = sorted(self._inputs.keys() & {*CONTINUATIONS} - {"continuation"}) or None
        return settings | {"generation_defaults": self._recipe.generation_defaults}

    def survey(self) -> int:
        stored, seen, total = self.reader.stored_types(), ColumnTypes(), 0
        for record in self.reader:
            total += 1
            if stored is None:
                seen.observe(record.cells)
        self._inputs = stored or seen.types()
        if total and not self._inputs.keys() & self._recipe.columns():
            fault = next(iter(self.reader)).fault
            raise InvalidRequestError(
                f"{self.reader.path} has none of the columns {', '.join(self._recipe.columns())}. "
                + (str(fault) if fault else f"It has {', '.join(list(self._inputs)[:20])}; choose one with --column.")
            )
        for name in self._inputs:
            if (kept := kept_name(name, self._outputs, self._inputs)) != name:
                self.note(f"The input's column {name} is kept as {kept}, since the output has one of that name.")
        return total

    def blocks(self, records: Numbered, seed: int, journal: Journal) -> Iterator[FinishedRows]:
        defaults = journal.settings.get("generation_defaults", {})
        if defaults != self._recipe.generation_defaults:
            self.note("An earlier version began this job without its generation config, so it goes on without.")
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
                yield InputRow(None, number, record.fault or self._recipe.request(record.cells))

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
            counted = {"num_input_tokens", "num_generated_tokens"} & self._outputs.keys()
            tokens = sum(sum(table[name].to_pylist()) for name in counted)
            payload = self._json_lines(own, table) if self._as_json else self._arrow_stream(own, table)
            yield FinishedRows(len(own), list(filter(None, errors)), tokens, payload)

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
        if self._as_json:
            with drafts[0].open("wb") as stream:
                stream.writelines(payload.partition(b"\n")[2] for payload in journal.payloads())
            source = joined_provenance(map(_json_provenance, journal.payloads()))
            drafts[1].write_text(json.dumps(source, indent=2) + "\n")
            return
        source = joined_provenance(map(_arrow_provenance, journal.payloads()))
        schema = with_provenance(pa.ipc.open_stream(next(journal.payloads())).schema, source)
        with pyarrow.parquet.ParquetWriter(drafts[0], schema) as writer:
            group, size = [], 0
            for payload in journal.payloads():
                group.append(pa.ipc.open_stream(payload).read_all())
                if (size := size + group[-1].nbytes) >= _ROW_GROUP_BYTES:
                    writer.write_table(pa.concat_tables(group))
                    group, size = [], 0
            if group:
                writer.write_table(pa.concat_tables(group))


def _json_provenance(payload: bytes) -> tuple[Row, int]:
    source, _, lines = payload.partition(b"\n")
    return json.loads(source), lines.count(b"\n")


def _arrow_provenance(payload: bytes) -> tuple[Row, int]:
    table = pa.ipc.open_stream(payload).read_all()
    return provenance_of(table.schema) or {}, len(table)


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
