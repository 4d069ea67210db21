"""Qwen3.5 and later: a gated delta net in most layers, and gated attention in the rest."""

from dataclasses import replace

from oddsmith.backends.interface import ConvolutionShape, DeltaShape
from oddsmith.base.json_data import JsonObject
from oddsmith.models.architecture import Architecture
from oddsmith.models.config import ModelConfig
from oddsmith.models.families import llama, qwen3
from oddsmith.models.gguf_config import GgufFamily, GgufKeys
from oddsmith.models.layers.attention import SelfAttention
from oddsmith.models.layers.feed_forward import WithSharedExpert
from oddsmith.models.layers.layer import Layer
from oddsmith.models.layers.parts import Projection
from oddsmith.models.layers.recurrent import Filter, GatedDeltaNet
from oddsmith.models.wrappers import text_alone, wrapped


def describe(config: ModelConfig) -> Architecture:
    config.require_class("Qwen3_5ForCausalLM", "Qwen3_5ForConditionalGeneration")
    return _layout(config.with_defaults(num_key_value_heads=4))


def describe_experts(config: ModelConfig) -> Architecture:
    config.require_class("Qwen3_5MoeForCausalLM", "Qwen3_5MoeForConditionalGeneration")
    config = config.with_defaults(num_key_value_heads=2, num_local_experts=256, num_experts_per_tok=8)
    model = _layout(config.over({"intermediate_size": config.size("shared_expert_intermediate_size", 512)}))
    hidden, inner = model.hidden_size, config.size("moe_intermediate_size", 512)

    def layer(index: int, plain: Layer) -> Layer:
        at, mlp = f"layers.{index}.mlp", llama.mlp_of(plain)
        feed_forward = WithSharedExpert(
            mlp=llama.gated_mlp(f"{at}.shared_expert", hidden, mlp.out.inputs, mlp.activation),
            mixture=llama.mixture(config, at, lambda own: llama.gated_mlp(own, hidden, inner, mlp.activation)),
            gate=Projection({f"{at}.shared_expert_gate": 1}, hidden),
        )
        return replace(plain, feed_forward=feed_forward)

    return llama.with_layers(model, layer)


def _layout(config: ModelConfig) -> Architecture:
    """For text, the three kinds of position in its rotary embedding are one."""
    config.require(hidden_act="silu", attn_output_gate=True)
    config = config.with_defaults(head_dim=256, max_position_embeddings=32768, partial_rotary_factor=0.25)
    model, interval = qwen3.layout(config, partial_rotary=True), config.size("full_attention_interval", 4)
    kinds = llama.layer_types(config, ("linear_attention", "full_attention"), lambda index: (index + 1) % interval > 0)

    def layer(index: int, plain: Layer) -> Layer:
        if kinds[index] == "full_attention":
            return replace(plain, mixer=_gated(llama.attention_of(plain)))
        return replace(plain, mixer=_delta_net(config, f"layers.{index}.linear_attn", model.hidden_size))

    return text_alone(replace(llama.with_layers(model, layer), norms=replace(model.norms, offset=1.0)))


def _gated(attention: SelfAttention) -> SelfAttention:
    (queries, size), *others = attention.qkv.modules.items()
    return replace(attention, order="gated", qkv=replace(attention.qkv, modules={queries: 2 * size, **dict(others)}))


def _delta_net(config: ModelConfig, at: str, hidden: int) -> GatedDeltaNet:
    shape = DeltaShape(
        key_heads=config.size("linear_num_key_heads", 16, most=4096),
        value_heads=config.size("linear_num_value_heads", 32, most=4096),
        key_dim=config.size("linear_key_head_dim", 128, most=4096),
        value_dim=config.size("linear_value_head_dim", 128, most=4096),
    )
    if shape.value_heads % shape.key_heads:
        config.refuse("linear_num_key_heads", "divisors of linear_num_value_heads")
    values, taps = shape.value_heads * shape.value_dim, config.size("linear_conv_kernel_dim", 4, most=4096)
    return GatedDeltaNet(
        shape=shape,
        inner=Projection({f"{at}.in_proj_qkv": shape.qkv_width, f"{at}.in_proj_z": values}, hidden),
        filter=Filter(f"{at}.conv1d", ConvolutionShape(shape.qkv_width, taps, "silu")),
        gates=Projection({f"{at}.in_proj_b": shape.value_heads, f"{at}.in_proj_a": shape.value_heads}, hidden),
        rates=f"{at}.A_log",
        biases=f"{at}.dt_bias",
        norm=f"{at}.norm",
        out=Projection({f"{at}.out_proj": hidden}, values),
    )


def gguf_config(keys: GgufKeys, model_type: str = "qwen3_5_text", inner: str = "feed_forward_length") -> JsonObject:
    keys.skip_prediction_layers()
    keys.ignore("rope.dimension_sections")
    value_heads = keys.size("ssm.time_step_rank")
    config = llama.gguf_layout(keys, model_type, inner=inner) | {
        "linear_conv_kernel_dim": keys.size("ssm.conv_kernel"),
        "linear_num_key_heads": keys.size("ssm.group_count"),
        "linear_key_head_dim": keys.size("ssm.state_size"),
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": keys.size("ssm.inner_size") // value_heads,
        "full_attention_interval": keys.size("full_attention_interval", 4),
    }
    if keys.get("attention.recurrent_layers") is not None:
        recurrent = keys.per_layer("attention.recurrent_layers")
        config["layer_types"] = ["linear_attention" if recurs else "full_attention" for recurs in recurrent]
    return config


def gguf_experts_config(keys: GgufKeys) -> JsonObject:
    keys.ignore("feed_forward_length")
    config = gguf_config(keys, "qwen3_5_moe_text", "expert_shared_feed_forward_length") | keys.experts()
    return config | {
        "shared_expert_intermediate_size": config["intermediate_size"],
        "moe_intermediate_size": keys.size("expert_feed_forward_length"),
    }


_RENAMED = {"ffn_norm": "post_attention_norm"}
MODEL_TYPES = {
    "qwen3_5": wrapped(describe, "Qwen3_5ForConditionalGeneration"),
    "qwen3_5_text": describe,
    "qwen3_5_moe": wrapped(describe_experts, "Qwen3_5MoeForConditionalGeneration"),
    "qwen3_5_moe_text": describe_experts,
}
GGUF_ARCHITECTURES = {
    "qwen35": GgufFamily(gguf_config, renamed=_RENAMED),
    "qwen35moe": GgufFamily(gguf_experts_config, renamed=_RENAMED),
}
