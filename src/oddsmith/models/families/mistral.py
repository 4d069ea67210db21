"""Mistral: Llama with a sliding window. Ministral has it only in the layers that `layer_types` names.

Ministral 3 has none, and its queries grow a little at each multiple of the context that it was first trained on.
"""

from oddsmith.base.json_data import JsonObject
from oddsmith.models.architecture import Architecture
from oddsmith.models.config import ModelConfig
from oddsmith.models.families import llama
from oddsmith.models.gguf_config import GgufFamily, GgufKeys
from oddsmith.models.rotary import scaling_key
from oddsmith.models.wrappers import wrapped


def describe(config: ModelConfig) -> Architecture:
    config.require_class("MistralForCausalLM", "MinistralForCausalLM")
    config = config.with_defaults(num_key_value_heads=8, max_position_embeddings=131072, sliding_window=4096)
    return llama.with_windows(llama.layout(config), config, lambda index: True)


def describe_3(config: ModelConfig) -> Architecture:
    config.require(architectures=["Ministral3ForCausalLM"])
    config = config.with_defaults(
        num_key_value_heads=8, head_dim=128, max_position_embeddings=262144, rms_norm_eps=1e-5
    )
    rope = config.only(config.section(scaling_key(config)))
    model = llama.with_windows(llama.layout(config), config)
    if rope.get("llama_4_scaling_beta") == 0:
        return model
    growth = rope.number("llama_4_scaling_beta"), rope.size("original_max_position_embeddings")
    return llama.with_layers(model, lambda index, layer: llama.with_shape(layer, query_growth=growth))


def _describe_either(config: ModelConfig) -> Architecture:
    """One wrapper serves Mistral Small and Ministral 3."""
    if config.get("model_type") == "ministral3":
        return describe_3(config)
    config.require(model_type="mistral")
    return describe(config)


def gguf_config(keys: GgufKeys) -> JsonObject:
    config = llama.gguf_layout(keys, "mistral") | keys.windows()
    if beta := keys.number_if_set("attention.temperature_scale"):
        growth = {"llama_4_scaling_beta": beta, "original_max_position_embeddings": keys.trained_length}
        return config | {"model_type": "ministral3", "rope_parameters": config["rope_parameters"] | growth}
    return config


MODEL_TYPES = {
    "mistral": describe,
    "ministral": describe,
    "ministral3": describe_3,
    "mistral3": wrapped(_describe_either, "Mistral3ForConditionalGeneration"),
}
GGUF_ARCHITECTURES = {"mistral3": GgufFamily(gguf_config, interleaved=True)}
