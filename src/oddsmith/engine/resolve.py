"""From options, and facts about the model and the machine, to one frozen config. It is a pure function."""

from dataclasses import dataclass, replace

from oddsmith.backends.choice import BackendConfig, Hardware, choose_backend
from oddsmith.backends.paging import BLOCK_SIZE, CacheLayout, Paging
from oddsmith.base import checks as check
from oddsmith.base.json_data import JsonObject
from oddsmith.checkpoints.quantization import Quantization
from oddsmith.config import EngineArgs
from oddsmith.engine.footprint import Footprint
from oddsmith.engine.quantization import check_quantization, notes_on_quantization
from oddsmith.engine.score_cache import SCORE_BYTES
from oddsmith.errors import InvalidRequestError, ModelLoadError
from oddsmith.models.source import ModelSource
from oddsmith.sampling_params import SamplingParams

_DEFAULT_CACHE_BYTES = 4 << 30
CACHE_REMEDY = "Raise kv_cache_memory_bytes, or fix a shorter context with max_model_len"
_GENERATION_KEYS = {
    "max_new_tokens": "max_tokens",
    **{key: key for key in ("temperature", "top_k", "top_p", "min_p", "skip_special_tokens")},
    **{key: key for key in ("presence_penalty", "frequency_penalty", "repetition_penalty")},
}


@dataclass(frozen=True)
class ModelFacts:
    source: ModelSource
    quantization: Quantization
    stored_bytes: int
    """What its weights take, unless the backend converts them."""
    eos_ids: list[int]
    generation_config: JsonObject


@dataclass(frozen=True)
class EngineConfig:
    """All that an engine is made from. An engine process gets this very config, and so has the same limits."""

    args: EngineArgs
    """As they were given, and frozen."""
    model: ModelSource
    weight_formats: tuple[str, ...]
    """The checkpoint's quantised ones."""
    backend: BackendConfig
    eos_ids: tuple[int, ...]
    """The tokenizer's own comes first."""
    sampling_defaults: JsonObject
    paging: Paging
    footprint: Footprint
    block_bytes: int
    """What one page of the cache takes, with its twin in a draft model's."""
    num_blocks: int
    """How many pages it has."""
    weight_bytes: int
    spare_memory: int
    """What is left beside the weights."""
    context_length: int
    """From the options and the model alone. Windows, truncation and the length of outputs follow this."""
    max_model_len: int
    """As much of the context as the cache holds. It may decide what is refused, but never a result."""
    notes: tuple[str, ...]
    """What the user should be told of these choices."""
    draft: "EngineConfig | None" = None
    """Of the draft model, whose cache has as many pages, out of the same budget."""

    @property
    def model_name(self) -> str:
        return self.model.checkpoint.files.name

    @property
    def vocab_size(self) -> int:
        return self.model.size.vocab_size

    def cache_shortage(self, prompt_length: int, max_tokens: int) -> str | None:
        """What to tell a request that could outgrow the cache."""
        if prompt_length + max_tokens <= self.max_model_len:
            return None
        output = f" and up to {max_tokens} of output (max_tokens)" if max_tokens else ""
        return (
            f"The cache holds {self.max_model_len} tokens of the model's context of {self.context_length}, too few "
            f"for {prompt_length} tokens of text{output}. {CACHE_REMEDY}={self.max_model_len} or less."
        )


def resolve(args: EngineArgs, facts: ModelFacts, hardware: Hardware, draft: EngineConfig | None = None) -> EngineConfig:
    """`draft` is the draft model's config, as it would be alone."""
    size, notes = facts.source.size, _notes_on_source(args, facts.source)
    check_quantization(args, facts.quantization)
    backend = choose_backend(args, facts.source.architecture is None, bool(facts.quantization.formats), hardware, notes)
    notes += notes_on_quantization(facts.quantization, backend)
    weight_bytes = backend.weight_bytes(size.weights, facts.stored_bytes)
    free = _memory_beside_weights(backend, weight_bytes + (draft.weight_bytes if draft else 0))
    if draft and 3 * draft.weight_bytes > weight_bytes:
        notes.append("The draft model is over a third of the model's size, too large to save time. It will seldom run.")
    if args.max_model_len and args.max_model_len > size.context_length:
        check.refuse("max_model_len", args.max_model_len, f"at most the model's {size.context_length}")

    wanted_length = args.max_model_len or size.context_length
    paging = _smaller_paging(args, backend, size.cache, wanted_length)
    footprint, block_bytes = _footprint(args, paging), paging.page_bytes
    if not backend.on_cuda:  # Scores lie on the host.
        block_bytes += BLOCK_SIZE * SCORE_BYTES
    block_bytes += draft.block_bytes if draft else 0
    num_blocks = _num_blocks(args, backend, free, block_bytes, footprint, wanted_length)
    max_model_len = min(wanted_length, footprint.longest_in(num_blocks))
    if max_model_len < wanted_length:
        notes.append(
            f"max_model_len is {max_model_len}, all that the cache holds, so a request that needs more of the "
            f"model's {wanted_length} tokens fails. {CACHE_REMEDY}."
        )

    return EngineConfig(
        args=args,
        model=facts.source,
        weight_formats=facts.quantization.formats,
        backend=backend,
        eos_ids=tuple(token for token in facts.eos_ids if 0 <= token < size.vocab_size),
        sampling_defaults=sampling_defaults(facts.generation_config, args.override_generation_config or {}),
        paging=paging,
        footprint=footprint,
        block_bytes=block_bytes,
        num_blocks=num_blocks,
        weight_bytes=weight_bytes,
        spare_memory=free,
        context_length=wanted_length,
        max_model_len=max_model_len,
        notes=tuple(notes),
        draft=_fitted_draft(draft, size.vocab_size, num_blocks) if draft else None,
    )


def sized_for(config: EngineConfig, longest: int) -> EngineConfig:
    """A GPU's cache is taken at once, so a small one leaves room for another engine. Options that size it are kept."""
    if config.args.kv_cache_memory_bytes or config.args.gpu_memory_utilization:
        return config
    # As much again is for what one request leaves in the prefix cache for the next.
    pages = min(config.num_blocks, 2 * config.footprint.pages_for(min(longest, config.context_length)))
    length = min(config.max_model_len, config.footprint.longest_in(pages))
    draft = _fitted_draft(config.draft, config.vocab_size, pages) if config.draft else None
    return replace(config, num_blocks=pages, max_model_len=length, draft=draft)


def _fitted_draft(draft: EngineConfig, vocab_size: int, num_blocks: int) -> EngineConfig:
    if draft.vocab_size != vocab_size:
        raise InvalidRequestError(
            f"The draft model has a vocabulary of {draft.vocab_size} tokens, and the model has {vocab_size}. "
            "Choose a smaller one of the same family.",
            "speculative_config",
        )
    longest = min(draft.context_length, draft.footprint.longest_in(num_blocks))
    return replace(draft, num_blocks=num_blocks, max_model_len=longest)


def _notes_on_source(args: EngineArgs, source: ModelSource) -> list[str]:
    if source.architecture is not None and args.trust_remote_code:
        return ["trust_remote_code has no effect: this model runs without its own code."]
    if source.architecture is None and args.model_impl == "auto":
        model_type = check.shown(source.checkpoint.config.get("model_type"))
        return [f"The model_type {model_type} has no native file, so it runs through Transformers and PyTorch."]
    return []


def _memory_beside_weights(backend: BackendConfig, weight_bytes: int) -> int:
    if weight_bytes > backend.memory:
        raise ModelLoadError(
            f"The model's weights need at least {check.in_bytes(weight_bytes)} of memory, and "
            f"{check.in_bytes(backend.memory)} is available. Free some, or choose a smaller model."
        )
    return backend.memory - weight_bytes


def _footprint(args: EngineArgs, paging: Paging) -> Footprint:
    return Footprint(BLOCK_SIZE, args.max_num_batched_tokens, paging.window, paging.window_pages, paging.state_pages)


def _smaller_paging(args: EngineArgs, backend: BackendConfig, layout: CacheLayout, length: int) -> Paging:
    """Sliding layers get pages of their own only where that saves memory: it limits where a cached prefix can end."""
    choices = [backend.paging(layout, slides) for slides in (False, True)]
    return min(choices, key=lambda paging: paging.page_bytes * _footprint(args, paging).pages_for(length))


def _num_blocks(
    args: EngineArgs, backend: BackendConfig, free: int, block_bytes: int, footprint: Footprint, length: int
) -> int:
    """One sequence of a length that the caller chose must fit."""
    needed = footprint.pages_for(length) * block_bytes
    default = free if backend.on_cuda else min(max(_DEFAULT_CACHE_BYTES, needed), free // 2)
    budget = args.kv_cache_memory_bytes or default
    if budget > free:
        check.refuse("kv_cache_memory_bytes", budget, f"at most the {check.in_bytes(free)} left beside the weights")
    if budget < footprint.pages_for(args.max_model_len or 1) * block_bytes:
        raise InvalidRequestError(
            f"A context of {length} tokens needs {needed} bytes of cache, and there are {budget}. "
            "Raise kv_cache_memory_bytes or lower max_model_len.",
            "kv_cache_memory_bytes",
        )
    return budget // block_bytes


def cache_share(alone: EngineConfig, engines: int) -> int:
    """The size of the cache for each of so many engines on one host. Half of its memory is left for their weights."""
    least = alone.footprint.pages_for(alone.args.max_model_len or 1) * alone.block_bytes
    return min(alone.num_blocks * alone.block_bytes, max(least, alone.spare_memory // 2 // engines))


def sampling_defaults(generation_config: JsonObject, override: JsonObject) -> JsonObject:
    for key in override:
        check.one_of("override_generation_config", key, _GENERATION_KEYS)
    values = {**generation_config, **override}
    defaults = {field: values[key] for key, field in _GENERATION_KEYS.items() if values.get(key) is not None}
    try:
        SamplingParams(**defaults)
    except InvalidRequestError as error:
        raise InvalidRequestError(
            f'In the generation config, {error} Mend it, or set generation_config="vllm".', "generation_config"
        ) from error
    return defaults
