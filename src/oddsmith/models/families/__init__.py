"""A file for each family. Its `MODEL_TYPES` gives, for each `model_type`, the function that describes such a model.

Its `GGUF_ARCHITECTURES`, if it has any, says for each `general.architecture` how such a file's keys make a config.
"""

import functools
import importlib
import pkgutil
from collections.abc import Callable
from types import ModuleType

from oddsmith.models.architecture import Architecture
from oddsmith.models.config import ModelConfig
from oddsmith.models.gguf_config import GgufFamily


def _families() -> list[ModuleType]:
    return [importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]


@functools.cache
def model_types() -> dict[str, Callable[[ModelConfig], Architecture]]:
    return {name: function for family in _families() for name, function in family.MODEL_TYPES.items()}


@functools.cache
def gguf_architectures() -> dict[str, GgufFamily]:
    return {
        name: stored for family in _families() for name, stored in getattr(family, "GGUF_ARCHITECTURES", {}).items()
    }


def describe(config: ModelConfig) -> Architecture:
    known = model_types()
    family = known.get(str(config.get("model_type"))) or config.refuse("model_type", ", ".join(known))
    return family(config)
