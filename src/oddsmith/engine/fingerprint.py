"""The one name for all that decides an engine's results. It holds no path, and nothing about the machine."""

import copy
import functools
import hashlib
import json
import re
from pathlib import Path

from oddsmith.base.json_data import JsonObject
from oddsmith.base.options import changed, declared
from oddsmith.checkpoints.digests import FileDigests, tensor_digests
from oddsmith.checkpoints.overlay import Weights
from oddsmith.config import EngineArgs
from oddsmith.engine.resolve import EngineConfig
from oddsmith.errors import ModelLoadError
from oddsmith.models.adapter import Adapter
from oddsmith.text.tokenizer import Tokenizer

_PREFIX = "oddsmith-"
_ADAPTER = "-lora"
# Keys of config.json that tell where and by what it was saved.
_BOOKKEEPING = ("_name_or_path", "_commit_hash", "transformers_version")
# These count by what they come to, so that two ways of asking for the same thing agree.
_RESOLVED = {
    *("revision", "tokenizer", "tokenizer_revision", "hf_overrides", "chat_template", "max_model_len"),
    *("generation_config", "override_generation_config", "model_impl", "trust_remote_code"),
    *("lora", "lora_modules"),
    *("backend", "device", "dtype", "quantization", "activation_dtype", "kv_cache_dtype"),
}
# These decide which requests there are, and not what one gives. Each result reports its own seed.
_BEFORE_A_REQUEST = {
    "seed",
    "return_sampling_mask",
    "max_logprobs",
    "max_beam_width",
    "max_result_bytes",
    "max_grammar_bytes",
}


class Fingerprint:
    """Make it before the weights load. That costs nothing: files are read when a digest is first wanted."""

    def __init__(
        self, config: EngineConfig, tokenizer: Tokenizer, adapter: Adapter | None, weights: Weights | None = None
    ) -> None:
        """`adapter` is the one that requests have by default."""
        self._adapter = adapter
        self._config, self._tokenizer, self.weights = config, tokenizer, weights or Weights()
        checkpoint = config.model.checkpoint
        self._weight_files = checkpoint.files.weight_files() if self.weights.reads_checkpoint else []
        self._tokenizer_file = checkpoint.tokenizer_file()
        self.files = FileDigests([*self._weight_files, self._tokenizer_file])

    def renewed(self) -> "Fingerprint":
        """For a model that is about to load again."""
        if self.weights.version and (changed := self.changed_weight_files()):
            raise ModelLoadError(f"{changed[0]} has changed or gone, and it held the tensors that no update replaced.")
        if not self.files.changed_files():
            return self
        return Fingerprint(self._config, self._tokenizer, self._adapter, self.weights)

    def updated(self, weights: Weights) -> "Fingerprint":
        """For the same model under these."""
        other = copy.copy(self)
        vars(other).pop("text", None)
        other.weights = weights
        if not weights.reads_checkpoint:
            other.files = self.files.only(self._tokenizer_file)
        return other

    def changed_weight_files(self) -> list[Path]:
        return [file for file in self.files.changed_files() if file in self._weight_files]

    @functools.cached_property
    def text(self) -> str:
        text = f"{_PREFIX}{self._config.backend.arithmetic}-{self.weights_digest[:16]}-{self._options_digest()[:8]}"
        return with_adapter(f"{text}-v{self.weights.version}" if self.weights.version else text, self._adapter)

    @property
    def weight_file_digests(self) -> dict[Path, str]:
        return {file: self.files.by_file[file] for file in self._weight_files if self.weights.reads_checkpoint}

    @property
    def weights_digest(self) -> str:
        """Of the weights' files, the tensors that updates have replaced, and the config that says how to read them."""
        config = {key: value for key, value in self._config.model.checkpoint.config.items() if key not in _BOOKKEEPING}
        replaced = {"replaced": tensor_digests(self.weights.replaced)} if self.weights.version else {}
        return _digest({"files": list(self.weight_file_digests.values()), "config": config, **replaced})

    def _options_digest(self) -> str:
        config, tokenizer = self._config, self._tokenizer
        return _digest(
            {
                "tokenizer": self.files.by_file[self._tokenizer_file],
                "special_tokens": [tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token],
                "chat_template": tokenizer.chat_template,
                "eos_ids": config.eos_ids,
                "sampling_defaults": config.sampling_defaults,
                "context_length": config.context_length,
                "through_transformers": config.model.architecture is None,
                "options": _other_options(config.args),
            }
        )


def with_adapter(fingerprint: str, adapter: Adapter | None) -> str:
    """That of a request with this adapter, from its engine's."""
    return f"{fingerprint.partition(_ADAPTER)[0]}{_ADAPTER}{adapter.digest[:16]}" if adapter else fingerprint


def arithmetic_version_in(fingerprint: str) -> int | None:
    """None for PyTorch's, for release 0.1.0's and for other engines'."""
    found = re.match(rf"{_PREFIX}native(\d{{1,9}})-", fingerprint)
    return int(found[1]) if found else None


def decides_results(option: str) -> bool:
    """Whether a request can give other results under another value of this engine option."""
    declaration = declared(EngineArgs).get(option)
    return declaration is not None and declaration.changes_results and option not in _BEFORE_A_REQUEST


def _other_options(args: EngineArgs) -> JsonObject:
    """Only those that were set, so that a new option moves no one's fingerprint."""
    return {name: value for name, value in changed(args).items() if decides_results(name) and name not in _RESOLVED}


def _spelled(value: object) -> str:
    """A plugin's class is spelled as a command line names it."""
    return f"{value.__module__}:{value.__qualname__}" if isinstance(value, type) else repr(value)


def _digest(content: JsonObject) -> str:
    with_text_keys = json.loads(json.dumps(content, default=_spelled))  # Mixed keys could not be sorted.
    return hashlib.sha256(json.dumps(with_text_keys, sort_keys=True).encode()).hexdigest()
