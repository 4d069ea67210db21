"""Qwen3: each head of the queries and keys is normalised."""

from oddsmith.base.json_data import JsonObject
from oddsmith.models.architecture import Architecture
from oddsmith.models.config import ModelConfig
from oddsmith.models.families import llama, qwen2
from oddsmith.models.gguf_config import GgufFamily, GgufKeys


def describe(config: ModelConfig) -> Architecture:
    config.require(architectures=["Qwen3ForCausalLM"])
    config = qwen2.with_defaults(config.with_defaults(head_dim=128))
    return qwen2.with_late_windows(layout(config), config)


def layout(config: ModelConfig, partial_rotary: bool = False) -> Architecture:
    bias = config.flag("attention_bias", False)
    return llama.layout(config, qkv_bias=bias, out_bias=bias, head_norms=True, partial_rotary=partial_rotary)


def gguf_config(keys: GgufKeys) -> JsonObject:
    return llama.gguf_layout(keys, "qwen3")


MODEL_TYPES = {"qwen3": describe}
GGUF_ARCHITECTURES = {"qwen3": GgufFamily(gguf_config)}
