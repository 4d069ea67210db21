"""Reads an object of config.json, and refuses a value by its whole path."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NoReturn

from oddsmith.base.checks import INT32_MAX, shown
from oddsmith.errors import ModelLoadError


@dataclass(frozen=True)
class Settings:
    """A null counts as a missing key."""

    values: Mapping[str, object]
    path: str = ""

    def names(self) -> list[str]:
        return [name for name in self.values if self.has(name)]

    def has(self, name: str) -> bool:
        return self.values.get(name) is not None

    def is_on(self, name: str) -> bool:
        return bool(self.values.get(name))

    def spelling(self, *names: str) -> str:
        """For a key that has several names: the first that is in use."""
        return next(filter(self.has, names), names[0])

    def refuse(self, name: str, supported: str) -> NoReturn:
        raise ModelLoadError(
            f"config.json has {self._path_to(name)} = {shown(self.values.get(name))}, but Oddsmith supports only "
            f"{supported}. Choose the original model, a GGUF file, or a format from docs/quantized-safetensors.md."
        )

    def require_off(self, *names: str) -> None:
        for name in filter(self.is_on, names):
            self.refuse(name, "checkpoints without it")

    def section(self, name: str) -> "Settings":
        values = self._value(name, {})
        if not isinstance(values, Mapping):
            self.refuse(name, "an object there")
        return Settings(values, self._path_to(name))

    def with_defaults(self, defaults: "Settings") -> "Settings":
        return Settings({**defaults.values, **self.values}, self.path)

    def word(self, name: str, choices: Collection[str], default: str | None = None) -> str:
        word = str(self._value(name, default)).lower()
        if word not in choices:
            self.refuse(name, ", ".join(choices))
        return word

    def integer(self, name: str, *choices: int) -> int:
        value = self.values.get(name)
        if type(value) is not int or value not in choices:
            self.refuse(name, " or ".join(map(str, choices)))
        return value

    def boolean(self, name: str, default: bool) -> bool:
        value = self._value(name, default)
        return value if isinstance(value, bool) else self.refuse(name, "true or false")

    def group_size(self, name: str) -> int | None:
        """None stands for whole rows."""
        value = self.values.get(name)
        if value == -1:
            return None
        return self._size(name, value, "a positive integer, or -1 for whole rows")

    def block(self, name: str) -> tuple[int, int]:
        sides, supported = self.values.get(name), "two positive integers"
        if not isinstance(sides, list | tuple) or len(sides) != 2:
            self.refuse(name, supported)
        return self._size(name, sides[0], supported), self._size(name, sides[1], supported)

    def _size(self, name: str, value: object, supported: str) -> int:
        if type(value) is not int or not 0 < value <= INT32_MAX:
            self.refuse(name, supported)
        return value

    def _value(self, name: str, default: object) -> object:
        return self.values[name] if self.has(name) else default

    def _path_to(self, name: str) -> str:
        step = name if str(name).isidentifier() else shown(name)
        return f"{self.path}.{step}" if self.path else step
