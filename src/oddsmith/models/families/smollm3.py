"""SmolLM3: Llama, with no rotary embedding in some layers."""

from oddsmith.base.json_data import JsonObject
from oddsmith.models.architecture import Architecture
from oddsmith.models.config import ModelConfig
from oddsmith.models.families import llama
from oddsmith.models.gguf_config import GgufFamily, GgufKeys
from oddsmith.models.layers.layer import Layer


def describe(config: ModelConfig) -> Architecture:
    config.require(architectures=["SmolLM3ForCausalLM"])
    config = config.with_defaults(
        num_key_value_heads=4, max_position_embeddings=32768, rope_theta=2e6, tie_word_embeddings=True
    )
    bias = config.flag("attention_bias", False)
    model = llama.layout(config, qkv_bias=bias, out_bias=bias, mlp_bias=config.flag("mlp_bias", False))
    count, interval = len(model.layers), config.size("no_rope_layer_interval", 4)
    # Despite its name, the list has a 1 for each layer that does rotate.
    rotates = config.get("no_rope_layers") and config.listed("no_rope_layers", count, int)
    rotates = rotates or [(index + 1) % interval for index in range(count)]

    def layer(index: int, plain: Layer) -> Layer:
        return plain if rotates[index] else llama.with_shape(plain, rotary_frequencies=())

    slides = config.flag("use_sliding_window", False)
    return llama.with_windows(llama.with_layers(model, layer), config, lambda index: slides and not rotates[index])


def gguf_config(keys: GgufKeys) -> JsonObject:
    config = llama.gguf_layout(keys, "smollm3")
    if keys.get("attention.rope_pattern") is not None:
        config["no_rope_layers"] = keys.per_layer("attention.rope_pattern")
    return config


MODEL_TYPES = {"smollm3": describe}
GGUF_ARCHITECTURES = {"smollm3": GgufFamily(gguf_config, interleaved=True)}
