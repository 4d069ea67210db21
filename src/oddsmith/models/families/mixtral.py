"""Mixtral: Mistral with a mixture of experts in each layer. GGUF stores it as Llama."""

from dataclasses import replace

from oddsmith.models.architecture import Architecture
from oddsmith.models.config import ModelConfig
from oddsmith.models.families import llama
from oddsmith.models.layers.layer import Layer


def describe(config: ModelConfig) -> Architecture:
    config.require(architectures=["MixtralForCausalLM"])
    config = config.with_defaults(
        num_key_value_heads=8,
        max_position_embeddings=131072,
        rms_norm_eps=1e-5,
        rope_theta=1e6,
        num_local_experts=8,
        num_experts_per_tok=2,
    )
    model = llama.with_windows(llama.layout(config), config)
    hidden, inner = model.hidden_size, config.size("intermediate_size")

    def layer(index: int, plain: Layer) -> Layer:
        at, activation = f"layers.{index}.block_sparse_moe", llama.mlp_of(plain).activation
        experts = llama.mixture(config, at, lambda own: llama.numbered_mlp(own, hidden, inner, activation))
        return replace(plain, feed_forward=experts)

    renamed = ((".mlp.", ".block_sparse_moe."), *llama.NUMBERED_EXPERTS)
    return replace(llama.with_layers(model, layer), renamed=renamed)


MODEL_TYPES = {"mixtral": describe}
