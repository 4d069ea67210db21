"""Mistral: Llama with a sliding window."""

from oddsmith.models.architecture import Architecture
from oddsmith.models.config import ModelConfig
from oddsmith.models.families import llama


def describe(config: ModelConfig) -> Architecture:
    config.require(architectures=["MistralForCausalLM"])
    config = config.with_defaults(num_key_value_heads=8, max_position_embeddings=131072, sliding_window=4096)
    return llama.with_windows(llama.layout(config), config)


MODEL_TYPES = {"mistral": describe}
