"""Qwen3: each head of the queries and keys is normalised."""

from oddsmith.models.architecture import Architecture
from oddsmith.models.config import ModelConfig
from oddsmith.models.families import llama, qwen2


def describe(config: ModelConfig) -> Architecture:
    config.require(architectures=["Qwen3ForCausalLM"])
    config = qwen2.with_defaults(config.with_defaults(head_dim=128))
    return qwen2.with_late_windows(layout(config), config)


def layout(config: ModelConfig) -> Architecture:
    bias = config.flag("attention_bias", False)
    return llama.layout(config, qkv_bias=bias, out_bias=bias, head_norms=True)


MODEL_TYPES = {"qwen3": describe}
