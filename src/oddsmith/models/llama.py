"""Llama, and the models that share its layout, such as SmolLM2."""

from oddsmith.backends.ops import AttentionShape
from oddsmith.models.architecture import Architecture, Layer, Projection
from oddsmith.models.config import ModelConfig


def describe(config: ModelConfig) -> Architecture:
    config.require(architectures=["LlamaForCausalLM"], sliding_window=None)
    hidden, inner = config.size("hidden_size"), config.size("intermediate_size")
    heads = config.size("num_attention_heads", most=4096)
    kv_heads = config.size("num_key_value_heads", heads)
    if heads % kv_heads:
        config.refuse("num_key_value_heads", "divisors of num_attention_heads")
    head_dim = config.size("head_dim", hidden // heads, most=4096)
    attention_bias, mlp_bias = config.flag("attention_bias", False), config.flag("mlp_bias", False)
    qkv = {"q_proj": heads * head_dim, "k_proj": kv_heads * head_dim, "v_proj": kv_heads * head_dim}

    def layer(at: str) -> Layer:
        return Layer(
            attention_norm=f"{at}.input_layernorm",
            qkv=Projection({f"{at}.self_attn.{name}": size for name, size in qkv.items()}, hidden, attention_bias),
            attention_out=Projection({f"{at}.self_attn.o_proj": hidden}, heads * head_dim, attention_bias),
            mlp_norm=f"{at}.post_attention_layernorm",
            mlp_in=Projection({f"{at}.mlp.gate_proj": inner, f"{at}.mlp.up_proj": inner}, hidden, mlp_bias),
            mlp_out=Projection({f"{at}.mlp.down_proj": hidden}, inner, mlp_bias),
        )

    return Architecture(
        vocab_size=config.size("vocab_size"),
        hidden_size=hidden,
        context_length=config.size("max_position_embeddings", 2048),
        attention=AttentionShape(heads, kv_heads, head_dim, head_dim**-0.5, config.rotary_frequencies(head_dim)),
        activation=config.activation("hidden_act", "silu"),
        gated=True,
        norm_epsilon=config.number("rms_norm_eps", 1e-6),
        layer_norm=False,
        tied=config.flag("tie_word_embeddings", False),
        prefix="model.",
        embedding="embed_tokens",
        position_embedding=None,
        layers=[layer(f"layers.{i}") for i in range(config.size("num_hidden_layers", most=4096))],
        final_norm="norm",
        buffers=("rotary_emb.inv_freq",),
    )
