"""Turns the checkpoints of recent_models.py into GGUF as llama.cpp's converter would."""

import re
from collections import defaultdict

import gguf
import numpy as np
import transformers
from safetensors.torch import load_file
from tiny_gguf import KEYS, Gguf, add_rotary, interleaved, tokenizer_keys

ARCHITECTURES = {
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "gemma4_text": "gemma4",
    "gemma4_unified_text": "gemma4",
    "gpt_oss": "gpt-oss",
    "lfm2_moe": "lfm2moe",
    "ministral3": "mistral3",
    "granitemoehybrid": "granite",
    "olmo3": "olmo2",
    "mixtral": "llama",
    "gpt_neox": "gptneox",
}
MORE_KEYS = {
    "expert_count": "num_local_experts",
    "expert_used_count": "top_k_experts",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "attention.layer_norm_rms_epsilon": "norm_eps",
    "attention.layer_norm_epsilon": "layer_norm_eps",
    "attention.scale": "attention_multiplier",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "use_parallel_residual": "use_parallel_residual",
    "leading_dense_block_count": "num_dense_layers",
    "shortconv.l_cache": "conv_L_cache",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}
SPECIAL_NAMES = {
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "layer_scalar": "layer_output_scale.weight",
    "self_attn.sinks": "attn_sinks.weight",
    "feed_forward.expert_bias": "exp_probs_b.bias",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "shared_mlp.input_linear.gate": "ffn_gate.weight",
    "shared_mlp.input_linear.up": "ffn_up.weight",
    "shared_mlp.output_linear.weight": "ffn_down.weight",
}
EXPERT_ROLES = {"w1": "gate", "w2": "down", "w3": "up"}


def convert_recent(folder):
    """From a checkpoint with no wrapper."""
    config = transformers.AutoConfig.from_pretrained(folder)
    architecture = ARCHITECTURES.get(config.model_type, config.model_type)
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, tensors, stacks = gguf.get_tensor_name_map(kind, config.num_hidden_layers), {}, defaultdict(dict)
    for given, stored in load_file(folder / "model.safetensors").items():
        for name, weight in _converted(config, architecture, given, stored.float().numpy()):
            layer, rest = re.fullmatch(r"(?:.*?layers\.(\d+)\.)?(.*)", name).groups()
            if expert := re.search(r"experts\.(?:(\d+)\.)?(\w+?)(?:_proj)?(_bias)?(?:\.weight)?$", rest):
                number, role, bias = expert.groups()
                stack = f"blk.{layer}.ffn_{EXPERT_ROLES.get(role, role)}_exps.{'bias' if bias else 'weight'}"
                stacks[stack] |= {int(number): weight} if number else dict(enumerate(weight))
            elif rest in SPECIAL_NAMES:
                tensors[f"blk.{layer}.{SPECIAL_NAMES[rest]}"] = weight
            else:
                tensors[names.get_name(name, (".weight", ".bias"))] = weight
    tensors |= {name: np.stack([stack[number] for number in sorted(stack)]) for name, stack in stacks.items()}
    keys = {f"{architecture}.{key}": value for key, value in _keys(config, architecture, tensors).items()}
    return Gguf({"general.architecture": architecture, **tokenizer_keys()}, tensors).changed(keys)


def _keys(config, architecture, tensors):
    values, kinds = config.to_dict(), getattr(config, "layer_types", None) or []
    keys = {key: values.get(name) for key, name in KEYS.items()}
    keys |= {key: values[name] for key, name in MORE_KEYS.items() if values.get(name) is not None}
    if "sliding_attention" in kinds and architecture != "gpt-oss":
        keys["attention.sliding_window_pattern"] = [kind == "sliding_attention" for kind in kinds]
    if architecture == "gemma4":
        return keys | _gemma_keys(config, tensors)
    add_rotary(config, keys, tensors)
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    keys["rope.scaling.yarn_attn_factor"] = rope.get("attention_factor")
    keys["rope.scaling.yarn_log_multiplier"] = rope.get("mscale_all_dim")
    keys["attention.temperature_scale"] = rope.get("llama_4_scaling_beta")
    if architecture.startswith("qwen35"):
        keys["ssm.inner_size"] = config.linear_num_value_heads * config.linear_value_head_dim
        keys["attention.recurrent_layers"] = [kind == "linear_attention" for kind in kinds]
        keys["rope.dimension_sections"] = [*rope["mrope_section"], 0]
    if architecture.startswith("lfm2"):
        keys["attention.head_count_kv"] = [0 if kind == "conv" else config.num_key_value_heads for kind in kinds]
        keys["feed_forward_length"] = len(tensors["blk.0.ffn_up.weight"])
    if config.model_type == "granitemoehybrid":
        keys |= {"attention.head_count_kv": [config.num_key_value_heads] * len(kinds), "ssm.conv_kernel": 4}
    return keys


def _gemma_keys(config, tensors):
    layers = [config.per_layer_config[index] for index in range(config.num_hidden_layers)]
    sliding, full = layers[0].head_dim, layers[-1].head_dim
    tensors["rope_freqs.weight"] = np.float32([1] * (full // 8) + [1e30] * (full // 2 - full // 8))
    sizes = ("attention.key_length", "attention.value_length", "rope.dimension_count")
    return {
        **dict.fromkeys(sizes, full),
        **{f"{key}_swa": sliding for key in sizes},
        "attention.head_count_kv": [layer.num_key_value_heads for layer in layers],
        "feed_forward_length": [len(tensors[f"blk.{index}.ffn_up.weight"]) for index in range(len(layers))],
        "rope.freq_base": 1e6,
        "rope.freq_base_swa": 1e4,
    }


def _converted(config, architecture, name, weight):
    """Gives (name, array) for each tensor that one becomes."""
    if name.startswith("mtp."):
        return []
    if architecture == "gpt-oss" and ".experts." in name:
        weight = weight if name.endswith("bias") else weight.transpose(0, 2, 1)
        if "gate_up" in name:
            return [(name.replace("gate_up", role), weight[:, at::2]) for at, role in enumerate(["gate", "up"])]
    if name.endswith("input_linear.weight"):
        return zip([name.replace("weight", role) for role in ("gate", "up")], np.split(weight, 2), strict=True)
    if architecture in ("llama", "mistral3", "granite"):
        weight = interleaved(config, name, weight)
    if "query_key_value" in name:
        weight = weight.reshape(config.num_attention_heads, 3, -1).swapaxes(0, 1).reshape(weight.shape)
    if architecture.startswith("qwen35"):
        weight = _qwen_tensor(config, name, weight)
    return [(name, weight.squeeze() if "conv" in name or "shared_expert_gate" in name else weight)]


def _qwen_tensor(config, name, weight):
    if "linear_attn" not in name:
        return weight + 1 if name.endswith("norm.weight") else weight
    key_heads, heads = config.linear_num_key_heads, config.linear_num_value_heads
    tiled = np.arange(heads).reshape(key_heads, -1).T.ravel()
    values = np.arange(heads * config.linear_value_head_dim).reshape(heads, -1)[tiled].ravel()
    if "in_proj_qkv" in name or "conv1d" in name:
        first = len(weight) - len(values)
        return weight[[*range(first), *(first + values)]]
    if "in_proj_z" in name or "out_proj" in name:
        return weight[values] if "in_proj_z" in name else weight[:, values]
    if name.endswith("norm.weight"):
        return weight
    return (-np.exp(weight) if name.endswith("A_log") else weight)[tiled]
