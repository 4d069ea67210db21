"""Llama, and the layout that most later families start from."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from oddsmith.backends.interface import Activation, AttentionShape
from oddsmith.base.json_data import JsonObject
from oddsmith.models.architecture import Architecture
from oddsmith.models.config import ModelConfig
from oddsmith.models.gguf_config import GgufFamily, GgufKeys
from oddsmith.models.layers.attention import SelfAttention
from oddsmith.models.layers.feed_forward import MixtureOfExperts, Mlp
from oddsmith.models.layers.layer import Layer
from oddsmith.models.layers.parts import NormKind, Projection
from oddsmith.models.rotary import rotary_embedding

# Describing each takes time and memory, before any tensor shows whether it exists. The largest Qwen3.5 has 30,720.
_MAX_EXPERTS = 1 << 16


def describe(config: ModelConfig) -> Architecture:
    config.require(architectures=["LlamaForCausalLM"], sliding_window=None)
    bias = config.flag("attention_bias", False)
    config = config.with_defaults(max_position_embeddings=2048)
    return layout(config, qkv_bias=bias, out_bias=bias, mlp_bias=config.flag("mlp_bias", False))


def gated_mlp(at: str, hidden: int, inner: int, activation: Activation, bias: bool = False) -> Mlp:
    return Mlp(
        inner=Projection({f"{at}.gate_proj": inner, f"{at}.up_proj": inner}, hidden, bias, joined=f"{at}.gate_up_proj"),
        activation=activation,
        gated=True,
        out=Projection({f"{at}.down_proj": hidden}, inner, bias),
    )


NUMBERED_EXPERTS = ((".gate_proj.", ".w1."), (".up_proj.", ".w3."), (".down_proj.", ".w2."))
"""For `Architecture.renamed`, where the experts are a `numbered_mlp`."""


def numbered_mlp(at: str, hidden: int, inner: int, activation: Activation) -> Mlp:
    """The same, under the names that Llama's own code gave it."""
    return Mlp(
        inner=Projection({f"{at}.w1": inner, f"{at}.w3": inner}, hidden),
        activation=activation,
        gated=True,
        out=Projection({f"{at}.w2": hidden}, inner),
    )


def mixture(config: ModelConfig, at: str, expert: Callable[[str], Mlp]) -> MixtureOfExperts:
    """`expert` describes one, from its name."""
    count = config.size("num_local_experts" if config.get("num_experts") is None else "num_experts", most=4096)
    if count * config.size("num_hidden_layers") > _MAX_EXPERTS:
        config.refuse("num_hidden_layers", f"models with up to {_MAX_EXPERTS} experts in all")
    experts = [expert(f"{at}.experts.{number}") for number in range(count)]
    router = Projection({f"{at}.gate": count}, config.size("hidden_size"))
    return MixtureOfExperts(router, experts, config.size("num_experts_per_tok", most=count), normalized=True)


def layout(
    config: ModelConfig,
    *,
    qkv_bias: bool = False,
    out_bias: bool = False,
    mlp_bias: bool = False,
    head_norms: bool = False,
    partial_rotary: bool = False,
) -> Architecture:
    hidden, inner = config.size("hidden_size"), config.size("intermediate_size")
    heads = config.size("num_attention_heads", most=4096)
    kv_heads = config.size("num_key_value_heads", heads)
    if heads % kv_heads:
        config.refuse("num_key_value_heads", "divisors of num_attention_heads")
    head_dim = config.size("head_dim", hidden // heads, most=4096)
    rotary = rotary_embedding(config, head_dim, partial_rotary)
    activation = config.activation("hidden_act", "silu")
    shape = AttentionShape(heads, kv_heads, head_dim, 1 / math.sqrt(head_dim), rotary.frequencies, rotary.scale)
    qkv = {"q_proj": heads * head_dim, "k_proj": kv_heads * head_dim, "v_proj": kv_heads * head_dim}

    def layer(at: str) -> Layer:
        attention = SelfAttention(
            qkv=Projection({f"{at}.self_attn.{name}": size for name, size in qkv.items()}, hidden, qkv_bias),
            head_norms=(f"{at}.self_attn.q_norm", f"{at}.self_attn.k_norm") if head_norms else None,
            shape=shape,
            out=Projection({f"{at}.self_attn.o_proj": hidden}, heads * head_dim, out_bias),
        )
        mlp = gated_mlp(f"{at}.mlp", hidden, inner, activation, mlp_bias)
        return Layer(f"{at}.input_layernorm", attention, f"{at}.post_attention_layernorm", mlp)

    return Architecture(
        vocab_size=config.size("vocab_size"),
        hidden_size=hidden,
        context_length=rotary.context_length,
        norms=NormKind(config.number("rms_norm_eps", 1e-6)),
        tied=config.flag("tie_word_embeddings", False),
        prefixes=("model.",),
        embedding="embed_tokens",
        layers=[layer(f"layers.{i}") for i in range(config.size("num_hidden_layers", most=4096))],
        final_norm="norm",
        unused=("*rotary_emb.inv_freq",),
    )


def attention_of(layer: Layer) -> SelfAttention:
    assert isinstance(layer.mixer, SelfAttention)
    return layer.mixer


def mlp_of(layer: Layer) -> Mlp:
    assert isinstance(layer.feed_forward, Mlp)
    return layer.feed_forward


def with_shape(layer: Layer, **changes: Any) -> Layer:
    """Changes fields of the layer's `AttentionShape`."""
    attention = attention_of(layer)
    return replace(layer, mixer=replace(attention, shape=replace(attention.shape, **changes)))


def with_layers(model: Architecture, change: Callable[[int, Layer], Layer]) -> Architecture:
    return replace(model, layers=[change(index, layer) for index, layer in enumerate(model.layers)])


def layer_types(
    config: ModelConfig, kinds: tuple[str, str], is_first: Callable[[int], bool] | None = None
) -> list[str]:
    """Each layer's, which is one of two. Where the config has no list, `is_first` decides."""
    count = config.size("num_hidden_layers", most=4096)
    if config.get("layer_types") is None and is_first:
        return [kinds[0] if is_first(index) else kinds[1] for index in range(count)]
    types = config.listed("layer_types", count, str)
    if set(types) - set(kinds):
        config.refuse("layer_types", " and ".join(sorted(kinds)))
    return types


def with_windows(model: Architecture, config: ModelConfig, slides: Callable[[int], bool] | None = None) -> Architecture:
    """Gives `sliding_window` to all layers; or to those that `layer_types` names, or failing that, that `slides`."""
    if slides is None:
        config.require(layer_types=None)
    return with_sliding_layers(model, model, config, slides or (lambda index: True))


def with_sliding_layers(
    full: Architecture, sliding: Architecture, config: ModelConfig, slides: Callable[[int], bool]
) -> Architecture:
    """The same, where those layers are to come from a description of their own."""
    kinds = layer_types(config, ("sliding_attention", "full_attention"), slides)

    def layer(index: int, plain: Layer) -> Layer:
        if kinds[index] == "full_attention":
            return plain
        window = None if config.get("sliding_window") is None else config.size("sliding_window")
        return with_shape(sliding.layers[index], window=window)

    return with_layers(full, layer)


def gguf_layout(
    keys: GgufKeys, model_type: str, layers: Sequence[int] | None = None, inner: str = "feed_forward_length"
) -> JsonObject:
    """The config that `layout` reads. Where a key has a size for each layer, that of `layers` is taken."""
    hidden, heads = keys.size("embedding_length"), keys.size("attention.head_count")
    head_dim = keys.size("attention.key_length", hidden // heads)
    keys.require("attention.value_length", head_dim)
    return {
        "model_type": model_type,
        "hidden_size": hidden,
        "intermediate_size": keys.size(inner, layers=layers),
        "num_hidden_layers": keys.layers,
        "num_attention_heads": heads,
        "num_key_value_heads": keys.size("attention.head_count_kv", heads, layers),
        "head_dim": head_dim,
        "max_position_embeddings": keys.size("context_length"),
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon"),
        **keys.common(),
        **keys.rotary(head_dim),
    }


def gguf_config(keys: GgufKeys) -> JsonObject:
    """Mistral and Mixtral are stored as Llama too. Only a window or experts tell them apart."""
    windows = keys.windows()
    if keys.get("expert_count"):
        return gguf_layout(keys, "mixtral") | windows | keys.experts()
    return gguf_layout(keys, "mistral" if windows["sliding_window"] else "llama") | windows


MODEL_TYPES = {"llama": describe}
GGUF_ARCHITECTURES = {"llama": GgufFamily(gguf_config, interleaved=True)}
