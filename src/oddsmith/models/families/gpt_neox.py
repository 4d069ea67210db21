"""GPT-NeoX and Pythia: attention and the MLP side by side, and a rotary embedding on part of each head."""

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
from oddsmith.models.rotary import rotary_embedding


def describe(config: ModelConfig) -> Architecture:
    config.require(architectures=["GPTNeoXForCausalLM"])
    config = config.with_defaults(
        max_position_embeddings=2048,
        rope_theta=config.get("rotary_emb_base", 10000),
        partial_rotary_factor=config.get("rotary_pct", 0.25),
    )
    hidden, inner = config.size("hidden_size"), config.size("intermediate_size")
    heads, bias = config.size("num_attention_heads", most=4096), config.flag("attention_bias", True)
    if hidden % heads:
        config.refuse("num_attention_heads", "divisors of hidden_size")
    head_dim = hidden // heads
    rotary = rotary_embedding(config, head_dim, partial=True)

    def layer(at: str) -> Layer:
        attention = SelfAttention(
            qkv=Projection({f"{at}.attention.query_key_value": 3 * hidden}, hidden, bias),
            order="by_head",
            shape=AttentionShape(heads, heads, head_dim, 1 / math.sqrt(head_dim), rotary.frequencies, rotary.scale),
            out=Projection({f"{at}.attention.dense": hidden}, hidden, bias),
        )
        mlp = Mlp(
            inner=Projection({f"{at}.mlp.dense_h_to_4h": inner}, hidden, bias=True),
            activation=config.activation("hidden_act", "gelu"),
            gated=False,
            out=Projection({f"{at}.mlp.dense_4h_to_h": hidden}, inner, bias=True),
        )
        parallel = config.flag("use_parallel_residual", True)
        return Layer(f"{at}.input_layernorm", attention, f"{at}.post_attention_layernorm", mlp, parallel)

    return Architecture(
        vocab_size=config.size("vocab_size"),
        hidden_size=hidden,
        context_length=rotary.context_length,
        norms=NormKind(config.number("layer_norm_eps", 1e-5), centered=True),
        tied=config.flag("tie_word_embeddings", False),
        prefixes=("gpt_neox.",),
        embedding="embed_in",
        layers=[layer(f"layers.{i}") for i in range(config.size("num_hidden_layers", most=4096))],
        final_norm="final_layer_norm",
        output="embed_out",
        unused=("*.attention.bias", "*.attention.masked_bias", "*rotary_emb.inv_freq"),
        renamed=(("lm_head.", "embed_out."),),
    )


def gguf_config(keys: GgufKeys) -> JsonObject:
    hidden, heads = keys.size("embedding_length"), keys.size("attention.head_count")
    keys.require("attention.head_count_kv", heads)
    return {
        "model_type": "gpt_neox",
        "hidden_size": hidden,
        "intermediate_size": keys.size("feed_forward_length"),
        "num_attention_heads": heads,
        "num_hidden_layers": keys.layers,
        "max_position_embeddings": keys.size("context_length"),
        "layer_norm_eps": keys.number("attention.layer_norm_epsilon"),
        "use_parallel_residual": keys.get("use_parallel_residual"),
        "attention_bias": keys.has_tensor("blk.0.attn_qkv.bias"),
        **keys.common(),
        **keys.rotary(max(1, hidden // heads)),
    }


MODEL_TYPES = {"gpt_neox": describe}
GGUF_ARCHITECTURES = {"gptneox": GgufFamily(gguf_config)}
