"""LFM2: a short gated convolution in most layers, and attention in the rest."""

from dataclasses import replace

from oddsmith.backends.interface import ConvolutionShape
from oddsmith.base.arithmetic import round_up
from oddsmith.base.json_data import JsonObject
from oddsmith.models.architecture import Architecture
from oddsmith.models.config import ModelConfig
from oddsmith.models.families import llama
from oddsmith.models.gguf_config import GgufFamily, GgufKeys
from oddsmith.models.layers.layer import Layer, Mixer
from oddsmith.models.layers.parts import Projection
from oddsmith.models.layers.recurrent import Filter, ShortConvolution
from oddsmith.models.wrappers import wrapped

_SIGMOID_GATING = 2


def describe(config: ModelConfig) -> Architecture:
    config.require(architectures=["Lfm2ForCausalLM"])
    return _layout(config.over({"intermediate_size": _mlp_width(config)}))


def _mlp_width(config: ModelConfig) -> int:
    width = config.size("block_ff_dim", config.get("intermediate_size"))
    if not config.flag("block_auto_adjust_ff_dim", True):
        return width
    width, config = 2 * width // 3, config.with_defaults(block_ffn_dim_multiplier=1)
    if config.get("block_ffn_dim_multiplier") is None:
        return width
    return round_up(int(config.number("block_ffn_dim_multiplier") * width), config.size("block_multiple_of", 256))


def describe_experts(config: ModelConfig) -> Architecture:
    config.require(architectures=["Lfm2MoeForCausalLM"])
    config = config.with_defaults(num_local_experts=32, num_experts_per_tok=4)
    model, inner = _layout(config), config.size("moe_intermediate_size", 1792)

    def layer(index: int, plain: Layer) -> Layer:
        if index < config.size("num_dense_layers", 2, least=0):
            return plain
        at = f"layers.{index}.feed_forward"
        mixture = replace(
            llama.mixture(config, at, lambda own: llama.numbered_mlp(own, model.hidden_size, inner, "silu")),
            normalized=config.flag("norm_topk_prob", True),
            sigmoid=True,
            bias=f"{at}.expert_bias" if config.flag("use_expert_bias", True) else None,
            scale=config.number("routed_scaling_factor", 1),
        )
        return replace(plain, feed_forward=mixture)

    return replace(llama.with_layers(model, layer), renamed=llama.NUMBERED_EXPERTS)


def _layout(config: ModelConfig) -> Architecture:
    config.require(sliding_window=None)
    config = config.with_defaults(num_key_value_heads=8, max_position_embeddings=128000, rope_theta=1e6)
    tied = config.flag("tie_embedding", config.flag("tie_word_embeddings", True))
    model = llama.layout(config.over({"rms_norm_eps": config.number("norm_eps", 1e-5), "tie_word_embeddings": tied}))
    hidden, bias = model.hidden_size, config.flag("conv_bias", False)
    shape = ConvolutionShape(hidden, config.size("conv_L_cache", 3, most=4096))
    attends = None if config.get("full_attn_idxs") is None else config.listed("full_attn_idxs", None, int)
    kinds = llama.layer_types(
        config, ("conv", "full_attention"), lambda index: attends is not None and index not in attends
    )

    def layer(index: int, plain: Layer) -> Layer:
        at, attention = f"layers.{index}", llama.attention_of(plain)
        mlp = llama.numbered_mlp(f"{at}.feed_forward", hidden, llama.mlp_of(plain).out.inputs, "silu")
        mixers: dict[str, Mixer] = {
            "conv": ShortConvolution(
                inner=Projection({f"{at}.conv.in_proj": 3 * hidden}, hidden, bias),
                filter=Filter(f"{at}.conv.conv", shape, bias),
                out=Projection({f"{at}.conv.out_proj": hidden}, hidden, bias),
            ),
            "full_attention": replace(
                attention,
                head_norms=(f"{at}.self_attn.q_layernorm", f"{at}.self_attn.k_layernorm"),
                out=Projection({f"{at}.self_attn.out_proj": hidden}, attention.out.inputs),
            ),
        }
        return Layer(f"{at}.operator_norm", mixers[kinds[index]], f"{at}.ffn_norm", mlp)

    return replace(llama.with_layers(model, layer), final_norm="embedding_norm")


def gguf_config(keys: GgufKeys, model_type: str = "lfm2") -> JsonObject:
    """A layer with no key heads is a convolution."""
    kv_heads = keys.per_layer("attention.head_count_kv")
    config = llama.gguf_layout(keys, model_type, [index for index, heads in enumerate(kv_heads) if heads])
    return config | {
        "layer_types": ["full_attention" if heads else "conv" for heads in kv_heads],
        "norm_eps": config["rms_norm_eps"],
        "conv_L_cache": keys.size("shortconv.l_cache"),
        "conv_bias": any(keys.has_tensor(f"blk.{index}.shortconv.conv.bias") for index in range(keys.layers)),
        "block_auto_adjust_ff_dim": False,
    }


def gguf_experts_config(keys: GgufKeys) -> JsonObject:
    keys.require("expert_gating_func", _SIGMOID_GATING)
    return {
        **gguf_config(keys, "lfm2_moe"),
        **keys.experts(),
        "moe_intermediate_size": keys.size("expert_feed_forward_length"),
        "num_dense_layers": keys.size("leading_dense_block_count", 0, least=0),
        "routed_scaling_factor": keys.number_if_set("expert_weights_scale"),
        "use_expert_bias": keys.has_tensor(f"blk.{keys.layers - 1}.exp_probs_b.bias"),
    }


_RENAMED = {"output_norm": "token_embd_norm"}
MODEL_TYPES = {
    "lfm2": describe,
    "lfm2_moe": describe_experts,
    "lfm2_vl": wrapped(describe, "Lfm2VlForConditionalGeneration"),
}
GGUF_ARCHITECTURES = {
    "lfm2": GgufFamily(gguf_config, renamed=_RENAMED),
    "lfm2moe": GgufFamily(gguf_experts_config, renamed=_RENAMED),
}
