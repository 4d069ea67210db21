"""Gemma 4: larger heads in its full layers, keys and values that later layers reuse, and per-layer inputs."""

from dataclasses import replace

from oddsmith.base.json_data import JsonObject
from oddsmith.models.architecture import Architecture
from oddsmith.models.config import ModelConfig
from oddsmith.models.families import gemma2, llama
from oddsmith.models.gguf_config import GgufFamily, GgufKeys
from oddsmith.models.layers.attention import SelfAttention
from oddsmith.models.layers.feed_forward import Mlp, MlpBesideExperts
from oddsmith.models.layers.layer import Layer
from oddsmith.models.layers.parts import Projection
from oddsmith.models.layers.per_layer import PerLayerEmbedding, PerLayerInput
from oddsmith.models.rotary import for_layer_types
from oddsmith.models.wrappers import text_alone, wrapped

_KINDS = ("sliding_attention", "full_attention")
_ROPE = {
    "sliding_attention": {"rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
_UNTURNED = 1e29
"""GGUF divides a frequency by more than this to stop it."""


def describe(config: ModelConfig) -> Architecture:
    config.require_class("Gemma4ForCausalLM", "Gemma4ForConditionalGeneration")
    config = config.with_defaults(sliding_window=512, max_position_embeddings=131072)
    model, size = _layout(config), config.size("hidden_size_per_layer_input", 256, least=0)
    if config.flag("enable_moe_block", False):
        model = llama.with_layers(model, lambda index, layer: _with_experts(config, f"layers.{index}", layer))
    return _with_per_layer_inputs(model, config, size) if size else model


def describe_unified(config: ModelConfig) -> Architecture:
    config.require_class("Gemma4UnifiedForCausalLM", "Gemma4UnifiedForConditionalGeneration")
    config.require(enable_moe_block=False, hidden_size_per_layer_input=0)
    return _layout(config.with_defaults(sliding_window=1024, max_position_embeddings=262144))


def _layout(config: ModelConfig) -> Architecture:
    config.require(use_bidirectional_attention="vision", attn_logit_softcapping=None)  # Text is causal with that.
    config = config.with_defaults(**gemma2.DEFAULTS, vocab_size=262144, rope_parameters=_ROPE)
    config = config.over({"use_bidirectional_attention": None, "query_pre_attn_scalar": 1})
    kinds = [*llama.layer_types(config, _KINDS, lambda index: (index + 1) % 6 > 0)[:-1], "full_attention"]
    config = config.over({"layer_types": kinds})
    full, sliding = for_layer_types(config, {}, {})
    layouts = (gemma2.layout(own, head_norms=True) for own in (full.over(_full_heads(config, kinds)), sliding))
    model = llama.with_sliding_layers(next(layouts), next(layouts), config, lambda index: False)

    first_reusing = len(kinds) - config.size("num_kv_shared_layers", 0, least=0, most=len(kinds))
    last_of_kind = {kind: index for index, kind in enumerate(kinds[:first_reusing])}
    if last_of_kind.keys() != set(kinds):
        config.refuse("num_kv_shared_layers", "numbers that leave each type of layer some keys and values")

    def layer(index: int, plain: Layer) -> Layer:
        at, mlp = f"layers.{index}", llama.mlp_of(plain)
        attention = replace(llama.attention_of(plain), normalizes_values=True)
        if index >= first_reusing:
            attention = _reusing(attention, last_of_kind[kinds[index]])
            mlp = _twice_as_wide(mlp, f"{at}.mlp") if config.flag("use_double_wide_mlp", False) else mlp
        elif kinds[index] == "full_attention" and config.flag("attention_k_eq_v", False):
            attention = replace(attention, order="no_values", qkv=_first_modules(attention.qkv, 2))
        return replace(plain, mixer=attention, feed_forward=mlp, scalar=f"{at}.layer_scalar")

    # The layers that reuse keys and values may still have tensors for their own.
    unused = [f"layers.{index}.self_attn.[kv]_*" for index in range(first_reusing, len(kinds))]
    model = replace(model, norms=replace(model.norms, offset=0.0), unused=(*model.unused, *unused))
    return text_alone(llama.with_layers(model, layer))


def _full_heads(config: ModelConfig, kinds: list[str]) -> JsonObject:
    """What differs in the full layers. Transformers now writes it once for each of them."""
    if config.get("per_layer_config") is None:
        heads = {"head_dim": config.size("global_head_dim", 512)}
        if config.flag("attention_k_eq_v", False) and config.get("num_global_key_value_heads"):
            heads["num_key_value_heads"] = config.size("num_global_key_value_heads")
        return heads
    by_layer = {number.lstrip("0") or "0": own for number, own in config.section("per_layer_config").items()}
    last = config.only(by_layer).section(str(len(kinds) - 1))
    expected = {str(index): last for index, kind in enumerate(kinds) if kind == "full_attention" and last}
    if by_layer != expected or last.keys() - {"head_dim", "num_key_value_heads"}:
        config.refuse("per_layer_config", "one head_dim and num_key_value_heads for all the full layers")
    return last


def _first_modules(projection: Projection, count: int) -> Projection:
    return replace(projection, modules=dict(list(projection.modules.items())[:count]))


def _reusing(attention: SelfAttention, layer: int) -> SelfAttention:
    shape = replace(attention.shape, queries_only=True)
    return replace(attention, qkv=_first_modules(attention.qkv, 1), shape=shape, kv_layer=layer)


def _twice_as_wide(mlp: Mlp, at: str) -> Mlp:
    return replace(llama.gated_mlp(at, mlp.inner.inputs, 2 * mlp.out.inputs, mlp.activation), out_norm=mlp.out_norm)


def _with_experts(config: ModelConfig, at: str, layer: Layer) -> Layer:
    mlp, inner = llama.mlp_of(layer), config.size("moe_intermediate_size")
    hidden, config = mlp.inner.inputs, config.over({"num_experts_per_tok": config.size("top_k_experts")})
    mixture = llama.mixture(config, at, lambda own: llama.gated_mlp(own, hidden, inner, mlp.activation))
    router = Projection({f"{at}.router.proj": len(mixture.experts)}, hidden)
    feed_forward = MlpBesideExperts(
        mlp=replace(mlp, out_norm=f"{at}.post_feedforward_layernorm_1"),
        mixture=replace(mixture, router=router, scales=f"{at}.router.per_expert_scale"),
        router_scale=f"{at}.router.scale",
        experts_norm=f"{at}.pre_feedforward_layernorm_2",
        experts_out_norm=f"{at}.post_feedforward_layernorm_2",
        out_norm=f"{at}.post_feedforward_layernorm",
    )
    return replace(layer, feed_forward=feed_forward)


def _with_per_layer_inputs(model: Architecture, config: ModelConfig, size: int) -> Architecture:
    hidden, width = model.hidden_size, size * len(model.layers)
    rows = config.size("vocab_size_per_layer_input", 262144, least=model.vocab_size)
    embedding = PerLayerEmbedding(
        table=Projection({"embed_tokens_per_layer": rows}, width),
        projection=Projection({"per_layer_model_projection": width}, hidden),
        norm="per_layer_projection_norm",
        size=size,
    )

    def layer(index: int, plain: Layer) -> Layer:
        own_input = PerLayerInput(
            gate=Projection({f"layers.{index}.per_layer_input_gate": size}, hidden),
            activation=config.activation("hidden_activation", "gelu_pytorch_tanh"),
            out=Projection({f"layers.{index}.per_layer_projection": hidden}, size),
            out_norm=f"layers.{index}.post_per_layer_input_norm",
        )
        return replace(plain, own_input=own_input)

    return replace(llama.with_layers(model, layer), per_layer_embedding=embedding)


def gguf_config(keys: GgufKeys) -> JsonObject:
    """The plain keys are for the full layers, and those that end in _swa for the sliding ones."""
    slides, reusing = (
        keys.per_layer("attention.sliding_window_pattern"),
        keys.size("attention.shared_kv_layers", 0, least=0),
    )
    sliding, full = ([index for index, own in enumerate(slides) if own == kind] for kind in (True, False))
    config = llama.gguf_layout(keys, "gemma4_text", sliding[:1]) | keys.windows()
    head_dim = keys.size("attention.key_length_swa")
    keys.require("attention.value_length_swa", head_dim)
    keys.require("rope.dimension_count_swa", head_dim)
    full_heads = {
        "head_dim": config["head_dim"],
        "num_key_value_heads": keys.size("attention.head_count_kv", layers=full),
    }
    rope = {
        "sliding_attention": {"rope_theta": keys.number("rope.freq_base_swa", 1e4)},
        "full_attention": _gguf_full_rope(config),
    }
    config |= {
        "head_dim": head_dim,
        "per_layer_config": {str(index): full_heads for index in full},
        "rope_parameters": rope,
        "num_kv_shared_layers": reusing,
        "use_double_wide_mlp": keys.size("feed_forward_length", layers=full[-1:]) != config["intermediate_size"],
        "attention_k_eq_v": not any(keys.has_tensor(f"blk.{index}.attn_v.weight") for index in full),
        "hidden_size_per_layer_input": keys.size("embedding_length_per_layer_input", 0, least=0),
        "vocab_size_per_layer_input": config["vocab_size"],
        "final_logit_softcapping": keys.number_if_set("final_logit_softcapping"),
        "moe_intermediate_size": keys.get("expert_feed_forward_length"),
    }
    if keys.get("expert_count"):
        config |= keys.experts() | {"enable_moe_block": True, "top_k_experts": keys.size("expert_used_count")}
    return config


def _gguf_full_rope(config: JsonObject) -> JsonObject:
    """A divisor of 1 for each frequency that turns, and then huge ones, are the proportional kind."""
    rope = config["rope_parameters"] | {"rope_theta": config["rope_theta"]}
    divisors = rope.get("short_factor", [])
    turning = divisors.count(1)
    if len(divisors) != config["head_dim"] // 2 or any(divisor < _UNTURNED for divisor in divisors[turning:]):
        return dict(rope)
    share = min(1, (turning + 0.5) / len(divisors))  # It is multiplied out, and then rounded down.
    return {"rope_type": "proportional", "partial_rotary_factor": share, "rope_theta": config["rope_theta"]}


MODEL_TYPES = {
    "gemma4": wrapped(describe, "Gemma4ForConditionalGeneration"),
    "gemma4_text": describe,
    "gemma4_unified": wrapped(describe_unified, "Gemma4UnifiedForConditionalGeneration"),
    "gemma4_unified_text": describe_unified,
}
GGUF_ARCHITECTURES = {"gemma4": GgufFamily(gguf_config)}
