"""Checks the output of a batch job."""

import functools
import json
import math
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pydantic

from oddsmith.base import checks as check
from oddsmith.base.json_data import JsonObject, json_safe, without_nulls
from oddsmith.data.config import EngineProcessorConfig, Task
from oddsmith.data.readers import Reader, Record, as_python, format_of
from oddsmith.data.recipe import Recipe
from oddsmith.data.row_params import nested_cell, settings_text
from oddsmith.data.schema import ERROR, Row, kept_name, output_types, read_provenance, sidecar
from oddsmith.data.tasks import TaskMaker
from oddsmith.data.worker import row_seed
from oddsmith.decoding.claims import with_claims
from oddsmith.engine.fingerprint import decides_results
from oddsmith.errors import InvalidRequestError, first_line
from oddsmith.frontend.frontend import under_adapter
from oddsmith.frontend.local import LocalEngine
from oddsmith.outputs import RequestOutput
from oddsmith.verification.checks import Check, ClaimedRow, Repeated, adapter_named, other_maker
from oddsmith.verification.choices import ClaimedLogprob
from oddsmith.verification.differences import first_difference
from oddsmith.verification.scoring import ClaimedOutput, ClaimedToken, measuring, require_raw

# The file is a stranger's. It may not choose code to run, files to read, or weights other than those asked about.
_ADOPTED_OPTIONS = ("logprobs_mode", "max_model_len")
# A row must have one of its task's, or it claims nothing.
_RESULTS: dict[Task, tuple[str, ...]] = {
    "generate": ("generated_tokens", "generated_text"),
    "classify": ("label_scores", "predicted_label"),
    "score": ("perplexity", "cumulative_logprob"),
    "surprisal": ("units",),
    "embed": ("embeddings",),
}
_FROM_RECORDED_IDS = "The file does not say how its input was read, so prompts were taken from prompt_token_ids."


class _Maker(pydantic.BaseModel):
    first_request_id: int = 0
    arithmetic_version: int | None = None
    fingerprint: str | None = None


class _Flags(pydantic.BaseModel):
    column: str | None
    chat: bool
    system: str | None
    labels: list[str] | JsonObject | None
    template: str | None = None
    task_kwargs: JsonObject | None = None


class _Input(pydantic.BaseModel):
    columns: list[str]
    flags: _Flags


class _Provenance(_Maker):
    task: Task
    engine: JsonObject = {}
    sampling_params: JsonObject = {}
    input: _Input | None = None
    also_run_on: list[_Maker] = []


class _Alternative(pydantic.BaseModel):
    token_id: int
    logprob: ClaimedLogprob
    rank: int


class _Position(_Alternative):
    top: list[_Alternative]

    def claimed(self) -> ClaimedToken:
        best = next((one.token_id for one in (self, *self.top) if one.rank == 1), None)
        return ClaimedToken(self.token_id, self.logprob, best if self.top else None)


def is_job_output(path: Path) -> bool:
    if path.is_dir() or format_of(path, ("jsonl", "parquet")) == "parquet":
        return True
    if path.suffix.lower() == ".json":  # It may be one document, which has no lines to look at.
        return sidecar(path).is_file()
    first = next((record.cells for record in Reader(path, "jsonl", []) if not record.fault), {})
    return ERROR in first or "num_input_tokens" in first


def _read_provenance(path: Path) -> _Provenance:
    try:
        return _Provenance.model_validate(read_provenance(path))
    except (OSError, ValueError, TypeError, AttributeError, pa.ArrowException) as error:
        raise InvalidRequestError(
            f"The provenance of {path} is missing or damaged ({first_line(error).rstrip('.')}). "
            "It is inside a Parquet file, and beside a JSONL file in NAME.meta.json."
        ) from error


class JobRows:
    def __init__(self, path: Path, mode: str) -> None:
        self._path, self._mode, self._source = path, mode, _read_provenance(path)
        self._types = output_types(self._source.task)
        is_by_word = self._source.task == "surprisal" and self._source.input
        check.require(not is_by_word, None, f"{path} has a row for each word. Run its job again, and compare.")

    def engine_options(self) -> JsonObject:
        return {name: value for name, value in self._source.engine.items() if name in _ADOPTED_OPTIONS}

    def rows(self, engine: LocalEngine) -> Iterator[ClaimedRow]:
        source = self._source
        config = EngineProcessorConfig(model_source=engine.config.model_name, task_type=source.task)
        is_json = self._path.is_file() and format_of(self._path) == "jsonl"
        impossible = json_safe(-math.inf) if is_json else -math.inf
        tasks = TaskMaker(engine.config, engine.tokenizer, config, source.sampling_params, impossible)
        for record in self._records():
            yield ClaimedRow(record.place, functools.partial(self._check, engine, tasks, record))

    def _records(self) -> Iterator[Record]:
        if not self._path.is_dir():
            yield from Reader(self._path, format_of(self._path), [])
            return
        for file in sorted(self._path.rglob("*.parquet")):
            for record in Reader(file, "parquet", []):
                yield record._replace(place=f"{record.place} of {file.relative_to(self._path)}")

    def _check(self, engine: LocalEngine, tasks: TaskMaker, record: Record) -> Check | None:
        if record.fault:
            raise record.fault
        row = {name: as_python(cell) for name, cell in record.cells.items()}
        results = _RESULTS[self._source.task]
        if row.get(ERROR) and not any(row.get(name) for name in results):
            return None
        check.require(row.keys() & results, None, f"It has neither {' nor '.join(results)}.")
        maker = self._maker_of(row)
        notes = self._notes(engine, maker)
        can_repeat = maker.arithmetic_version and maker.arithmetic_version == engine.config.backend.arithmetic_version
        if self._mode == "exact" or (self._mode == "auto" and can_repeat):
            return self._repeating(engine, tasks, record.place, row)._replace(notes=notes)
        return measuring(engine, self._claimed_outputs(row), adapter_named(engine, row.get("model")), notes)

    def _maker_of(self, row: Row) -> _Maker:
        later = (one for one in reversed(self._source.also_run_on) if one.first_request_id <= row["request_id"])
        return next(later, self._source)

    def _notes(self, engine: LocalEngine, maker: _Maker) -> tuple[str, ...]:
        notes = other_maker(maker.fingerprint, engine.fingerprint.text)
        recorded = {name: value for name, value in self._source.engine.items() if decides_results(name)}
        others = {name: value for name, value in recorded.items() if value != getattr(engine.config.args, name)}
        if others and maker.fingerprint != engine.fingerprint.text:
            notes += (f"The job had other options. If you trust them, give them too: {json.dumps(others):.300}",)
        if self._source.input is None and self._source.task == "generate":
            notes += (_FROM_RECORDED_IDS,)
        return notes

    def _repeating(self, engine: LocalEngine, tasks: TaskMaker, place: str, row: Row) -> Check:
        reading = self._source.input
        if reading:
            task = tasks.task(self._as_it_was_read(row, reading), self._seed(row))
        else:
            task = tasks.task(self._as_recorded(row), row.get("seed", 0))
        claims = [check.token_ids("token_ids", one.get("token_ids") or []) for one in _completions(row)]
        asks = under_adapter(task.asks, adapter_named(engine, row.get("model")))
        admitted = engine.admit_final(asks, task.tokenization)
        requests = [with_claims(request, claims, engine.config.vocab_size) for request in admitted]

        def judge(outputs: list[RequestOutput]) -> Repeated:
            columns = task.columns(outputs)
            columns["num_input_tokens"] = len(columns["prompt_token_ids"])
            if reading:
                columns["params"] = settings_text(requests[0])
            else:  # Without its conversation, a reply is not parsed.
                columns.pop("generated_messages", None)
            if not reading or "prompt" in reading.columns:  # Then it is the input's column.
                columns.pop("prompt", None)
            stored = pa.Table.from_pylist([columns], pa.schema(self._types)).to_pylist()[0]
            actual = {name: stored[name] for name in columns if name in row}
            tokens = columns.get("num_scored_tokens") or sum(len(c.token_ids) for out in outputs for c in out.outputs)
            has_logprobs = self._source.task != "generate" or any(
                actual.get(name) for name in ("logprobs", "prompt_logprobs", "cumulative_logprob")
            )
            return Repeated(tokens, has_logprobs, first_difference(place, {name: row[name] for name in actual}, actual))

        return Check(requests, judge)

    def _seed(self, row: Row) -> int:
        """From the job's, so that no row can have been drawn again until it came out as someone wished."""
        return row_seed(self._source.engine.get("seed"), check.integer("request_id", row.get("request_id"), 0, 2**63))

    def _as_it_was_read(self, row: Row, reading: _Input) -> Row:
        """Parquet has a null where a line of JSON had no such key."""
        cells = {name: row.get(kept_name(name, self._types, reading.columns)) for name in reading.columns}
        return Recipe(self._source.task, {}, **reading.flags.model_dump()).request(without_nulls(cells))

    def _as_recorded(self, row: Row) -> Row:
        """Ray Data's rows. What `preprocess` made for the engine is gone, but the output's own columns tell."""
        needed = ["params", "prompt_token_ids", "seed"] if self._source.task == "generate" else ["params"]
        check.require(row.keys() >= {*needed}, None, f"It needs the columns {', '.join(needed)}.")
        params = check.mapping("params", nested_cell(row, "params"))
        if self._source.task == "generate":
            return {"tokenized_prompt": row["prompt_token_ids"], "sampling_params": params}
        if self._source.task == "embed":
            return {"tokenized_prompt": row.get("prompt_token_ids"), "pooling_params": params}
        cells = {name: cell for name, cell in row.items() if name not in self._types}
        cells |= {name: row[kept] for name in self._types if (kept := f"input_{name}") in row}
        if self._source.task == "score" and row.get("logprobs") is not None:
            cells["sampling_params"] = {name: params.get(name) for name in ("prompt_logprobs", "entropy", "detokenize")}
        return cells

    def _claimed_outputs(self, row: Row) -> list[ClaimedOutput]:
        check.require(self._source.task == "generate", None, "Other arithmetic scored it, so it cannot be repeated.")
        require_raw((nested_cell(row, "params") or {}).get("logprobs_mode", "raw_logprobs"))
        prompt_ids = check.token_ids("prompt_token_ids", row.get("prompt_token_ids"))
        return [
            ClaimedOutput(index, prompt_ids, [_Position(**each).claimed() for each in one.get("logprobs") or ()])
            for index, one in enumerate(_completions(row))
        ]


def _completions(row: Row) -> list[Row]:
    return row.get("completions") or [{"token_ids": row.get("generated_tokens"), "logprobs": row.get("logprobs")}]
