"""Reads config.json, refusing what it cannot honour."""

import math
from collections.abc import Mapping
from typing import Any, NoReturn

from oddsmith.backends.interface import Activation
from oddsmith.base.checks import shown
from oddsmith.base.json_data import JsonObject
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
    """A missing key takes the default that Transformers gives it, which the family supplies."""

    def __init__(
        self, values: Mapping[str, object], wanted_length: int | None = None, origin: str = "config.json"
    ) -> None:
        self._values, self._origin = values, origin
        self.wanted_length = wanted_length
        """The user's max_model_len."""

    def only(self, values: Mapping[str, object]) -> "ModelConfig":
        return ModelConfig(values, self.wanted_length, self._origin)

    def over(self, values: Mapping[str, object]) -> "ModelConfig":
        return self.only({**self._values, **values})

    def with_defaults(self, **defaults: object) -> "ModelConfig":
        """A key that is null stays so: for a window or a cap, that means none."""
        return self.only({**defaults, **self._values})

    def get(self, key: str, default: object = None) -> Any:
        value = self._values.get(key)
        return default if value is None else value

    def refuse(self, key: str, supported: str) -> NoReturn:
        raise ModelLoadError(
            f"{self._origin} has {key} = {shown(self.get(key))}, but Oddsmith supports only {supported}. "
            "Mend the file, or choose a model from docs/models.md."
        )

    def size(self, key: str, default: int | None = None, most: int = _MAX_SIZE, least: int = 1) -> int:
        value = self.get(key, default)
        if type(value) is not int or not least <= value <= most:
            self.refuse(key, f"integers from {least} to {most}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            self.refuse(key, "positive numbers")
        return float(value)

    def flag(self, key: str, default: bool) -> bool:
        value = self.get(key, default)
        if not isinstance(value, bool):
            self.refuse(key, "true or false")
        return value

    def require(self, **supported: object) -> None:
        """For keys that change the arithmetic: each may be absent or have the given value."""
        for key, value in supported.items():
            if self.get(key, value) != value:
                self.refuse(key, "models without it" if value is None else shown(value))

    def require_class(self, *names: str) -> None:
        """Any other has another head on the model."""
        if self.get("architectures", [names[0]]) not in [[name] for name in names]:
            self.refuse("architectures", shown([names[0]]))

    def activation(self, key: str, default: str) -> Activation:
        return _ACTIVATIONS.get(str(self.get(key, default))) or self.refuse(key, ", ".join(_ACTIVATIONS))

    def section(self, key: str) -> JsonObject:
        value = self.get(key, {})
        return value if isinstance(value, dict) else self.refuse(key, "objects")

    def listed(self, key: str, length: int | None, kind: type | tuple[type, ...]) -> list[Any]:
        values = self.get(key, [])
        fits = isinstance(values, list) and length in (None, len(values))
        if not fits or not all(isinstance(value, kind) for value in values):
            self.refuse(key, f"lists of {length or 'any number of'} {'strings' if kind is str else 'numbers'}")
        return list(values)
