"""Tiny checkpoints whose every byte comes from a hash, and so is the same on any machine. They need no PyTorch.

The digests stand for these settings. Add cases, and leave those that are here as they are.
"""

import hashlib
import itertools
import json
import math
import string

import gguf
import numpy as np
import tokenizers
from gguf_file import Gguf
from random_weights import shapes_of, write_safetensors
from safetensors.numpy import save_file

from oddsmith.models.config import ModelConfig
from oddsmith.models.families import describe

PAIRS = list(itertools.product(string.ascii_lowercase, repeat=2))
TOKENS = ["<s>", "</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), *map("".join, PAIRS)]
# No size is a multiple of a vector's, and the vocabulary takes two runs of its sums.
SIZES = {
    "hidden_size": 42,
    "intermediate_size": 37,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "head_dim": 22,
    "max_position_embeddings": 512,
    "vocab_size": len(TOKENS),
    "eos_token_id": 1,
}
WINDOW = {"sliding_window": 21, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 19}
SCALED = {"factor": 4.0, "rope_theta": 500.0, "original_max_position_embeddings": 32}
DELTA = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 24,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 21,
    "linear_value_head_dim": 19,
}
GEMMA4 = WINDOW | {"global_head_dim": 24, "final_logit_softcapping": 9.0, "hidden_size_per_layer_input": 0}
CONVOLVED = {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8}
FAMILIES = {
    "llama": {"rope_parameters": SCALED | {"rope_type": "llama3", "low_freq_factor": 1, "high_freq_factor": 4}},
    "gpt2": {"n_embd": 42, "n_head": 3, "n_layer": 2, "n_positions": 512},
    "gpt_neox": {"head_dim": 14, "rotary_pct": 0.3, "hidden_act": "gelu"},
    "qwen2": {"rope_parameters": SCALED | {"rope_type": "yarn", "truncate": False}},
    "qwen3": {"hidden_act": "relu"},
    "qwen3_moe": EXPERTS | {"norm_topk_prob": False},
    "qwen3_5_text": DELTA,
    "qwen3_5_moe_text": DELTA | EXPERTS | {"shared_expert_intermediate_size": 18},
    "gemma2": WINDOW | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 5.0, "query_pre_attn_scalar": 20},
    "gemma3_text": WINDOW | {"query_pre_attn_scalar": 20},
    "gemma4_text": GEMMA4 | {"hidden_size_per_layer_input": 10, "vocab_size_per_layer_input": len(TOKENS)},
    "gemma4_text with experts": GEMMA4 | EXPERTS | {"enable_moe_block": True, "top_k_experts": 2},
    "gpt_oss": WINDOW | {"num_local_experts": 5, "num_experts_per_tok": 2},
    "lfm2": CONVOLVED,
    "lfm2_moe": CONVOLVED | EXPERTS | {"num_dense_layers": 1},
    "ministral3": {"rope_parameters": SCALED | {"rope_type": "yarn", "llama_4_scaling_beta": 0.4}},
    "mixtral": {"num_local_experts": 4},
    "granite": {"embedding_multiplier": 3.0, "attention_multiplier": 0.2, "residual_multiplier": 0.4},
    "olmo3": WINDOW,
    "phi3": {
        "partial_rotary_factor": 0.3,
        "original_max_position_embeddings": 128,
        "rope_parameters": {"rope_type": "longrope", "short_factor": [1, 1.1, 1.3], "long_factor": [1, 2, 5]},
    },
    "smollm3": {"no_rope_layer_interval": 2},
}


def noise(name, shape, dtype=np.uint8):
    size = math.prod(shape) * np.dtype(dtype).itemsize
    return np.frombuffer(bytearray(hashlib.shake_128(name.encode()).digest(size)), dtype).reshape(shape)


def floats(name, shape, scale=0.5):
    """Within `scale` of zero. Each has eight bits, so every float type holds it."""
    return noise(name, shape, np.int8) * np.float32(scale / 128)


def _bfloat16(values):
    return "BF16", (values.view(np.uint32) >> 16).astype(np.uint16)


def _awq(name, outputs, inputs):
    return {
        "qweight": ("I32", noise(name, (inputs, outputs // 8), np.int32)),
        "qzeros": ("I32", noise(f"{name} zeros", (inputs // 32, outputs // 8), np.int32)),
        "scales": ("F16", floats(name, (inputs // 32, outputs), 1 / 16).astype(np.float16)),
    }


def _gptq(name, outputs, inputs):
    return {
        "qweight": ("I32", noise(name, (inputs // 4, outputs), np.int32)),
        "qzeros": ("I32", noise(f"{name} zeros", (inputs // 32, outputs // 4), np.int32)),
        "scales": ("F16", floats(name, (inputs // 32, outputs), 1 / 256).astype(np.float16)),
    }


def _fp8(name, outputs, inputs):
    codes = noise(name, (outputs, inputs)) & 0xBF  # None is NaN.
    return {"weight": ("F8_E4M3", codes), "weight_scale_inv": ("F32", np.float32([0.7]))}


def _mxfp4(name, outputs, inputs):
    return {
        "weight_blocks": ("U8", noise(name, (outputs, inputs // 32, 16))),
        "weight_scales": ("U8", 122 + noise(name, (outputs, inputs // 32)) % 3),
    }


SCHEMES = {
    "awq": (_awq, {"bits": 4, "group_size": 32}),
    "gptq": (_gptq, {"bits": 8, "group_size": 32, "checkpoint_format": "gptq_v2"}),
    "fp8": (_fp8, {}),
    "mxfp4": (_mxfp4, {}),
}


def save(folder, family, method=None):
    config = {"model_type": family.split()[0], **SIZES, **FAMILIES[family]}
    if method:
        config |= {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2, "head_dim": 16}
        config["quantization_config"] = {"quant_method": method, **SCHEMES[method][1]}
    tensors = {}
    for name, shape in shapes_of(describe(ModelConfig(config))).items():
        if method and "_proj" in name:
            parts = SCHEMES[method][0](name, *shape)
            tensors |= {name.replace("weight", part): stored for part, stored in parts.items()}
        else:
            tensors[name] = _bfloat16(floats(name, shape, 2 if len(shape) == 1 else 0.5))
    layout = {name: (dtype, array.shape, array.nbytes) for name, (dtype, array) in tensors.items()}
    write_safetensors(folder / "model.safetensors", layout, (array for _, array in tensors.values()))
    (folder / "config.json").write_text(json.dumps(config))

    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({token: id for id, token in enumerate(TOKENS)}, PAIRS))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def save_adapter(folder):
    """For `save(folder, "llama")`."""
    tensors = {"embed_tokens.lora_embedding_A": (3, len(TOKENS)), "embed_tokens.lora_embedding_B": (42, 3)}
    for module, outputs in {
        "layers.0.self_attn.k_proj": 22,
        "layers.1.mlp.up_proj": 37,
        "lm_head": len(TOKENS),
    }.items():
        tensors |= {f"{module}.lora_A.weight": (3, 42), f"{module}.lora_B.weight": (outputs, 3)}
    save_file({name: floats(name, shape) for name, shape in tensors.items()}, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 3, "use_rslora": True}))
    return folder


# For each type, where a block has its float16 scales, and how large they may be.
GGUF_SCALES = {
    "Q4_0": ([0], 2**-5),
    "Q4_1": ([0, 2], 2**-6),
    "Q5_0": ([0], 2**-6),
    "Q5_1": ([0, 2], 2**-7),
    "Q8_0": ([0], 2**-9),
    "Q4_K": ([0, 2], 2**-11),
    "Q5_K": ([0, 2], 2**-12),
    "Q6_K": ([208], 2**-13),
    "IQ4_NL": ([0], 2**-9),
    "IQ4_XS": ([0], 2**-13),
    "Q2_K": ([80, 82], 2**-7),
}


def _gguf_matrix(name, kind, outputs, inputs=256):
    if kind in ("F32", "F16"):
        return floats(name, (outputs, inputs), 0.25).astype(np.float32 if kind == "F32" else np.float16)
    stored_type = gguf.GGMLQuantizationType[kind]
    values, size = gguf.GGML_QUANT_SIZES[stored_type]
    blocks = noise(name, (outputs * inputs // values, size))
    if kind == "MXFP4":
        blocks[:, 0] = 121 + blocks[:, 0] % 3
    else:
        places, largest = GGUF_SCALES[kind]
        for at in places:
            blocks[:, at : at + 2] = floats(f"{name} {at}", (len(blocks), 1), largest).astype("<f2").view(np.uint8)
    return blocks.reshape(outputs, -1), stored_type


def save_gguf(path):
    """A Llama in which the matrices take every type in turn."""
    rows = {"attn_q": 256, "attn_k": 32, "attn_v": 32, "attn_output": 256, "ffn_gate": 256, "ffn_up": 256}
    rows = {f"blk.{layer}.{name}": size for layer in (0, 1) for name, size in (rows | {"ffn_down": 256}).items()}
    kinds = itertools.cycle([*GGUF_SCALES, "MXFP4", "F16", "F32"])
    tensors = {name: _gguf_matrix(name, next(kinds), size) for name, size in rows.items()}
    tensors["token_embd"] = _gguf_matrix("token_embd", "Q6_K", len(TOKENS))
    norms = ["output_norm", *(f"blk.{layer}.{name}_norm" for layer in (0, 1) for name in ("attn", "ffn"))]
    tensors |= {name: floats(name, (256,), 2) for name in norms}
    keys = {
        "general.architecture": "llama",
        "llama.block_count": 2,
        "llama.context_length": 512,
        "llama.embedding_length": 256,
        "llama.feed_forward_length": 256,
        "llama.attention.head_count": 8,
        "llama.attention.head_count_kv": 1,
        "llama.attention.layer_norm_rms_epsilon": 1e-5,
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": TOKENS,
        "tokenizer.ggml.merges": list(map(" ".join, PAIRS)),
        "tokenizer.ggml.eos_token_id": 1,
    }
    return Gguf(keys, {f"{name}.weight": tensor for name, tensor in tensors.items()}).write(path)
