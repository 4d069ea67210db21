"""All that follows from the options and the model's small files. The weights are fetched here, but not read."""

import dataclasses
import logging
from pathlib import Path
from typing import Any

from oddsmith.backends.choice import choose_ops
from oddsmith.backends.native.kernels import Kernels
from oddsmith.backends.native.sampler import Vocabulary
from oddsmith.base import checks as check
from oddsmith.checkpoints.files import ModelFiles, read_json
from oddsmith.config import EngineArgs
from oddsmith.engine.runner import block_bytes
from oddsmith.errors import InvalidRequestError, ModelLoadError
from oddsmith.models.source import choose_source
from oddsmith.sampling_params import SamplingParams
from oddsmith.text.chat import compile_template, read_template
from oddsmith.text.tokenizer import Tokenizer

_DEFAULT_CACHE_BYTES = 4 << 30
_GENERATION_KEYS = {
    "max_new_tokens": "max_tokens",
    **{key: key for key in ("temperature", "top_k", "top_p", "min_p", "skip_special_tokens")},
    **{key: key for key in ("presence_penalty", "frequency_penalty", "repetition_penalty")},
}
_log = logging.getLogger("oddsmith")


class Setup:
    def __init__(self, args: EngineArgs) -> None:
        self.args = args = dataclasses.replace(args)
        self.kernels = Kernels(args.num_threads)
        self.vocabulary = Vocabulary(self.kernels)
        self.files = ModelFiles(str(args.model), args.revision, args.download_dir)
        config = {**read_json(self.files.required("config.json")), **(args.hf_overrides or {})}
        self.source = choose_source(args, self.files, config)
        self.model, self.ops = self.source.size, choose_ops(args, self.kernels)
        self._memory_beside(stored_bytes=2 * self.model.weights)  # Before a download that could not be used.
        if (args.max_model_len or 0) > self.model.context_length:
            check.refuse("max_model_len", args.max_model_len, f"at most the model's {self.model.context_length}")

        text_files = ModelFiles(str(args.tokenizer), None, args.download_dir) if args.tokenizer else self.files
        self.tokenizer = _load_tokenizer(text_files, config, args.chat_template)
        generation = self.files.json("generation_config.json")
        self.eos_ids = self._eos_ids(generation.get("eos_token_id", config.get("eos_token_id")))
        """The tokenizer's own comes first."""
        self.sampling_defaults = self._sampling_defaults(generation)

        self.weight_files = self.files.weight_files()
        free = self._memory_beside(sum(file.stat().st_size for file in self.weight_files))
        self.num_blocks, self.max_model_len = self._size_cache(free)

    def _memory_beside(self, stored_bytes: int) -> int:
        size, available = self.ops.weight_bytes(self.model.weights, stored_bytes), self.ops.memory()
        if size > available:
            raise ModelLoadError(
                f"The model's weights need at least {check.in_bytes(size)} of memory, and "
                f"{check.in_bytes(available)} is available. Free some, or choose a smaller model."
            )
        return available - size

    def _eos_ids(self, configured: Any) -> list[int]:
        ids = [self.tokenizer.eos_token_id, *(configured if isinstance(configured, list) else [configured])]
        if not all(isinstance(token, int | None) for token in ids):
            raise ModelLoadError(
                f"The model's eos_token_id must be an id or a list of ids, not {check.shown(configured)}."
            )
        return list(dict.fromkeys(token for token in ids if token is not None and 0 <= token < self.model.vocab_size))

    def _sampling_defaults(self, models_own: dict[str, Any]) -> dict[str, Any]:
        source, override = str(self.args.generation_config), self.args.override_generation_config or {}
        if source in ("auto", "vllm"):
            values = models_own if source == "auto" else {}
        elif (file := Path(source).expanduser() / "generation_config.json").is_file():
            values = read_json(file)
        else:
            check.refuse("generation_config", source, '"auto", "vllm" or a folder that holds generation_config.json')
        for key in override:
            check.one_of("override_generation_config", key, _GENERATION_KEYS)
        values = {**values, **override}
        defaults = {field: values[key] for key, field in _GENERATION_KEYS.items() if values.get(key) is not None}
        try:
            SamplingParams(**defaults)
        except InvalidRequestError as error:
            raise InvalidRequestError(
                f'In the generation config, {error} Mend it, or set generation_config="vllm".', "generation_config"
            ) from error
        return defaults

    def _size_cache(self, free: int) -> tuple[int, int]:
        """The number of blocks, and the context length. One sequence of that length must fit."""
        args, size, per_block = self.args, self.ops.block_size, block_bytes(self.ops, self.model)
        length = args.max_model_len or self.model.context_length
        needed = -(-length // size) * per_block
        default = free if self.ops.on_gpu else min(max(_DEFAULT_CACHE_BYTES, needed), free // 2)
        budget = args.kv_cache_memory_bytes or default
        if budget > free:
            check.refuse("kv_cache_memory_bytes", budget, f"at most the {check.in_bytes(free)} left beside the weights")
        blocks = budget // per_block
        if budget >= needed:
            return blocks, length
        if args.max_model_len or not blocks:
            raise InvalidRequestError(
                f"A context of {length} tokens needs {needed} bytes of cache, and there are {budget}. "
                "Raise kv_cache_memory_bytes or lower max_model_len.",
                "kv_cache_memory_bytes",
            )
        _log.warning(
            "max_model_len is %d, all that the cache holds. Raise kv_cache_memory_bytes for more.", blocks * size
        )
        return blocks, blocks * size


def _load_tokenizer(files: ModelFiles, model_config: dict[str, Any], chat_template: object) -> Tokenizer:
    config = {**model_config, **files.json("special_tokens_map.json"), **files.json("tokenizer_config.json")}
    template = files.json("chat_template.json").get("chat_template", config.get("chat_template"))
    if chat_template:
        template = read_template(chat_template)
        compile_template(template)
    elif (files.folder / "chat_template.jinja").is_file():
        template = read_template(files.folder / "chat_template.jinja")
    elif isinstance(template, list):
        template = {entry.get("name"): entry.get("template") for entry in template if isinstance(entry, dict)}
    return Tokenizer(files.required("tokenizer.json"), config, template)
