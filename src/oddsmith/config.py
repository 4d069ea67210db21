"""The options of an engine."""

import difflib
import functools
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeVar, cast

from oddsmith.base import checks as check
from oddsmith.base import options, vllm_options
from oddsmith.base.json_data import JsonObject, without_nulls
from oddsmith.base.options import BOOLEAN, COUNT, NAME_OR_PATH, OBJECT, SIZE, Kind, integer, number, one_of, option
from oddsmith.base.reply_formats import NO_PARSER, parser_names
from oddsmith.base.secret import Secret, as_secret
from oddsmith.errors import UnknownOptionError
from oddsmith.pooling_params import as_pooler_config
from oddsmith.sampling_params import LOGPROBS_MODES

NameOrPath = str | os.PathLike[str]
_Class = TypeVar("_Class", bound=type)
_MOST_GUESSES = 64


def _float_type(*choices: str) -> Kind:
    """Takes PyTorch's types and their other names too."""

    def checked(name: str, value: object) -> str:
        spelled = str(value).removeprefix("torch.")
        return check.one_of(name, {"float": "float32", "half": "float16"}.get(spelled, spelled), choices)

    return Kind(str, checked)


def _device(name: str, value: object) -> str:
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", str(value)):
        check.refuse(name, value, "auto, cpu, mps, cuda or cuda:N")
    return str(value)


def _quantization(name: str, value: object) -> str:
    """vLLM's names for a checkpoint's method are taken too, and checked against it. Marlin is only a kernel."""
    method = value.removesuffix("_marlin") if isinstance(value, str) else value
    return check.one_of(name, method, ("int8", "awq", "compressed-tensors", "fp8", "gguf", "gptq", "mxfp4"))


def _context_length(name: str, value: object) -> int | None:
    """vLLM's auto and -1 ask for the longest context that fits, as None does."""
    return None if str(value).lower() in ("auto", "-1") else check.integer(name, value, 1)


def _hub_token(name: str, value: object) -> Secret | bool | None:
    """True asks for the saved token, as None does. False asks for no token."""
    if value is True or value == "":
        return None
    return False if value is False else as_secret(name, value)


def _lora_modules(name: str, value: object) -> dict[str, str]:
    if isinstance(value, Mapping):
        given = list(value.items())
    else:
        given = [_lora_module(name, each) for each in check.items(name, value)]
    modules = {}
    for module, path in given:
        if module in modules:
            check.refuse(name, module, "names that differ")
        modules[str(NAME_OR_PATH.checked(name, module))] = str(NAME_OR_PATH.checked(name, path))
    return modules


def _lora_module(name: str, value: object) -> tuple[object, object]:
    """vLLM takes NAME=PATH, or an object with a name and a path."""
    if isinstance(value, str) and value.startswith("{"):
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    if isinstance(value, Mapping) and {"name", "path"} <= value.keys() <= {"name", "path", "base_model_name"}:
        return value["name"], value["path"]
    module, equals, path = check.text(name, value).partition("=")
    return (module, path) if equals else check.refuse(name, value, "adapters as NAME=PATH")


def _speculative_config(name: str, value: object) -> JsonObject:
    given = without_nulls(check.mapping(name, value))
    kinds = {
        **dict.fromkeys(("model", "revision"), NAME_OR_PATH),
        "method": one_of("draft_model" if "model" in given else "ngram"),
        "num_speculative_tokens": integer(1, _MOST_GUESSES),
        "quantization": one_of("int8"),
    }
    checked = {key: kinds[check.one_of(name, key, kinds)].checked(f"{name}.{key}", given[key]) for key in given}
    for key in checked.keys() & {"revision", "quantization"}:
        check.require("model" in checked, name, f"{name} has a {key}, but no model.")
    return checked | ({"model": str(checked["model"])} if "model" in checked else {})


def _no_effect(plain_type: type) -> Any:
    return option(None, Kind(plain_type, lambda name, value: value), "", no_effect=True, changes_results=False)


def _taking_vllm_options(cls: _Class) -> _Class:
    """Lets a dataclass take the keywords in vLLM's table, which are checked and then dropped."""
    initialise = cls.__init__  # type: ignore[misc]

    @functools.wraps(initialise)
    def initialise_own(self: object, *model: object, **given: object) -> None:
        check_option_names(cls.__name__, [name for name in given if name != "model"])
        for name in [name for name in given if name in vllm_options.table()]:
            vllm_options.accept(name, given.pop(name))
        initialise(self, *model, **given)

    cls.__init__ = initialise_own  # type: ignore[misc]
    return cls


@_taking_vllm_options
@dataclass
class EngineArgs(options.Options):
    """What `LLM` and `LLMEngine` take. None leaves an option at its default."""

    model: NameOrPath
    _: KW_ONLY
    revision: str | None = option(None, NAME_OR_PATH, "A branch, tag or commit of the model.")
    tokenizer: NameOrPath | None = option(None, NAME_OR_PATH, "Another model's tokenizer.")
    tokenizer_revision: str | None = option(None, NAME_OR_PATH, "A branch, tag or commit of the tokenizer.")
    hf_token: str | bool | Secret | None = option(
        None, Kind(str, _hub_token), "A Hugging Face token, in place of the saved one.", changes_results=False
    )
    download_dir: NameOrPath | None = option(None, NAME_OR_PATH, "Where downloads go.", changes_results=False)
    hf_overrides: JsonObject | None = option(None, OBJECT, "Replaces keys of config.json.")
    chat_template: NameOrPath | None = option(None, NAME_OR_PATH, "A Jinja template, or a file that holds one.")
    tool_call_parser: str | None = option(
        None, one_of(*parser_names("calls")), "The format of tool calls, in place of the model's own."
    )
    reasoning_parser: str | None = option(
        None, one_of(*parser_names("thinking"), NO_PARSER), "The format of thinking, in place of the model's own."
    )
    sanitize_control_tokens: bool | None = option(
        None, BOOLEAN, "Read a control token that is spelled in a message, such as <|im_end|>, as plain text."
    )
    generation_config: NameOrPath = option(
        "auto", NAME_OR_PATH, "auto for the model's sampling defaults, vllm for neutral ones, or a folder."
    )
    override_generation_config: JsonObject | None = option(None, OBJECT, "Sampling defaults, merged over those.")

    max_model_len: int | None = option(
        None, Kind(int, _context_length), "The most tokens of prompt and output together; auto for all that fit."
    )
    max_num_seqs: int = option(256, COUNT, "The most sequences in one step.", changes_results=False)
    max_num_batched_tokens: int = option(512, COUNT, "The most tokens in one step.", changes_results=False)
    enable_prefix_caching: bool = option(True, BOOLEAN, "Reuse what earlier prompts computed.", changes_results=False)
    kv_cache_memory_bytes: int | None = option(None, SIZE, "The size of the KV cache.", changes_results=False)
    num_threads: int | None = option(None, integer(1, 1024), "By default, every usable core.", changes_results=False)
    num_speculative_tokens: int = option(
        7,
        integer(0, _MOST_GUESSES),
        "The most draft tokens for speculative decoding; 0 turns it off.",
        changes_results=False,
    )
    speculative_config: JsonObject | None = option(
        None,
        Kind(JsonObject, _speculative_config),
        'A smaller model that drafts for this one: {"model": ...}.',
        changes_results=False,
    )

    seed: int | None = option(
        None, options.SEED, "Makes a run repeatable: requests without a seed get theirs from this one."
    )
    logprobs_mode: str = option("raw_logprobs", one_of(*LOGPROBS_MODES), f"One of {', '.join(LOGPROBS_MODES)}.")
    logits_processors: Sequence[type | str] | None = option(
        None, Kind(list[str], check.items), "Logits-processor plugins, each as module:Class."
    )
    return_sampling_mask: bool = option(False, BOOLEAN, "Report the ids that each token was drawn from.")
    pooler_config: JsonObject | None = option(
        None, Kind(JsonObject, as_pooler_config), "Defaults for embeddings: pooling_type, use_activation, dimensions."
    )
    max_logprobs: int = option(20, integer(-1), "The most alternatives that a request may ask for; -1 for no limit.")
    max_beam_width: int = option(256, COUNT, "The widest beam search.")
    max_result_bytes: int = option(1 << 30, SIZE, "The largest result that one call may ask for.")
    max_grammar_bytes: int = option(256 << 10, SIZE, "The largest schema, regex or grammar.")

    backend: str = option("auto", one_of("auto", "native", "torch"), "native, torch or auto.")
    device: str | None = option(None, Kind(str, _device), "cpu, cuda, mps, or auto for a GPU if there is one.")
    dtype: object = option(
        "auto",
        _float_type("auto", "float32", "bfloat16", "float16"),
        "float32, bfloat16 or float16, for the torch backend.",
    )
    gpu_memory_utilization: float | None = option(
        None, number(0, 1, above=True), "The share of a CUDA device for weights and cache.", changes_results=False
    )
    model_impl: str = option("auto", one_of("auto", "native", "transformers"), "native, transformers or auto.")
    trust_remote_code: bool = option(False, BOOLEAN, "Let Transformers run the code that comes with a model.")
    quantization: str | None = option(
        None,
        Kind(str, _quantization),
        "int8 halves float weights, at a small cost in accuracy.",
    )
    activation_dtype: str = option(
        "auto",
        _float_type("auto", "float32", "int8"),
        "For quantised weights: float32 is exact, and int8 is faster. quantization=int8 implies int8.",
    )
    kv_cache_dtype: str = option("auto", _float_type("auto", "float32", "float16"), "float16 halves the cache.")
    enforce_eager: bool = option(False, BOOLEAN, "Capture no CUDA graphs.", changes_results=False)

    enable_lora: bool = option(False, BOOLEAN, "Let requests have LoRA adapters.", changes_results=False)
    lora: NameOrPath | None = option(None, NAME_OR_PATH, "A LoRA adapter for every request that names no other.")
    lora_modules: Mapping[str, NameOrPath] | Sequence[str] | None = option(
        None, Kind(list[str], _lora_modules), "Adapters that a request's model can name, each as NAME=PATH."
    )
    max_cpu_loras: int = option(16, COUNT, "How many idle adapters stay in memory.", changes_results=False)

    # vLLM's other options are keywords and no more. These are attributes too, and always None.
    swap_space: float | None = _no_effect(float)
    cpu_offload_gb: float | None = _no_effect(float)
    tensor_parallel_size: int | None = _no_effect(int)
    pipeline_parallel_size: int | None = _no_effect(int)
    block_size: int | None = _no_effect(int)
    enable_chunked_prefill: bool | None = _no_effect(bool)
    disable_log_stats: bool | None = _no_effect(bool)
    tokenizer_mode: str | None = _no_effect(str)

    def __post_init__(self) -> None:
        self.model = str(NAME_OR_PATH.checked("model", self.model))
        for name, declaration in options.declared(EngineArgs).items():
            if getattr(self, name) is None:
                setattr(self, name, declaration.default)
        options.check_values(self)
        self.enable_lora = self.enable_lora or bool(self.lora or self.lora_modules)
        if self.speculative_config and not self.num_speculative_tokens:
            check.refuse("num_speculative_tokens", 0, "at least 1 with speculative_config")


AsyncEngineArgs = EngineArgs


def most_guesses(args: EngineArgs) -> int:
    """`speculative_config` outranks the option beside it."""
    return int((args.speculative_config or {}).get("num_speculative_tokens", args.num_speculative_tokens))


def draft_args(args: EngineArgs) -> EngineArgs | None:
    """The draft model runs where its target does."""
    draft = args.speculative_config or {}
    if "model" not in draft:
        return None
    shared = (
        *("hf_token", "download_dir", "trust_remote_code", "num_threads", "max_num_batched_tokens"),
        *("backend", "device", "dtype", "gpu_memory_utilization", "enforce_eager", "kv_cache_dtype"),
    )
    own: JsonObject = {name: draft.get(name) for name in ("revision", "quantization")}
    return EngineArgs(draft["model"], generation_config="vllm", **own, **{name: getattr(args, name) for name in shared})


def named_adapters(args: EngineArgs) -> Mapping[str, str]:
    """`lora_modules`, in the form that its check has given it."""
    return cast(Mapping[str, str], args.lora_modules or {})


def check_option_names(where: str, given: Iterable[str]) -> None:
    """`where` is what the caller knows the options as."""
    own = options.declared(EngineArgs)
    for name in given:
        if name not in own and name not in vllm_options.table():
            similar = difflib.get_close_matches(str(name), own, n=1)
            advice = f"Did you mean {similar[0]}?" if similar else "docs/engine.md lists the options."
            raise UnknownOptionError(f"{where}: there is no engine option {check.shown(name)}. {advice}", where)
