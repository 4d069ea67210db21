"""Reads a GGUF file's keys as the config.json that they were converted from."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from oddsmith.base.checks import shown
from oddsmith.base.json_data import JsonObject, without_nulls
from oddsmith.checkpoints.gguf.model import GgufModel
from oddsmith.checkpoints.gguf.tensors import read_tensor
from oddsmith.errors import ModelLoadError
from oddsmith.models.config import ModelConfig

_MAX_LAYERS = _MAX_HEAD_DIM = 4096
# Beside the architecture's own, keys with these prefixes change the arithmetic. The others describe the file.
_ARITHMETIC_PREFIXES = ("adapter.", "prism.")
_DESCRIPTIVE_KEYS = ("rope.scaling.finetuned", "rope.scaling.original_context_length", "tensor_data_layout")
_NEUTRAL_VALUES = {
    "attention.causal": True,
    "attention.clamp_kqv": 0,
    "attention.max_alibi_bias": 0,
    "attention.sliding_window": 0,
    "expert_count": 0,
    "expert_used_count": 0,
    "expert_shared_feed_forward_length": 0,
    "nextn_predict_layers": 0,
    "pooling_type": 0,
    "rope.scaling.attn_factor": 1,
    "rope.scaling.yarn_ext_factor": 1,
}


class GgufKeys:
    """The keys of a file's architecture, without its prefix. It notes what is read, so that the rest is refused."""

    def __init__(self, model: GgufModel, settings: JsonObject, architecture: str) -> None:
        self._model, self._settings, self._prefix = model, settings, f"{architecture}."
        self._config = ModelConfig(settings, origin=str(model.header.file))
        self._read = {self._prefix + key for key in _DESCRIPTIVE_KEYS}
        self._prediction_layers = 0
        self.spare_tensors: list[str] = []
        """Patterns for those that the decoder need not take."""

    def _reading(self, key: str) -> str:
        self._read.add(self._prefix + key)
        return self._prefix + key

    def get(self, key: str, default: object = None) -> object:
        return self._config.get(self._reading(key), default)

    def size(self, key: str, default: int | None = None, layers: Sequence[int] | None = None, **bounds: int) -> int:
        """The key may have one for each layer. They must then agree: all of them, or those of `layers`."""
        name = self._reading(key)
        if not isinstance(self.get(key), list) or key == "block_count":
            return self._config.size(name, default, **bounds)
        sizes = {size for index, size in enumerate(self.per_layer(key)) if layers is None or index in layers}
        if len(sizes) != 1:
            self._config.refuse(name, "one size for layers of one type")
        return self._config.only({name: sizes.pop()}).size(name, default, **bounds)

    def number(self, key: str, default: float | None = None) -> float:
        return self._config.number(self._reading(key), default)

    def number_if_set(self, key: str, default: float | None = None) -> float | None:
        """In GGUF, 0 stands for none."""
        return self.number(key, default) if self.get(key, default) else None

    def per_layer(self, key: str) -> list[int]:
        return self._config.listed(self._reading(key), self.layers + self._prediction_layers, int)[: self.layers]

    def ignore(self, *keys: str) -> None:
        """For keys that make no difference to a text model's results."""
        self._read.update(self._prefix + key for key in keys)

    def skip_prediction_layers(self) -> None:
        """The last blocks may be heads that predict further tokens."""
        blocks = self.layers
        self._prediction_layers = self.size("nextn_predict_layers", 0, least=0, most=blocks - 1)
        self.spare_tensors += [f"blk.{index}.*" for index in range(self.layers, blocks)]

    def require(self, key: str, value: object) -> None:
        self._config.require(**{self._reading(key): value})

    def has_tensor(self, name: str) -> bool:
        return name in self._model.tensors

    @property
    def layers(self) -> int:
        return self.size("block_count", most=_MAX_LAYERS) - self._prediction_layers

    def common(self) -> JsonObject:
        """What every family's config has."""
        embedding = self._model.tensors.get("token_embd.weight")
        if embedding is None:
            raise ModelLoadError(f"{self._model.header.file} has no token_embd.weight, so it is not a whole model.")
        return {
            "vocab_size": self.size("vocab_size", embedding.shape[0]),
            "tie_word_embeddings": not self.has_tensor("output.weight"),
        }

    def experts(self) -> JsonObject:
        return {"num_experts": self.size("expert_count"), "num_experts_per_tok": self.size("expert_used_count")}

    def windows(self, default: int = 0) -> JsonObject:
        """The window, and the layers that have it if the file names them."""
        config: JsonObject = {"sliding_window": self.size("attention.sliding_window", default, least=0) or None}
        key = "attention.sliding_window_pattern"
        pattern = self.get(key)
        if pattern is None:
            return config
        if isinstance(pattern, list):
            slides = self.per_layer(key)
        else:
            period = self.size(key, least=0) or math.inf
            slides = [(index + 1) % period > 0 for index in range(self.layers)]
        return config | {"layer_types": ["sliding_attention" if slide else "full_attention" for slide in slides]}

    def rotary(self, head_dim: int) -> JsonObject:
        turned = self.size("rope.dimension_count", head_dim, most=head_dim)
        return {
            "rope_theta": self.number("rope.freq_base", 10000),
            # Rounded up, since it is multiplied out and then rounded down.
            "partial_rotary_factor": math.nextafter(turned / head_dim, 1),
            "rope_parameters": self._rotary_scaling(),
        }

    def _rotary_scaling(self) -> JsonObject:
        kind = self.get("rope.scaling.type", "linear")
        factor = self.number_if_set("rope.scaling.factor") or self.number_if_set("rope.scale_linear") or 1
        if self.has_tensor("rope_freqs.weight") or self.has_tensor("rope_factors_long.weight") or kind == "longrope":
            if factor != 1:
                self._config.refuse(self._prefix + "rope.scaling.factor", "1 beside a tensor of rotary factors")
            return self._divided_frequencies()
        if kind == "none":
            return {}
        if kind == "linear":
            return {"rope_type": "linear", "factor": factor} if factor != 1 else {}
        if kind != "yarn":
            self._config.refuse(self._prefix + "rope.scaling.type", "none, linear, yarn and longrope")
        yarn = {
            "rope_type": "yarn",
            "factor": factor,
            "original_max_position_embeddings": self.trained_length,
            "beta_fast": self.number_if_set("rope.scaling.yarn_beta_fast"),
            "beta_slow": self.number_if_set("rope.scaling.yarn_beta_slow"),
            "truncate": self._config.flag(self._reading("rope.scaling.yarn_truncate"), True),
            "attention_factor": self.number_if_set("rope.scaling.yarn_attn_factor"),
            "mscale": 1,
            "mscale_all_dim": self.number_if_set("rope.scaling.yarn_log_multiplier"),
        }
        return without_nulls(yarn)

    @property
    def trained_length(self) -> int:
        """The context before the rotary embedding was scaled."""
        return self.size("rope.scaling.original_context_length", self.size("context_length"))

    def _divided_frequencies(self) -> JsonObject:
        """LongRoPE has two divisors for each frequency. Llama 3's scaling is stored as one, for every length."""
        scaling = {"rope_type": "longrope", "attention_factor": self.number("rope.scaling.attn_factor", 1)}
        if self.has_tensor("rope_freqs.weight"):
            divisors = self._divisors("rope_freqs.weight")
            return scaling | {"short_factor": divisors, "long_factor": divisors}
        return scaling | {
            "short_factor": self._divisors("rope_factors_short.weight"),
            "long_factor": self._divisors("rope_factors_long.weight"),
            "original_max_position_embeddings": self.trained_length,
        }

    def _divisors(self, name: str) -> list[float]:
        tensor = self._model.tensors.get(name)
        if tensor and len(tensor.shape) == 1 and tensor.values <= _MAX_HEAD_DIM:
            divisors = read_tensor(tensor).widened()
            if np.all(np.isfinite(divisors) & (divisors > 0)):
                self.spare_tensors.append(name)
                return list(divisors.tolist())
        raise ModelLoadError(f"{self._model.header.file} must have a positive number for each frequency in {name}.")

    def require_all_read(self) -> None:
        """A key that nothing reads means that the model computes something we do not."""
        for key, value in self._settings.items():
            if key in self._read or not key.startswith((self._prefix, *_ARITHMETIC_PREFIXES)):
                continue
            if value != _NEUTRAL_VALUES.get(key.removeprefix(self._prefix)):
                raise ModelLoadError(
                    f"{self._model.header.file} has {shown(key)} = {shown(value)}, which Oddsmith does not implement "
                    "for its architecture. Choose a model from docs/gguf.md."
                )


@dataclass(frozen=True)
class GgufFamily:
    """How llama.cpp stores a family."""

    config: Callable[[GgufKeys], JsonObject]
    """It also supplies what llama.cpp knows of the architecture, and so does not store."""
    interleaved: bool = False
    """Conversion reordered the rows of queries and keys."""
    renamed: Mapping[str, str] = field(default_factory=dict)
    """The tensors that go by another name than in other families."""
