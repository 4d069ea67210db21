"""The options of an engine."""

import dataclasses
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from oddsmith import _checks as check
from oddsmith.sampling_params import LOGPROBS_MODES

_log = logging.getLogger("oddsmith")


def _no_effect(reason: str) -> Any:
    return dataclasses.field(default=None, repr=False, metadata={"no_effect": reason})


@dataclass
class EngineArgs:
    """What `LLM` and `LLMEngine` take. docs/engine.md explains each field."""

    model: str | os.PathLike[str]
    _: dataclasses.KW_ONLY
    revision: str | None = None
    tokenizer: str | os.PathLike[str] | None = None
    download_dir: str | os.PathLike[str] | None = None
    hf_overrides: dict[str, Any] | None = None
    chat_template: str | os.PathLike[str] | None = None
    generation_config: str | os.PathLike[str] = "auto"
    override_generation_config: dict[str, Any] | None = None

    max_model_len: int | None = None
    max_num_seqs: int = 256
    max_num_batched_tokens: int = 512
    enable_prefix_caching: bool = True
    kv_cache_memory_bytes: int | None = None
    num_threads: int | None = None

    seed: int | None = None
    logprobs_mode: str = "raw_logprobs"
    logits_processors: Sequence[type | str] | None = None
    max_logprobs: int = 20
    max_beam_width: int = 256
    max_result_bytes: int = 1 << 30
    max_grammar_bytes: int = 256 << 10

    dtype: Any = "auto"
    quantization: str | None = None
    kv_cache_dtype: str = "auto"

    # vLLM's options that mean nothing here, taken so that its scripts run.
    enforce_eager: bool | None = _no_effect("no graphs are captured")
    gpu_memory_utilization: float | None = _no_effect("kv_cache_memory_bytes sizes the cache")
    swap_space: float | None = _no_effect("a preempted sequence is recomputed")
    cpu_offload_gb: float | None = _no_effect("the model runs on the CPU")
    tensor_parallel_size: int | None = _no_effect("the model runs in one process, on num_threads threads")
    pipeline_parallel_size: int | None = _no_effect("the model runs in one process, on num_threads threads")
    block_size: int | None = _no_effect("the kernels fix the block size")
    enable_chunked_prefill: bool | None = _no_effect("prompts are always cut to the token budget")
    disable_log_stats: bool | None = _no_effect("no statistics are logged")
    tokenizer_mode: str | None = _no_effect("the tokenizer is always the model's tokenizer.json")
    trust_remote_code: bool | None = _no_effect("a model's own code is never run")

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if "no_effect" in field.metadata:
                if value is not None:
                    _log.warning("%s has no effect: %s.", field.name, field.metadata["no_effect"])
                setattr(self, field.name, None)  # A copy does not say it again.
            elif value is None and field.name != "model":
                setattr(self, field.name, field.default)
            else:
                setattr(self, field.name, _checked(field.name, value))

    def _changed(self) -> dict[str, Any]:
        """The options that are not at their defaults."""
        defaults = {field.name: field.default for field in dataclasses.fields(self) if field.name != "model"}
        return {name: getattr(self, name) for name, default in defaults.items() if getattr(self, name) != default}


AsyncEngineArgs = EngineArgs


def _checked(name: str, value: Any) -> Any:
    match name:
        case "model" | "revision" | "tokenizer" | "download_dir" | "chat_template" | "generation_config":
            path = check.text(name, os.fspath(value) if isinstance(value, os.PathLike) else value)
            return path or check.refuse(name, value, "a string that is not empty")
        case "hf_overrides" | "override_generation_config":
            return check.mapping(name, value)
        case "enable_prefix_caching":
            return check.boolean(name, value)
        case "logits_processors":
            return check.items(name, value)
        case "logprobs_mode":
            return check.one_of(name, value, LOGPROBS_MODES)
        case "kv_cache_dtype":
            return check.one_of(name, value, ("auto", "float32"))
        case "quantization":
            check.refuse(name, value, "None, since weights keep the checkpoint's type")
        case "dtype":
            dtypes = ("auto", "float32", "float", "bfloat16", "float16", "half")
            if check.one_of(name, str(value).removeprefix("torch."), dtypes) not in dtypes[:3]:
                _log.warning("dtype has no effect: arithmetic is float32, on weights of the checkpoint's type.")
            return "auto"
        case "seed":
            return check.integer(name, value, -(2**63), 2**64 - 1)
        case "max_logprobs":
            return check.integer(name, value, -1)
        case "num_threads":
            return check.integer(name, value, 1, 1024)
        case _:
            return check.integer(name, value, 1, 2**63 - 1 if name.endswith("_bytes") else check.INT32_MAX)
