"""Gemma 3's text model: normalised heads, and mostly windowed layers with a rotary embedding of their own."""

from oddsmith.base.json_data import JsonObject
from oddsmith.models.architecture import Architecture
from oddsmith.models.config import ModelConfig
from oddsmith.models.families import gemma2, llama
from oddsmith.models.gguf_config import GgufFamily, GgufKeys
from oddsmith.models.rotary import for_layer_types
from oddsmith.models.wrappers import wrapped


def describe(config: ModelConfig) -> Architecture:
    config.require(architectures=["Gemma3ForCausalLM"], attn_logit_softcapping=None)
    config = config.with_defaults(**gemma2.DEFAULTS, vocab_size=262208, max_position_embeddings=131072)
    config.size("sliding_window")
    period = config.size("sliding_window_pattern", 6)
    thetas = {"rope_theta": config.get("rope_theta", 1e6)}, {"rope_theta": config.get("rope_local_base_freq", 1e4)}
    full, sliding = (gemma2.layout(own, head_norms=True) for own in for_layer_types(config, *thetas))
    return llama.with_sliding_layers(full, sliding, config, lambda index: (index + 1) % period > 0)


def gguf_config(keys: GgufKeys) -> JsonObject:
    config = gemma2.gguf_layout(keys, "gemma3_text", layers_of_27b=62) | keys.windows()
    if config["sliding_window"] is None:
        config |= {"sliding_window": config["max_position_embeddings"], "layer_types": ["full_attention"] * keys.layers}
    return config | {
        "rope_parameters": {"full_attention": config["rope_parameters"]},
        "rope_local_base_freq": keys.number("rope.freq_base_swa", 1e4),
        "final_logit_softcapping": keys.number_if_set("final_logit_softcapping"),
    }


MODEL_TYPES = {"gemma3_text": describe, "gemma3": wrapped(describe, "Gemma3ForConditionalGeneration")}
GGUF_ARCHITECTURES = {"gemma3": GgufFamily(gguf_config)}
