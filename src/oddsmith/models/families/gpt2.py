"""GPT-2."""

import math

from oddsmith.backends.interface import AttentionShape
from oddsmith.base.json_data import JsonObject
from oddsmith.models.architecture import Architecture
from oddsmith.models.config import ModelConfig
from oddsmith.models.gguf_config import GgufFamily, GgufKeys
from oddsmith.models.layers.attention import SelfAttention
from oddsmith.models.layers.feed_forward import Mlp
from oddsmith.models.layers.layer import Layer
from oddsmith.models.layers.parts import NormKind, Projection


def describe(config: ModelConfig) -> Architecture:
    config.require(architectures=["GPT2LMHeadModel"], scale_attn_by_inverse_layer_idx=False, add_cross_attention=False)
    hidden, heads = config.size("n_embd"), config.size("n_head", most=4096)
    if hidden % heads:
        config.refuse("n_head", "divisors of n_embd")
    inner, head_dim = config.size("n_inner", 4 * hidden), hidden // heads
    scale = 1 / math.sqrt(head_dim) if config.flag("scale_attn_weights", True) else 1.0

    def conv1d(name: str, inputs: int, outputs: int) -> Projection:
        return Projection({name: outputs}, inputs, bias=True, transposed=True)

    def layer(at: str) -> Layer:
        attention = SelfAttention(
            qkv=conv1d(f"{at}.attn.c_attn", hidden, 3 * hidden),
            shape=AttentionShape(heads, heads, head_dim, scale),
            out=conv1d(f"{at}.attn.c_proj", hidden, hidden),
        )
        mlp = Mlp(
            inner=conv1d(f"{at}.mlp.c_fc", hidden, inner),
            activation=config.activation("activation_function", "gelu_new"),
            gated=False,
            out=conv1d(f"{at}.mlp.c_proj", inner, hidden),
        )
        return Layer(f"{at}.ln_1", attention, f"{at}.ln_2", mlp)

    return Architecture(
        vocab_size=config.size("vocab_size"),
        hidden_size=hidden,
        context_length=config.size("n_positions", 1024),
        norms=NormKind(config.number("layer_norm_epsilon", 1e-5), centered=True),
        tied=config.flag("tie_word_embeddings", True),
        prefixes=("transformer.",),
        embedding="wte",
        position_embedding="wpe",
        layers=[layer(f"h.{i}") for i in range(config.size("n_layer", most=4096))],
        final_norm="ln_f",
        unused=("*.attn.bias", "*.attn.masked_bias"),
    )


def gguf_config(keys: GgufKeys) -> JsonObject:
    heads = keys.size("attention.head_count")
    keys.require("attention.head_count_kv", heads)
    return keys.common() | {
        "model_type": "gpt2",
        "n_embd": keys.size("embedding_length"),
        "n_inner": keys.size("feed_forward_length"),
        "n_head": heads,
        "n_layer": keys.layers,
        "n_positions": keys.size("context_length"),
        "layer_norm_epsilon": keys.number("attention.layer_norm_epsilon"),
    }


MODEL_TYPES = {"gpt2": describe}
GGUF_ARCHITECTURES = {"gpt2": GgufFamily(gguf_config)}
