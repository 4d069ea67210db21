"""The options of an engine."""

import dataclasses
import logging
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from oddsmith.base import checks as check
from oddsmith.sampling_params import LOGPROBS_MODES

_CHOICES = {
    "backend": ("auto", "native", "torch"),
    "model_impl": ("auto", "native", "transformers"),
    "quantization": ("int8",),
    "dtype": ("auto", "float32", "bfloat16", "float16"),
    "kv_cache_dtype": ("auto", "float32", "float16"),
}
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
    num_speculative_tokens: int = 7

    seed: int | None = None
    logprobs_mode: str = "raw_logprobs"
    logits_processors: Sequence[type | str] | None = None
    max_logprobs: int = 20
    max_beam_width: int = 256
    max_result_bytes: int = 1 << 30
    max_grammar_bytes: int = 256 << 10

    backend: str = "auto"
    device: str | None = None
    dtype: Any = "auto"
    gpu_memory_utilization: float | None = None
    model_impl: str = "auto"
    trust_remote_code: bool = False
    quantization: str | None = None
    kv_cache_dtype: str = "auto"

    # vLLM's options that mean nothing here, taken so that its scripts run.
    enforce_eager: bool | None = _no_effect("no graphs are captured")
    swap_space: float | None = _no_effect("a preempted sequence is recomputed")
    cpu_offload_gb: float | None = _no_effect("the whole model lies on one device")
    tensor_parallel_size: int | None = _no_effect("the model runs in one process, on num_threads threads")
    pipeline_parallel_size: int | None = _no_effect("the model runs in one process, on num_threads threads")
    block_size: int | None = _no_effect("the kernels fix the block size")
    enable_chunked_prefill: bool | None = _no_effect("prompts are always cut to the token budget")
    disable_log_stats: bool | None = _no_effect("no statistics are logged")
    tokenizer_mode: str | None = _no_effect("the tokenizer is always the model's tokenizer.json")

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
        case "enable_prefix_caching" | "trust_remote_code":
            return check.boolean(name, value)
        case "logits_processors":
            return check.items(name, value)
        case "logprobs_mode":
            return check.one_of(name, value, LOGPROBS_MODES)
        case "backend" | "model_impl" | "quantization":
            return check.one_of(name, value, _CHOICES[name])
        case "dtype" | "kv_cache_dtype":
            spelled = str(value).removeprefix("torch.")
            return check.one_of(name, {"float": "float32", "half": "float16"}.get(spelled, spelled), _CHOICES[name])
        case "device":
            known = re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", str(value))
            return str(value) if known else check.refuse(name, value, "auto, cpu, mps, cuda or cuda:N")
        case "gpu_memory_utilization":
            return check.number(name, value, 0, 1, above=True)
        case "seed":
            return check.integer(name, value, -(2**63), 2**64 - 1)
        case "max_logprobs":
            return check.integer(name, value, -1)
        case "num_speculative_tokens":
            return check.integer(name, value, 0, 64)
        case "num_threads":
            return check.integer(name, value, 1, 1024)
        case _:
            return check.integer(name, value, 1, 2**63 - 1 if name.endswith("_bytes") else check.INT32_MAX)
