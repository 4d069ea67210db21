"""Gemma 2: a norm on each side of each block, soft caps, and a window in every other layer."""

import math
from dataclasses import replace

from oddsmith.base.json_data import JsonObject
from oddsmith.models.architecture import Architecture
from oddsmith.models.config import ModelConfig
from oddsmith.models.families import llama
from oddsmith.models.gguf_config import GgufFamily, GgufKeys
from oddsmith.models.layers.layer import Layer

DEFAULTS = {
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
_CAPS = {"attn_logit_softcapping": 50, "final_logit_softcapping": 30}


def describe(config: ModelConfig) -> Architecture:
    config.require(architectures=["Gemma2ForCausalLM"])
    config = config.with_defaults(**DEFAULTS, **_CAPS, max_position_embeddings=8192)
    return llama.with_windows(layout(config, head_norms=False), config, lambda index: index % 2 == 0)


def layout(config: ModelConfig, head_norms: bool) -> Architecture:
    config.require(use_bidirectional_attention=False)
    bias = config.flag("attention_bias", False)
    model = llama.layout(config, qkv_bias=bias, out_bias=bias, head_norms=head_norms)
    activation = config.activation("hidden_activation", "gelu_pytorch_tanh")
    scale = 1 / math.sqrt(config.number("query_pre_attn_scalar", 256))
    score_cap, logit_cap = (
        None if config.get(key) is None else config.number(key)
        for key in ("attn_logit_softcapping", "final_logit_softcapping")
    )

    def layer(index: int, plain: Layer) -> Layer:
        at, plain = f"layers.{index}", llama.with_shape(plain, scale=scale, soft_cap=score_cap)
        return replace(
            plain,
            mixer=replace(llama.attention_of(plain), out_norm=f"{at}.post_attention_layernorm"),
            feed_forward_norm=f"{at}.pre_feedforward_layernorm",
            feed_forward=replace(
                llama.mlp_of(plain), activation=activation, out_norm=f"{at}.post_feedforward_layernorm"
            ),
        )

    return replace(
        llama.with_layers(model, layer),
        norms=replace(model.norms, offset=1.0),
        embedding_scale=math.sqrt(model.hidden_size),
        logit_cap=logit_cap,
    )


def gguf_layout(keys: GgufKeys, model_type: str, layers_of_27b: int) -> JsonObject:
    """The scale of the queries is not stored. It follows a head's size, except in the largest model."""
    config = llama.gguf_layout(keys, model_type)
    scalar = config["head_dim"]
    if keys.layers == layers_of_27b:
        scalar = config["hidden_size"] // config["num_attention_heads"]
    return config | {"query_pre_attn_scalar": scalar}


def gguf_config(keys: GgufKeys) -> JsonObject:
    caps = {key: keys.number_if_set(key, default) for key, default in _CAPS.items()}
    return gguf_layout(keys, "gemma2", layers_of_27b=46) | keys.windows(default=4096) | caps


MODEL_TYPES = {"gemma2": describe}
GGUF_ARCHITECTURES = {"gemma2": GgufFamily(gguf_config)}
