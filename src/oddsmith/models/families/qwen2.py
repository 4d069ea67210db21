"""Qwen2 and Qwen2.5: Llama with biases on queries, keys and values."""

from oddsmith.base.json_data import JsonObject
from oddsmith.models.architecture import Architecture
from oddsmith.models.config import ModelConfig
from oddsmith.models.families import llama
from oddsmith.models.gguf_config import GgufFamily, GgufKeys


def describe(config: ModelConfig) -> Architecture:
    config.require(architectures=["Qwen2ForCausalLM"])
    config = with_defaults(config)
    return with_late_windows(llama.layout(config, qkv_bias=True), config)


def with_defaults(config: ModelConfig) -> ModelConfig:
    """`sliding_window` counts only if it is switched on."""
    config = config.with_defaults(num_key_value_heads=32, max_position_embeddings=32768, sliding_window=4096)
    return config if config.flag("use_sliding_window", False) else config.over({"sliding_window": None})


def with_late_windows(model: Architecture, config: ModelConfig) -> Architecture:
    first = config.size("max_window_layers", 28, least=0)
    return llama.with_windows(model, config, lambda index: index >= first)


def gguf_config(keys: GgufKeys) -> JsonObject:
    return llama.gguf_layout(keys, "qwen2")


MODEL_TYPES = {"qwen2": describe}
GGUF_ARCHITECTURES = {"qwen2": GgufFamily(gguf_config)}
