"""Small random checkpoints of the families with recurrent layers, sinks or wrappers, in their published layouts."""

import copy
import re

import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny_models import SIZES, TOKENS, _save

WINDOW = {"sliding_window": 37}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 128}
MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.4,
    "logits_scaling": 1.7,
}
QWEN = {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention", "linear_attention", "linear_attention"],
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 9,
    "linear_value_head_dim": 20,
    "rope_parameters": {"rope_type": "default", "rope_theta": 300.0, "mrope_section": [1, 1, 0]},
}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 22}
GEMMA = WINDOW | {
    "num_hidden_layers": 6,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"] * 2,
    "head_dim": 8,
    "global_head_dim": 16,
    "final_logit_softcapping": 9.0,
    "pad_token_id": TOKENS,
}
SAME_KEYS_AND_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
LFM = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 60}

TEXT_MODELS = {
    "qwen3_5": ("qwen3_5_text", QWEN),
    "qwen3_5_moe": ("qwen3_5_moe_text", QWEN | EXPERTS | {"shared_expert_intermediate_size": 18}),
    "gemma4": (
        "gemma4_text",
        GEMMA
        | {"hidden_size_per_layer_input": 10, "vocab_size_per_layer_input": SIZES["vocab_size"]}
        | {"num_kv_shared_layers": 3, "use_double_wide_mlp": True},
    ),
    "gemma4_experts": (
        "gemma4_text",
        GEMMA
        | SAME_KEYS_AND_VALUES
        | {"hidden_size_per_layer_input": 0, "enable_moe_block": True}
        | {"num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 22},
    ),
    "gemma4_unified": ("gemma4_unified_text", GEMMA | SAME_KEYS_AND_VALUES),
    "gpt_oss": (
        "gpt_oss",
        WINDOW
        | {"hidden_size": 64, "intermediate_size": 32, "head_dim": 10, "num_local_experts": 5, "num_experts_per_tok": 2}
        | {"rope_parameters": YARN | {"truncate": False}},
    ),
    "lfm2": ("lfm2", LFM | {"block_multiple_of": 16, "block_ffn_dim_multiplier": 1.3, "conv_bias": True}),
    "lfm2_moe": ("lfm2_moe", LFM | EXPERTS | {"num_dense_layers": 1, "conv_L_cache": 5, "routed_scaling_factor": 1.5}),
    "ministral3": (
        "ministral3",
        {"head_dim": 14}
        | {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.5, "llama_4_scaling_beta": 0.4}},
    ),
    "granite": ("granite", MULTIPLIERS | {"attention_bias": True, "mlp_bias": True}),
    "granite4": (
        "granitemoehybrid",
        MULTIPLIERS
        | {"layer_types": ["attention"] * 2, "position_embedding_type": "rope", "mamba_n_heads": 4}
        | {"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 70},
    ),
    "olmo2": ("olmo2", {}),
    "olmo3": ("olmo3", WINDOW | {"num_hidden_layers": 4, "rope_scaling": YARN | {"attention_factor": 1.3}}),
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "gpt_neox": ("gpt_neox", {"rotary_pct": 0.4, "num_key_value_heads": 6}),
}
WRAPPERS = {
    "qwen3_5": ("qwen3_5", {"vision_config": QWEN_VISION, "tie_word_embeddings": True}),
    "qwen3_5_moe": ("qwen3_5_moe", {"vision_config": QWEN_VISION}),
    "gemma4": ("gemma4", {"vision_config": VISION | {"num_key_value_heads": 2, "head_dim": 8}}),
    "gemma4_experts": ("gemma4", {}),
    "gemma4_unified": ("gemma4_unified", {}),
    "ministral3": ("mistral3", {"vision_config": VISION | {"model_type": "pixtral", "head_dim": 8}}),
}


def save_recent(folder, name, dtype=torch.bfloat16, wrapped=True, **overrides):
    model_type, settings = TEXT_MODELS[name]
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(SIZES | settings | overrides))
    if wrapped and name in WRAPPERS:
        model_type, settings = WRAPPERS[name]
        config = transformers.AutoConfig.for_model(model_type, text_config=config, **copy.deepcopy(settings))
    _save(folder, config, dtype)
    _as_published(folder / "model.safetensors", name)
    return folder


def _as_published(file, name):
    """Adds what the makers' own files have and Transformers does not write, and keeps some states alive for long."""
    tensors = load_file(file)
    for key in [key for key in tensors if key.endswith("A_log")]:
        # A head that forgot everything at once could give a vector near zero, whose norm magnifies rounding errors.
        tensors[key] = torch.linspace(-6, -1, len(tensors[key]))
    if name.startswith("qwen3_5"):
        tensors["mtp.fc.weight"] = torch.ones(60, 120)
    for key in [key for key in tensors if name == "gemma4" and re.search(r"language_model.layers.[3-5].*q_norm", key)]:
        tensors[key.replace("q_norm", "k_norm")] = tensors[key].clone()
    save_file(tensors, file, {"format": "pt"})
