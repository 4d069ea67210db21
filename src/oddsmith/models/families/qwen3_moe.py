"""Qwen3 with mixtures of experts."""

from dataclasses import replace

from oddsmith.base.json_data import JsonObject
from oddsmith.models.architecture import Architecture
from oddsmith.models.config import ModelConfig
from oddsmith.models.families import llama, qwen2, qwen3
from oddsmith.models.gguf_config import GgufFamily, GgufKeys
from oddsmith.models.layers.feed_forward import MixtureOfExperts
from oddsmith.models.layers.layer import Layer
from oddsmith.models.layers.parts import Projection

# Describing each takes time and memory, before any tensor shows whether it exists. The largest Qwen3 has 12,032.
_MAX_EXPERTS = 1 << 16


def describe(config: ModelConfig) -> Architecture:
    config.require(architectures=["Qwen3MoeForCausalLM"])
    config = qwen2.with_defaults(config.with_defaults(num_key_value_heads=4))
    model = llama.with_windows(qwen3.layout(config), config)
    # Transformers 5 writes the second name.
    count = config.size("num_experts", config.size("num_local_experts", 128), most=4096)
    if count * len(model.layers) > _MAX_EXPERTS:
        config.refuse("num_hidden_layers", f"models with up to {_MAX_EXPERTS} experts in all")
    chosen, normalized = config.size("num_experts_per_tok", 8, most=count), config.flag("norm_topk_prob", False)
    hidden, inner = model.hidden_size, config.size("moe_intermediate_size", 768)
    step, dense = config.size("decoder_sparse_step", 1), config.listed("mlp_only_layers", None, int)

    def layer(index: int, plain: Layer) -> Layer:
        if index in dense or (index + 1) % step:
            return plain
        at, activation = f"layers.{index}.mlp", llama.mlp_of(plain).activation
        experts = [llama.gated_mlp(f"{at}.experts.{number}", hidden, inner, activation) for number in range(count)]
        router = Projection({f"{at}.gate": count}, hidden)
        return replace(plain, feed_forward=MixtureOfExperts(router, experts, chosen, normalized))

    return llama.with_layers(model, layer)


def gguf_config(keys: GgufKeys) -> JsonObject:
    return llama.gguf_layout(keys, "qwen3_moe") | {
        "num_experts": keys.size("expert_count"),
        "num_experts_per_tok": keys.size("expert_used_count"),
        "moe_intermediate_size": keys.size("expert_feed_forward_length"),
        "norm_topk_prob": True,
    }


MODEL_TYPES = {"qwen3_moe": describe}
GGUF_ARCHITECTURES = {"qwen3moe": GgufFamily(gguf_config)}
