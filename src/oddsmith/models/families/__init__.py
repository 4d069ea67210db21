"""A file for each family. Its `MODEL_TYPES` gives, for each `model_type`, the function that describes such a model."""

import functools
import importlib
import pkgutil
from collections.abc import Callable

from oddsmith.models.architecture import Architecture
from oddsmith.models.config import ModelConfig


@functools.cache
def model_types() -> dict[str, Callable[[ModelConfig], Architecture]]:
    families = [importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
    return {name: function for family in families for name, function in family.MODEL_TYPES.items()}


def describe(config: ModelConfig) -> Architecture:
    known = model_types()
    family = known.get(str(config.get("model_type"))) or config.refuse("model_type", ", ".join(known))
    return family(config)
