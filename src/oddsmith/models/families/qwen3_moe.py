"""Qwen3 with mixtures of experts."""

from dataclasses import replace

from oddsmith.base.json_data import JsonObject
from oddsmith.models.architecture import Architecture
from oddsmith.models.config import ModelConfig
from oddsmith.models.families import llama, qwen2, qwen3
from oddsmith.models.gguf_config import GgufFamily, GgufKeys
from oddsmith.models.layers.layer import Layer


def describe(config: ModelConfig) -> Architecture:
    config.require(architectures=["Qwen3MoeForCausalLM"])
    config = qwen2.with_defaults(
        config.with_defaults(num_key_value_heads=4, num_local_experts=128, num_experts_per_tok=8)
    )
    model = llama.with_windows(qwen3.layout(config), config)
    hidden, inner = model.hidden_size, config.size("moe_intermediate_size", 768)
    step, dense = config.size("decoder_sparse_step", 1), config.listed("mlp_only_layers", None, int)

    def layer(index: int, plain: Layer) -> Layer:
        if index in dense or (index + 1) % step:
            return plain
        at, activation = f"layers.{index}.mlp", llama.mlp_of(plain).activation
        mixture = llama.mixture(config, at, lambda own: llama.gated_mlp(own, hidden, inner, activation))
        return replace(plain, feed_forward=replace(mixture, normalized=config.flag("norm_topk_prob", False)))

    return llama.with_layers(model, layer)


def gguf_config(keys: GgufKeys) -> JsonObject:
    config = llama.gguf_layout(keys, "qwen3_moe") | keys.experts()
    return config | {"moe_intermediate_size": keys.size("expert_feed_forward_length"), "norm_topk_prob": True}


MODEL_TYPES = {"qwen3_moe": describe}
GGUF_ARCHITECTURES = {"qwen3moe": GgufFamily(gguf_config)}
