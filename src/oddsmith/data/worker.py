"""Rows in, output columns out. Ray's actors and file jobs both run this."""

import hashlib
import math
import secrets
from collections.abc import Iterable, Iterator
from typing import Generic, NamedTuple, TypeVar

from oddsmith.base import checks as check
from oddsmith.config import EngineArgs
from oddsmith.data.config import EngineProcessorConfig
from oddsmith.data.ordered_runner import OrderedRunner
from oddsmith.data.row_params import settings_text
from oddsmith.data.schema import ERROR, Row, empty_value, output_types, provenance
from oddsmith.data.tasks import RowTask, TaskMaker
from oddsmith.decoding.request import Request
from oddsmith.errors import GenerationError, ModelLoadError
from oddsmith.frontend.frontend import under_adapter
from oddsmith.frontend.local import LocalEngine
from oddsmith.lora.request import LoRARequest
from oddsmith.outputs import RequestOutput

_Source = TypeVar("_Source")
_BYTES_PER_ROW = 1024


class InputRow(NamedTuple, Generic[_Source]):
    source: _Source
    """Whatever the caller wants back with the result."""
    identity: int
    cells: Row | Exception
    """Or why the row could not be read."""


class Result(NamedTuple, Generic[_Source]):
    source: _Source
    columns: Row
    size: int


class _AdmittedRow(NamedTuple, Generic[_Source]):
    row: InputRow[_Source]
    task: RowTask | Exception
    requests: list[Request]


def row_seed(job_seed: int | None, identity: int) -> int:
    if job_seed is None:
        return secrets.randbits(53)
    return stable_hash(f"{job_seed % 2**64} {identity}".encode()) >> 10  # Survives JSON's floats.


def stable_hash(data: bytes) -> int:
    """63 bits, which every table format can hold."""
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little") >> 1


class Worker(Generic[_Source]):
    def __init__(
        self, config: EngineProcessorConfig, defaults: Row, impossible: float = -math.inf, node: str | None = None
    ) -> None:
        """`defaults` are sampling fields under each row's own. `impossible` is written for a logprob of -inf."""
        self._node = node
        self._engine = engine = LocalEngine(EngineArgs(config.model_source, **config.engine_kwargs))
        self._runner = OrderedRunner[_AdmittedRow[_Source]](engine, config.max_pending_requests)
        self._tasks = TaskMaker(engine.config, engine.tokenizer, config, defaults, impossible)
        self.types = output_types(config.task_type)
        self.provenance = provenance(engine.config, engine.fingerprint, config.task_type)
        if named := engine.adapters.named:
            self.provenance["adapters"] = {name: chosen.adapter.digest for name, chosen in named.items()}

    def run(self, rows: Iterable[InputRow[_Source]]) -> Iterator[Result[_Source]]:
        """Keeps the rows' order."""
        items = ((admitted, admitted.requests) for admitted in map(self._admit, rows))
        for (row, task, requests), outputs in self._runner.run(items):
            try:
                columns = self._columns(task, requests, outputs)
            except Exception as error:  # Its settings may have no JSON, for one.
                columns = self._failed(error)
            size = _BYTES_PER_ROW + sum(request.result_bytes for request in requests)
            yield Result(row.source, columns | {"request_id": row.identity}, size)

    def _admit(self, row: InputRow[_Source]) -> _AdmittedRow[_Source]:
        if isinstance(row.cells, Exception):
            return _AdmittedRow(row, row.cells, [])
        try:
            task = self._tasks.task(row.cells, row_seed(self._engine.config.args.seed, row.identity))
            asks = under_adapter(task.asks, self._lora_request(row.cells))
            return _AdmittedRow(row, task, self._engine.admit_final(asks, task.tokenization))
        except Exception as error:  # A cell can hold anything, and must fail only its own row.
            return _AdmittedRow(row, error, [])

    def _lora_request(self, cells: Row) -> object:
        """Without enable_lora, `model` is a column like any other."""
        config = self._engine.config
        model = cells.get("model") if config.args.enable_lora else None
        if model in (None, "", config.args.model):
            return None
        name = check.text("model", model)
        return name if config.args.lora_modules else LoRARequest(name, 1, name)

    def _columns(self, task: RowTask | Exception, requests: list[Request], outputs: list[RequestOutput]) -> Row:
        if isinstance(task, Exception):
            return self._failed(task)
        if error := next((output.error for output in outputs if output.error), None):
            columns = self._failed(GenerationError(error))
            if "seed" in columns:
                columns["seed"] = requests[0].seed % 2**64
            return columns
        columns = dict.fromkeys(self.types) | task.columns(outputs)
        metrics = outputs[-1].metrics
        assert metrics is not None
        assert metrics.finished_time is not None
        return columns | {
            "num_input_tokens": len(columns["prompt_token_ids"]),
            "params": settings_text(requests[0]),
            "time_taken_llm": metrics.finished_time - metrics.arrival_time,
            "metrics": vars(metrics),
            ERROR: "",
        }

    def _failed(self, error: Exception) -> Row:
        columns = {name: empty_value(kind) for name, kind in self.types.items()}
        # A row's adapter may be on one node, and not on the next.
        where = f"On {self._node}: " if self._node and isinstance(error, ModelLoadError) else ""
        columns[ERROR] = f"{type(error).__name__}: {where}{error}".encode(errors="backslashreplace").decode()
        if "finish_reason" in columns:
            columns["finish_reason"] = "error"
        return columns
