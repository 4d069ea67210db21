"""Mistral: Llama with a sliding window. Ministral has it only in the layers that `layer_types` names."""

from oddsmith.models.architecture import Architecture
from oddsmith.models.config import ModelConfig
from oddsmith.models.families import llama


def describe(config: ModelConfig) -> Architecture:
    if config.get("architectures") != ["MinistralForCausalLM"]:
        config.require(architectures=["MistralForCausalLM"])
    config = config.with_defaults(num_key_value_heads=8, max_position_embeddings=131072, sliding_window=4096)
    return llama.with_windows(llama.layout(config), config, lambda index: True)


MODEL_TYPES = {"mistral": describe, "ministral": describe}
