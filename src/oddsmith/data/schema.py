"""The columns that a job adds to its rows, and where they came from."""

import json
import os
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import pyarrow as pa

import oddsmith
from oddsmith.base.options import changed
from oddsmith.data.arrow_types import DataType, Schema, Table
from oddsmith.data.config import Task
from oddsmith.engine.fingerprint import Fingerprint
from oddsmith.engine.resolve import EngineConfig
from oddsmith.errors import InvalidRequestError

SCHEMA_VERSION = 1
ERROR = "__inference_error__"
Row = dict[str, Any]

_METADATA_KEY = b"oddsmith"
_MAKER = ("version", "instruction_set", "arithmetic", "arithmetic_version", "fingerprint")
_IDS = pa.list_(pa.int32())
_TOKEN = {"token_id": pa.int32(), "logprob": pa.float32(), "rank": pa.int32(), "decoded_token": pa.string()}
_POSITIONS = pa.list_(
    pa.struct(
        {
            **_TOKEN,
            "top": pa.list_(pa.struct(_TOKEN)),
            "tail_probability": pa.float32(),
            "entropy": pa.float32(),
            "full": pa.list_(pa.float32()),
        }
    )
)
_ENDING = {"finish_reason": pa.string(), "stop_reason": pa.string(), "cumulative_logprob": pa.float64()}
_COMPLETION = {"text": pa.string(), "token_ids": _IDS, **_ENDING, "score": pa.float64(), "logprobs": _POSITIONS}
_CALL = {
    "id": pa.string(),
    "type": pa.string(),
    "function": pa.struct(dict.fromkeys(("name", "arguments"), pa.string())),
}
_MESSAGE = {**dict.fromkeys(("role", "content", "reasoning"), pa.string()), "tool_calls": pa.list_(pa.struct(_CALL))}
_TIMES = ("arrival_time", "first_scheduled_time", "first_token_time", "finished_time")
UNIT = {
    "text": pa.string(),
    **dict.fromkeys(("start", "end"), pa.int64()),
    **dict.fromkeys(("logprob", "surprisal", "entropy"), pa.float64()),
}
_TASK_COLUMNS: dict[Task, dict[str, DataType]] = {
    "generate": {
        "prompt": pa.string(),
        "generated_text": pa.string(),
        "generated_tokens": _IDS,
        "num_generated_tokens": pa.int64(),
        **_ENDING,
        "logprobs": _POSITIONS,
        "prompt_logprobs": _POSITIONS,
        "completions": pa.list_(pa.struct(_COMPLETION)),
        "seed": pa.uint64(),
        "embeddings": pa.list_(pa.float32()),
        "generated_messages": pa.list_(pa.struct(_MESSAGE)),
    },
    "score": {
        "cumulative_logprob": pa.float64(),
        "perplexity": pa.float64(),
        "is_greedy": pa.bool_(),
        "num_scored_tokens": pa.int64(),
        "scored_positions": _IDS,
        "logprobs": _POSITIONS,
        "completion_scores": pa.list_(pa.struct({"cumulative_logprob": pa.float64(), "logprobs": _POSITIONS})),
    },
    "classify": {
        "predicted_label": pa.string(),
        "label_scores": pa.list_(
            pa.struct({"label": pa.string(), "logprob": pa.float64(), "probability": pa.float64()})
        ),
        "total_probability": pa.float64(),
    },
    "surprisal": {"units": pa.list_(pa.struct(UNIT))},
    "embed": {"prompt": pa.string(), "embeddings": pa.list_(pa.float32())},
}
LATER_COLUMNS = {"completion_scores", "total_probability", "generated_messages"}
"""Version 0.1.0 did not write these."""
_SHARED_COLUMNS = {
    "prompt_token_ids": _IDS,
    "num_input_tokens": pa.int64(),
    "params": pa.string(),
    "request_id": pa.int64(),
    "batch_uuid": pa.string(),
    "time_taken_llm": pa.float64(),
    "metrics": pa.struct(dict.fromkeys(_TIMES, pa.float64())),
    ERROR: pa.string(),
}


def output_types(task: Task) -> dict[str, DataType]:
    return {**_TASK_COLUMNS[task], **_SHARED_COLUMNS}


def empty_value(kind: DataType) -> object:
    """What a failed row has. A number that is not a count is null, so that it enters no average."""
    if pa.types.is_list(kind):
        return []
    if pa.types.is_string(kind):
        return ""
    return 0 if pa.types.is_integer(kind) else None


def sample_value(kind: DataType) -> object:
    """A value with nothing empty in it."""
    if pa.types.is_list(kind):
        return [sample_value(kind.value_type)]
    if pa.types.is_struct(kind):
        return {field.name: sample_value(field.type) for field in kind}
    return pa.scalar(1).cast(kind).as_py()


def kept_name(name: str, outputs: Collection[str], inputs: Collection[str]) -> str:
    """Where an input column goes, if an output column has its name."""
    if name in outputs and name != "prompt":
        while name in outputs or name in inputs:
            name = f"input_{name}"
    return name


def provenance(config: EngineConfig, fingerprint: Fingerprint, task: Task) -> Row:
    checkpoint = config.model.checkpoint
    gguf_files = fingerprint.weight_file_digests if checkpoint.files.is_gguf else {}
    return {
        "schema_version": SCHEMA_VERSION,
        "version": oddsmith.__version__,
        "model": config.model_name,
        "revision": checkpoint.files.commit,
        "fingerprint": fingerprint.text,
        "weights_digest": fingerprint.weights_digest,
        "weight_formats": list(config.weight_formats),
        "gguf_sha256": {file.name: digest for file, digest in gguf_files.items()},
        "instruction_set": config.backend.isa,
        "arithmetic": config.backend.arithmetic,
        "arithmetic_version": config.backend.arithmetic_version,
        "task": task,
        "logprobs_mode": config.args.logprobs_mode,
        "engine": changed(config.args),
    }


def _with_arithmetic_version(source: Row) -> Row:
    """Release 0.1.0 recorded none. Its native arithmetic counts as 1."""
    is_native = not str(source.get("arithmetic")).startswith("torch")
    return {"arithmetic_version": 1 if is_native else None, **source}


def joined_provenance(blocks: Iterable[tuple[Row, int]]) -> Row:
    """From that of each block of a job, with its number of rows. It says from which row another maker took over."""
    first: Row = {}
    makers: list[Row] = []
    current: list[Row] = []
    rows = 0
    for given, count in blocks:
        source = _with_arithmetic_version(given)
        maker = {name: source.get(name) for name in _MAKER}
        if first and maker not in current:
            makers.append(maker | {"first_request_id": rows})
        # A cluster's nodes take turns. Those that differ only in their CPUs give the same bits, and are listed once.
        alike = [one for one in current if one | {"instruction_set": maker["instruction_set"]} == maker]
        current = alike if maker in alike else [*alike, maker]
        first, rows = first or source, rows + count
    return first | {"also_run_on": makers} if makers else first


def with_provenance(table: Table, source: Row) -> Table:
    """`table` may be a schema, too."""
    metadata = {_METADATA_KEY: json.dumps(source, default=str, sort_keys=True)}
    return table.with_metadata(metadata) if isinstance(table, pa.Schema) else table.replace_schema_metadata(metadata)


def provenance_of(schema: Schema) -> Row | None:
    found = (schema.metadata or {}).get(_METADATA_KEY)
    return found and json.loads(found)


def sidecar(output: Path) -> Path:
    """JSON Lines and CSV have no place for metadata, so it lies beside them."""
    return output.with_name(f"{output.name}.meta.json")


def read_provenance(path: str | os.PathLike[str]) -> Row:
    """Where a job's output came from. Takes a Parquet file, a folder of them, or a JSON Lines, CSV or TSV file."""
    import pyarrow.dataset

    if sidecar(Path(path)).is_file():
        return _with_arithmetic_version(json.loads(sidecar(Path(path)).read_bytes()))
    if found := provenance_of(pyarrow.dataset.dataset(path).schema):
        return _with_arithmetic_version(found)
    raise InvalidRequestError(f"{path} does not say where it came from: an Oddsmith job did not write it.", "path")
