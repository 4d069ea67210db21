"""gpt-oss: attention sinks, a short window in every other layer, and clamped experts."""

from dataclasses import replace

from oddsmith.base.json_data import JsonObject
from oddsmith.models.architecture import Architecture
from oddsmith.models.config import ModelConfig
from oddsmith.models.families import llama
from oddsmith.models.gguf_config import GgufFamily, GgufKeys
from oddsmith.models.layers.feed_forward import Mlp
from oddsmith.models.layers.layer import Layer
from oddsmith.models.layers.parts import Projection

_DEFAULTS = {
    "head_dim": 64,
    "num_key_value_heads": 8,
    "sliding_window": 128,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000,
    "rope_parameters": {"rope_type": "yarn", "factor": 32, "truncate": False, "original_max_position_embeddings": 4096},
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
}


def describe(config: ModelConfig) -> Architecture:
    config.require(architectures=["GptOssForCausalLM"], swiglu_limit=7, swiglu_alpha=1.702)
    config, bias = config.with_defaults(**_DEFAULTS), config.flag("attention_bias", True)
    model = llama.layout(config, qkv_bias=bias, out_bias=bias)
    hidden, inner = model.hidden_size, config.size("intermediate_size")

    def expert(at: str) -> Mlp:
        return Mlp(
            inner=Projection({f"{at}.gate_up_proj": 2 * inner}, hidden, bias=True, transposed=True),
            activation="clamped_swiglu",
            gated=True,
            alternating=True,
            out=Projection({f"{at}.down_proj": hidden}, inner, bias=True, transposed=True),
        )

    def layer(index: int, plain: Layer) -> Layer:
        at = f"layers.{index}"
        mixture = llama.mixture(config, f"{at}.mlp", expert)
        router = Projection({f"{at}.mlp.router": len(mixture.experts)}, hidden, bias=True)
        attention = replace(llama.attention_of(plain), sinks=f"{at}.self_attn.sinks")
        return replace(plain, mixer=attention, feed_forward=replace(mixture, router=router))

    return llama.with_windows(llama.with_layers(model, layer), config, lambda index: index % 2 == 0)


def gguf_config(keys: GgufKeys) -> JsonObject:
    config = llama.gguf_layout(keys, "gpt_oss") | keys.windows() | keys.experts()
    keys.require("rope.freq_base_swa", config["rope_theta"])
    keys.require("expert_feed_forward_length", config["intermediate_size"])
    # The model was trained without truncation, which the first files had no key for.
    config["rope_parameters"]["truncate"] = keys.get("rope.scaling.yarn_truncate", False)
    return config


MODEL_TYPES = {"gpt_oss": describe}
GGUF_ARCHITECTURES = {"gpt-oss": GgufFamily(gguf_config, renamed={"ffn_norm": "post_attention_norm"})}
