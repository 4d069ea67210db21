"""Gemma 3's text model: normalised heads, and mostly windowed layers with a rotary embedding of their own."""

from dataclasses import replace

from oddsmith.base.json_data import JsonObject
from oddsmith.models.architecture import Architecture
from oddsmith.models.config import ModelConfig
from oddsmith.models.families import gemma2, llama
from oddsmith.models.gguf_config import GgufFamily, GgufKeys
from oddsmith.models.layers.layer import Layer
from oddsmith.models.rotary import rotary_embedding


def describe(config: ModelConfig) -> Architecture:
    config.require(architectures=["Gemma3ForCausalLM"], attn_logit_softcapping=None)
    config = config.with_defaults(**gemma2.DEFAULTS, vocab_size=262208, max_position_embeddings=131072)
    # Transformers 5 has settings for each kind of layer. In 4, rope_scaling is for the global ones alone.
    kinds = config.only(config.section("rope_parameters"))
    wide = {
        "rope_theta": config.get("rope_theta", 1e6),
        **kinds.section("full_attention"),
        **config.section("rope_scaling"),
    }
    local = {"rope_theta": config.get("rope_local_base_freq", 1e4), **kinds.section("sliding_attention")}
    model = gemma2.layout(config.over({"rope_scaling": wide}), head_norms=True)
    rotary = rotary_embedding(config.over({"rope_scaling": local}), llama.attention_of(model.layers[0]).shape.head_dim)

    def layer(index: int, plain: Layer) -> Layer:
        if not llama.attention_of(plain).shape.window:
            return plain
        return llama.with_shape(plain, rotary_frequencies=rotary.frequencies, rotary_scale=rotary.scale)

    config.size("sliding_window")
    period = config.size("sliding_window_pattern", 6)
    return llama.with_layers(llama.with_windows(model, config, lambda index: (index + 1) % period > 0), layer)


def describe_text_of(config: ModelConfig) -> Architecture:
    """The larger sizes come with a vision tower, which is left unread."""
    config.require(architectures=["Gemma3ForConditionalGeneration"])
    model = describe(config.only(config.section("text_config")))
    unused = (*model.unused, "vision_tower.*", "multi_modal_projector.*")
    return replace(model, prefixes=("model.", "language_model.", "model."), unused=unused)


def gguf_config(keys: GgufKeys) -> JsonObject:
    config = gemma2.gguf_layout(keys, "gemma3_text", layers_of_27b=62) | keys.windows()
    if config["sliding_window"] is None:
        config |= {"sliding_window": config["max_position_embeddings"], "layer_types": ["full_attention"] * keys.layers}
    return config | {
        "rope_parameters": {"full_attention": config["rope_parameters"]},
        "rope_local_base_freq": keys.number("rope.freq_base_swa", 1e4),
        "final_logit_softcapping": keys.number_if_set("final_logit_softcapping"),
    }


MODEL_TYPES = {"gemma3_text": describe, "gemma3": describe_text_of}
GGUF_ARCHITECTURES = {"gemma3": GgufFamily(gguf_config)}
