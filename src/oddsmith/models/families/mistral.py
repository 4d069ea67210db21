"""Mistral: Llama with a sliding window. Ministral has it only in the layers that `layer_types` names."""

from oddsmith.base.json_data import JsonObject
from oddsmith.models.architecture import Architecture
from oddsmith.models.config import ModelConfig
from oddsmith.models.families import llama
from oddsmith.models.gguf_config import GgufFamily, GgufKeys


def describe(config: ModelConfig) -> Architecture:
    if config.get("architectures") != ["MinistralForCausalLM"]:
        config.require(architectures=["MistralForCausalLM"])
    config = config.with_defaults(num_key_value_heads=8, max_position_embeddings=131072, sliding_window=4096)
    return llama.with_windows(llama.layout(config), config, lambda index: True)


def gguf_config(keys: GgufKeys) -> JsonObject:
    return llama.gguf_layout(keys, "mistral") | keys.windows()


MODEL_TYPES = {"mistral": describe, "ministral": describe}
GGUF_ARCHITECTURES = {"mistral3": GgufFamily(gguf_config, interleaved=True)}
