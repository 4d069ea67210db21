"""Granite's dense models: Llama, with a multiplier on the embedding, the scores, each branch and the logits."""

import math
from dataclasses import replace

from oddsmith.base.json_data import JsonObject
from oddsmith.models.architecture import Architecture
from oddsmith.models.config import ModelConfig
from oddsmith.models.families import llama
from oddsmith.models.gguf_config import GgufFamily, GgufKeys
from oddsmith.models.layers.layer import Layer
from oddsmith.models.layers.parts import Projection

_MULTIPLIERS = {
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}
_MAMBA_KEYS = ("conv_kernel", "state_size", "group_count", "inner_size", "time_step_rank")


def describe(config: ModelConfig) -> Architecture:
    config.require(architectures=["GraniteForCausalLM"])
    model = _layout(config, config.flag("mlp_bias", False))
    return llama.with_layers(model, _trained_as_hybrid) if config.flag("converted_from_hybrid", False) else model


def _trained_as_hybrid(index: int, layer: Layer) -> Layer:
    """Its adapters know the hybrid kind's names."""
    mlp, at = llama.mlp_of(layer), f"layers.{index}.shared_mlp"
    inner = replace(mlp.inner, trained_as={f"{at}.input_linear": mlp.inner.outputs})
    out = replace(mlp.out, trained_as={f"{at}.output_linear": mlp.out.outputs})
    return replace(layer, feed_forward=replace(mlp, inner=inner, out=out))


def _layout(config: ModelConfig, mlp_bias: bool) -> Architecture:
    config, bias = config.with_defaults(max_position_embeddings=2048), config.flag("attention_bias", False)
    model = llama.layout(config, qkv_bias=bias, out_bias=bias, mlp_bias=mlp_bias)
    scale = config.number("attention_multiplier", 1)
    return replace(
        llama.with_layers(model, lambda index, layer: llama.with_shape(layer, scale=scale)),
        embedding_scale=config.number("embedding_multiplier", 1),
        branch_scale=config.number("residual_multiplier", 1),
        logit_scale=1 / config.number("logits_scaling", 1),
    )


def describe_dense_hybrid(config: ModelConfig) -> Architecture:
    """Granite 4.0's dense models are written as hybrids that have no Mamba layers and no experts."""
    config.require(architectures=["GraniteMoeHybridForCausalLM"])
    config = config.with_defaults(num_local_experts=8)
    llama.layer_types(config, ("attention", "full_attention"))
    config.require(num_local_experts=0)
    model = _layout(config, mlp_bias=False)
    hidden, inner = model.hidden_size, config.size("shared_intermediate_size", 1024)

    def layer(index: int, plain: Layer) -> Layer:
        at = f"layers.{index}.shared_mlp"
        mlp = replace(
            llama.mlp_of(plain),
            inner=Projection({f"{at}.input_linear": 2 * inner}, hidden),
            out=Projection({f"{at}.output_linear": hidden}, inner),
        )
        if config.get("position_embedding_type") != "rope":
            plain = llama.with_shape(plain, rotary_frequencies=())
        return replace(plain, feed_forward=mlp)

    return llama.with_layers(model, layer)


def gguf_config(keys: GgufKeys) -> JsonObject:
    config = llama.gguf_layout(keys, "granite")
    keys.require("rope.scaling.finetuned", True)  # For Granite, this says whether there is a rotary embedding.
    # A file made from the hybrid kind of config has its unused settings too.
    keys.ignore("expert_shared_feed_forward_length", *(f"ssm.{key}" for key in _MAMBA_KEYS))
    config["converted_from_hybrid"] = keys.get("ssm.conv_kernel") is not None
    config["attention_multiplier"] = keys.number_if_set("attention.scale") or 1 / math.sqrt(config["head_dim"])
    return config | {name: keys.number_if_set(key) for name, key in _MULTIPLIERS.items()}


MODEL_TYPES = {"granite": describe, "granitemoehybrid": describe_dense_hybrid}
GGUF_ARCHITECTURES = {"granite": GgufFamily(gguf_config, interleaved=True)}
