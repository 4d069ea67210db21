"""Finds the family of a config. Each family's file is named after its `model_type`."""

from oddsmith.models import gpt2, llama
from oddsmith.models.architecture import Architecture
from oddsmith.models.config import ModelConfig

_FAMILIES = {"gpt2": gpt2.describe, "llama": llama.describe}


def describe(config: ModelConfig) -> Architecture:
    family = _FAMILIES.get(str(config.get("model_type"))) or config.refuse("model_type", ", ".join(_FAMILIES))
    config.require(quantization_config=None, is_causal=True)
    return family(config)
