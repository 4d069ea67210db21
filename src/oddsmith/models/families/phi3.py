"""Phi-3 and Phi-4: Llama, with projections stored already joined."""

from dataclasses import replace

from oddsmith.base.json_data import JsonObject
from oddsmith.models.architecture import Architecture
from oddsmith.models.config import ModelConfig
from oddsmith.models.families import llama
from oddsmith.models.gguf_config import GgufFamily, GgufKeys
from oddsmith.models.layers.layer import Layer
from oddsmith.models.layers.parts import Projection
from oddsmith.models.rotary import scaling_key


def describe(config: ModelConfig) -> Architecture:
    config.require(architectures=["Phi3ForCausalLM"], attention_bias=False, mlp_bias=False, lm_head_bias=False)
    config = config.with_defaults(
        max_position_embeddings=4096, original_max_position_embeddings=4096, rms_norm_eps=1e-5
    )
    scaling = config.section(key := scaling_key(config))
    if scaling.get("rope_type", scaling.get("type")) in ("su", "yarn"):  # What early checkpoints called it.
        config = config.over({key: {**scaling, "rope_type": "longrope"}})

    def joined(name: str, parts: Projection) -> Projection:
        return Projection({name: parts.outputs}, parts.inputs)

    def layer(index: int, plain: Layer) -> Layer:
        at, attention, mlp = f"layers.{index}", llama.attention_of(plain), llama.mlp_of(plain)
        return replace(
            plain,
            mixer=replace(attention, qkv=joined(f"{at}.self_attn.qkv_proj", attention.qkv)),
            feed_forward=replace(mlp, inner=joined(f"{at}.mlp.gate_up_proj", mlp.inner)),
        )

    return llama.with_windows(llama.with_layers(llama.layout(config, partial_rotary=True), layer), config)


def gguf_config(keys: GgufKeys) -> JsonObject:
    return llama.gguf_layout(keys, "phi3") | keys.windows() | {"original_max_position_embeddings": keys.trained_length}


MODEL_TYPES = {"phi3": describe}
GGUF_ARCHITECTURES = {"phi3": GgufFamily(gguf_config)}
