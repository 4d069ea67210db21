"""Reads config.json, refusing what it cannot honour."""

import math
from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np

from oddsmith._checks import shown
from oddsmith.backends.ops import Activation
from oddsmith.errors import ModelLoadError

_ACTIVATIONS: dict[str, Activation] = {
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
_MAX_SIZE = 1 << 24


class ModelConfig:
    """A missing or null key takes the default that Transformers gives it, which the caller supplies."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = values

    def get(self, key: str, default: Any = None) -> Any:
        value = self._values.get(key)
        return default if value is None else value

    def refuse(self, key: str, supported: str) -> NoReturn:
        raise ModelLoadError(
            f"config.json has {key} = {shown(self.get(key))}, but Oddsmith supports only {supported}. "
            "Mend the file, or choose a model from docs/models.md."
        )

    def size(self, key: str, default: int | None = None, most: int = _MAX_SIZE) -> int:
        value = self.get(key, default)
        if type(value) is not int or not 0 < value <= most:
            self.refuse(key, f"integers from 1 to {most}")
        return value

    def number(self, key: str, default: float) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            self.refuse(key, "positive numbers")
        return float(value)

    def flag(self, key: str, default: bool) -> bool:
        value = self.get(key, default)
        if not isinstance(value, bool):
            self.refuse(key, "true or false")
        return value

    def require(self, **supported: Any) -> None:
        """For keys that change the arithmetic: each may be absent or have the given value."""
        for key, value in supported.items():
            if self.get(key, value) != value:
                self.refuse(key, "models without it" if value is None else shown(value))

    def activation(self, key: str, default: str) -> Activation:
        return _ACTIVATIONS.get(str(self.get(key, default))) or self.refuse(key, ", ".join(_ACTIVATIONS))

    def rotary_frequencies(self, head_dim: int) -> tuple[float, ...]:
        # Transformers 4 writes rope_scaling and rope_theta; 5 puts both in rope_parameters.
        key = "rope_scaling" if self.get("rope_scaling") else "rope_parameters"
        settings = self.get(key, {})
        if not isinstance(settings, dict) or settings.get("rope_type", settings.get("type")) not in (None, "default"):
            self.refuse(key, "rotary embedding without scaling")
        if head_dim % 2:
            self.refuse("head_dim", "even sizes")
        rotary = ModelConfig({**self._values, **settings})
        rotary.require(partial_rotary_factor=1, rope_interleaved=False)
        # Rounded to float32 at the steps where Transformers does, since positions multiply any difference.
        exponents = np.arange(0, head_dim, 2, dtype=np.float32) / np.float32(head_dim)
        periods = (rotary.number("rope_theta", 10000.0) ** exponents.astype(np.float64)).astype(np.float32)
        return tuple((1 / periods).tolist())
