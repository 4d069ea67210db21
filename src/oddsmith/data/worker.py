"""Rows in, output columns out. Ray's actors and file jobs both run this."""

import hashlib
import math
import secrets
import time
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from oddsmith.data.config import EngineProcessorConfig
from oddsmith.data.ordered_runner import OrderedRunner
from oddsmith.data.row_params import as_text
from oddsmith.data.schema import ERROR, Row, empty_value, output_types, provenance
from oddsmith.data.tasks import Plan, Planner
from oddsmith.decoding.continuation import RequestSpec
from oddsmith.errors import GenerationError
from oddsmith.llm_engine import LLMEngine
from oddsmith.outputs import RequestOutput

# A block ends at the row that takes it past this size, counted as the engine counts results.
_BLOCK_BYTES = 16 << 20


class Result(NamedTuple):
    source: Any
    """Whatever came in with the row."""
    columns: Row
    size: int


def row_seed(job_seed: int | None, identity: int) -> int:
    if job_seed is None:
        return secrets.randbits(53)
    return stable_hash(f"{job_seed % 2**64} {identity}".encode()) >> 10  # Survives JSON's floats.


def stable_hash(data: bytes) -> int:
    """63 bits, which every table format can hold."""
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little") >> 1


def in_blocks(results: Iterable[Result], seconds: float = math.inf) -> Iterator[list[Result]]:
    block, size, started = [], 0, time.monotonic()
    for result in results:
        block.append(result)
        size += result.size
        if size >= _BLOCK_BYTES or time.monotonic() - started >= seconds:
            yield block
            block, size, started = [], 0, time.monotonic()
    if block:
        yield block


class Worker:
    def __init__(self, config: EngineProcessorConfig, defaults: Row, impossible: float = -math.inf) -> None:
        """`defaults` are sampling fields under each row's own. `impossible` is written for a logprob of -inf."""
        self._engine = engine = LLMEngine(config.model_source, **config.engine_kwargs)
        self._pump = OrderedRunner(engine, config.max_pending_requests)
        self._planner = Planner(engine._setup, config, defaults, impossible)
        self.types = output_types(config.task_type)
        self.provenance = provenance(engine._setup, config.task_type)

    def run(self, rows: Iterable[tuple[Any, int, Row | Exception]]) -> Iterator[Result]:
        """Takes (source, identity, row), where a row that could not be read is its error. Keeps their order."""
        for (source, identity, plan, specs), outputs in self._pump.run(self._admit(*row) for row in rows):
            try:
                columns = self._columns(plan, specs, outputs)
            except Exception as error:  # Its settings may have no JSON, for one.
                columns = self._failed(error)
            yield Result(source, columns | {"request_id": identity}, 1024 + sum(spec.result_bytes for spec in specs))

    def _admit(self, source: Any, identity: int, row: Row | Exception) -> tuple[Any, list[RequestSpec]]:
        if isinstance(row, Exception):
            return (source, identity, row, []), []
        try:
            plan = self._planner.plan(row, row_seed(self._engine._setup.args.seed, identity))
            specs = self._engine._admission.admit_all(plan.requests, plan.tokenization)
        except Exception as error:  # A cell can hold anything, and must fail only its own row.
            return (source, identity, error, []), []
        return (source, identity, plan, specs), specs

    def _columns(self, plan: Plan | Exception, specs: list[RequestSpec], outputs: list[RequestOutput]) -> Row:
        if isinstance(plan, Exception):
            return self._failed(plan)
        if error := next((output.error for output in outputs if output.error), None):
            return self._failed(GenerationError(error)) | (
                {"seed": specs[0].seed % 2**64} if "seed" in self.types else {}
            )
        columns: Row = dict.fromkeys(self.types) | plan.columns(outputs)
        metrics = outputs[-1].metrics
        assert metrics is not None
        assert metrics.finished_time is not None
        return columns | {
            "num_input_tokens": len(columns["prompt_token_ids"]),
            "params": as_text(specs[0].params),
            "time_taken_llm": metrics.finished_time - metrics.arrival_time,
            "metrics": vars(metrics),
            ERROR: "",
        }

    def _failed(self, error: Exception) -> Row:
        columns = {name: empty_value(kind) for name, kind in self.types.items()}
        message = f"{type(error).__name__}: {error}".encode(errors="backslashreplace").decode()
        return columns | {ERROR: message} | ({"finish_reason": "error"} if "finish_reason" in columns else {})
