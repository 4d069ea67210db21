"""OLMo 2 and 3: a norm after each block and none before, and norms over all queries and all keys."""

from dataclasses import replace

from oddsmith.base.json_data import JsonObject
from oddsmith.models.architecture import Architecture
from oddsmith.models.config import ModelConfig
from oddsmith.models.families import llama
from oddsmith.models.gguf_config import GgufFamily, GgufKeys
from oddsmith.models.layers.layer import Layer
from oddsmith.models.rotary import for_layer_types


def describe_2(config: ModelConfig) -> Architecture:
    config.require(architectures=["Olmo2ForCausalLM"], sliding_window=None)
    return _layout(config)


def describe_3(config: ModelConfig) -> Architecture:
    config.require(architectures=["Olmo3ForCausalLM"])
    config, theta = config.with_defaults(sliding_window=4096), {"rope_theta": config.get("rope_theta", 5e5)}
    full, sliding = map(_layout, for_layer_types(config, theta, theta))
    return llama.with_sliding_layers(full, sliding, config, lambda index: (index + 1) % 4 > 0)


def _layout(config: ModelConfig) -> Architecture:
    config = config.with_defaults(max_position_embeddings=2048, rms_norm_eps=1e-5)
    bias = config.flag("attention_bias", False)

    def layer(index: int, plain: Layer) -> Layer:
        at, attention = f"layers.{index}", llama.attention_of(plain)
        return Layer(
            mixer_norm=None,
            mixer=replace(attention, norms_span_heads=True, out_norm=f"{at}.post_attention_layernorm"),
            feed_forward_norm=None,
            feed_forward=replace(llama.mlp_of(plain), out_norm=f"{at}.post_feedforward_layernorm"),
        )

    return llama.with_layers(llama.layout(config, qkv_bias=bias, out_bias=bias, head_norms=True), layer)


def gguf_config(keys: GgufKeys) -> JsonObject:
    windows = keys.windows()
    if windows["sliding_window"] is None:
        return llama.gguf_layout(keys, "olmo2")
    config = llama.gguf_layout(keys, "olmo3") | windows
    sliding = {"rope_theta": keys.number("rope.freq_base_swa", config["rope_theta"])}
    return config | {"rope_parameters": {"full_attention": config["rope_parameters"], "sliding_attention": sliding}}


MODEL_TYPES = {"olmo2": describe_2, "olmo3": describe_3}
GGUF_ARCHITECTURES = {"olmo2": GgufFamily(gguf_config)}
