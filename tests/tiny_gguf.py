"""Turns a tiny Transformers checkpoint into GGUF as llama.cpp's converter would, with the `gguf` package."""

import json

import gguf
import numpy as np
import torch
import transformers
from gguf_file import Gguf
from safetensors.torch import load_file, save_file
from tiny_models import BOS, EOS, TEMPLATE, byte_level_tokenizer

Type = gguf.GGMLQuantizationType
ARCHITECTURES = {"mistral": "llama", "ministral": "mistral3", "qwen3_moe": "qwen3moe", "gemma3_text": "gemma3"}
KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.layer_norm_epsilon": "layer_norm_epsilon",
    "attention.sliding_window": "sliding_window",
    "attention.rope_pattern": "no_rope_layers",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
}


def convert(folder, type_of=lambda name: None):
    """`type_of` may give a matrix a type. The folder then gets the weights that it stands for, to be the oracle's."""
    config = transformers.AutoConfig.from_pretrained(folder)
    architecture = ARCHITECTURES.get(config.model_type, config.model_type)
    keys = {key: getattr(config, name, None) for key, name in KEYS.items()}
    tensors = {}
    if architecture == "gpt2":
        keys["feed_forward_length"] = 4 * config.n_embd
    else:
        add_rotary(config, keys, tensors)
    if architecture == "mistral3":
        keys["attention.sliding_window_pattern"] = [kind == "sliding_attention" for kind in config.layer_types]
    keys = {f"{architecture}.{key}": value for key, value in keys.items() if value is not None}

    weights = {name: weight.float().numpy() for name, weight in load_file(folder / "model.safetensors").items()}
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, experts = gguf.get_tensor_name_map(kind, config.num_hidden_layers), {}
    for name, weight in weights.items():
        stacked = ".experts." in name
        parts = name.split(".")
        stored = names.get_name(".".join(parts[:5] + parts[6:]) if stacked else name, (".weight", ".bias"))
        weight_type = type_of(stored) if weight.ndim == 2 else None
        if weight_type is not None:
            weight = _quantised(weight, weight_type)
            weights[name] = gguf.dequantize(weight, weight_type).astype(np.float32)
        weight = _as_converted(config, architecture, name, weight)
        if stacked:
            experts.setdefault((stored, weight_type), {})[int(parts[5])] = weight
        else:
            tensors[stored] = (weight, weight_type)
    for (stored, weight_type), stack in experts.items():
        tensors[stored] = (np.stack([stack[number] for number in sorted(stack)]), weight_type)
    save_file({name: torch.tensor(weight) for name, weight in weights.items()}, folder / "model.safetensors")
    tensors = {name: each[0] if isinstance(each, tuple) and each[1] is None else each for name, each in tensors.items()}
    return Gguf({"general.architecture": architecture, **keys, **tokenizer_keys()}, tensors)


def _quantised(weight, kind):
    """The package cannot make K-quants, so those are random bytes behind small scales."""
    scales_at = {Type.Q4_K: [0, 2], Type.Q2_K: [80, 82], Type.Q3_K: [108], Type.Q6_K: [208]}.get(kind)
    if scales_at is None:
        return gguf.quantize(weight, kind)
    values, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(abs(int(weight[0, 0] * 1e6))).integers(256, size=(weight.size // values, size))
    blocks = blocks.astype(np.uint8)
    for at in scales_at:
        blocks[:, at : at + 2] = np.float16([2e-4 if kind in (Type.Q4_K, Type.Q6_K) else 2e-3]).view(np.uint8)
    return blocks.reshape(len(weight), -1)


def interleaved(config, name, weight):
    """Rows of queries and keys that rotate together become neighbours."""
    if ".q_proj" not in name and ".k_proj" not in name:
        return weight
    heads = config.num_attention_heads if ".q_proj" in name else config.num_key_value_heads
    first_halves, second_halves = np.split(weight.reshape(heads, -1, *weight.shape[1:]), 2, axis=1)
    return np.stack([first_halves, second_halves], axis=2).reshape(weight.shape)


def _as_converted(config, architecture, name, weight):
    if architecture in ("llama", "mistral3", "smollm3"):
        return interleaved(config, name, weight)
    if architecture.startswith("gemma") and name.endswith("norm.weight"):
        return weight + 1
    return weight.T if architecture == "gpt2" and ".c_" in name else weight


def add_rotary(config, keys, tensors):
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    head_dim = keys["attention.key_length"] or config.hidden_size // config.num_attention_heads
    keys["rope.freq_base"] = float(rope["rope_theta"])
    keys["rope.freq_base_swa"] = config.rope_parameters.get("sliding_attention", {}).get("rope_theta")
    keys["rope.dimension_count"] = int(head_dim * rope.get("partial_rotary_factor", 1))
    keys["rope.scaling.original_context_length"] = rope.get("original_max_position_embeddings")
    if rope["rope_type"] in ("linear", "yarn"):
        keys["rope.scaling.type"], keys["rope.scaling.factor"] = rope["rope_type"], rope["factor"]
        keys["rope.scaling.yarn_beta_fast"] = rope.get("beta_fast")
        keys["rope.scaling.yarn_truncate"] = rope.get("truncate")
    elif rope["rope_type"] != "default":
        scaled, sharpening = transformers.modeling_rope_utils.ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
        if rope["rope_type"] == "llama3":
            plain = rope["rope_theta"] ** -(np.arange(0, head_dim, 2) / head_dim)
            tensors["rope_freqs.weight"] = np.float32(plain / scaled.numpy())
        else:
            keys["rope.scaling.attn_factor"] = sharpening
            for length in ("short", "long"):
                tensors[f"rope_factors_{length}.weight"] = np.float32(rope[f"{length}_factor"])


def tokenizer_keys():
    model = json.loads(byte_level_tokenizer().to_str())["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [3 if number in (BOS, EOS) else 1 for number in range(len(tokens))],
        "tokenizer.ggml.merges": [" ".join(pair) for pair in model["merges"]],
        "tokenizer.ggml.bos_token_id": BOS,
        "tokenizer.ggml.eos_token_id": EOS,
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.chat_template": TEMPLATE,
    }
