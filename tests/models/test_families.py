"""Each family on small random checkpoints that Transformers writes, with sequences longer than its window."""

import json

import pytest
import torch
import transformers
from helpers import assert_exact, assert_repeats, essence, ids, run
from reference import Oracle
from tiny_models import VOCAB_SIZE, _save, save_family

from oddsmith import LLM

WINDOW = {"sliding_window": 37}
QWEN = {"use_sliding_window": True, "max_window_layers": 1, **WINDOW}
GEMMA = {"head_dim": 12, "query_pre_attn_scalar": 20, **WINDOW}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 22}
TRAINED = {"original_max_position_embeddings": 128}
LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1, 1.1, 1.3],
    "long_factor": [1, 2, 5],
    "partial_rotary_factor": 0.6,
}
GEMMA_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 3000.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
}


def scaled(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, "factor": 4.0, **settings}}


CASES = [
    ("llama", scaled("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **TRAINED)),
    ("llama", scaled("linear")),
    ("llama", scaled("yarn", **TRAINED)),
    ("qwen2", QWEN | scaled("yarn", mscale=2.0, mscale_all_dim=0.5, beta_fast=4.0, truncate=False, **TRAINED)),
    ("qwen2", WINDOW),
    ("qwen3", QWEN | {"head_dim": 16, "attention_bias": True}),
    ("qwen3_moe", EXPERTS | {"norm_topk_prob": True}),
    ("qwen3_moe", EXPERTS | WINDOW | {"use_sliding_window": True, "mlp_only_layers": [0]}),
    ("mistral", WINDOW | {"head_dim": 14}),
    ("mistral", {"sliding_window": None}),
    ("gemma2", GEMMA | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 5.0}),
    ("gemma3_text", GEMMA | {"num_hidden_layers": 7, "rope_parameters": GEMMA_ROPE}),
    ("phi3", WINDOW),
    ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 320}),
    ("smollm3", WINDOW | {"use_sliding_window": True, "no_rope_layer_interval": 2}),
]


def respell(file):
    """As Transformers 4 wrote it."""
    config = json.loads(file.read_text())
    rope = config.pop("rope_parameters")
    if "full_attention" in rope:
        config["rope_local_base_freq"], rope = rope["sliding_attention"]["rope_theta"], rope["full_attention"]
    config |= {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    rope["type"] = rope.pop("rope_type")
    config |= {"rope_scaling": None if rope["type"] == "default" else rope, "torch_dtype": config.pop("dtype")}
    if "num_local_experts" in config:
        config["num_experts"] = config.pop("num_local_experts")
    file.write_text(
        json.dumps({key: value for key, value in config.items() if key not in ("layer_types", "no_rope_layers")})
    )


@pytest.mark.parametrize(("family", "options"), CASES)
def test_family(tmp_path, family, options):
    folder = save_family(tmp_path, family, **json.loads(json.dumps(options)))
    oracle = Oracle(folder, attn_implementation="eager", experts_implementation="eager")
    for backend in ("native", "torch"):
        assert_exact(LLM(folder, max_logprobs=-1, max_num_batched_tokens=77, backend=backend), oracle, ids(300))
    assert_repeats(folder)
    if torch.cuda.is_available():
        assert_repeats(folder, device="cuda")
    assert_repeats(folder, quantization="int8", kv_cache_dtype="float16")
    before = run(LLM(folder), ids(100), seed=0, logprobs=1)
    respell(folder / "config.json")
    assert essence(run(LLM(folder), ids(100), seed=0, logprobs=1)) == essence(before)


@pytest.mark.parametrize("names", [{}, {"model_type": "mistral", "architectures": ["MistralForCausalLM"]}])
def test_ministral_has_windows_in_some_layers(tmp_path, names):
    layers = ["full_attention", "sliding_attention"]
    file = save_family(tmp_path, "ministral", layer_types=layers, head_dim=10, **WINDOW) / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | names))
    assert_exact(LLM(tmp_path, max_logprobs=-1), Oracle(tmp_path, attn_implementation="eager"), ids(200))


def test_max_model_len_picks_longropes_factors(tmp_path):
    folder = save_family(tmp_path, "phi3", rope_parameters=dict(LONGROPE), **TRAINED)
    assert LLM(folder).llm_engine.max_model_len == 128
    assert_exact(LLM(folder, max_logprobs=-1, max_model_len=512), Oracle(folder), ids(200))


def test_gemma3_with_a_vision_tower(tmp_path):
    sizes = {"hidden_size": 24, "intermediate_size": 30, "num_hidden_layers": 2, "num_attention_heads": 4}
    text = sizes | GEMMA | {"vocab_size": VOCAB_SIZE, "max_position_embeddings": 512}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=sizes | {"image_size": 32}, mm_tokens_per_image=4
    )
    assert_exact(LLM(_save(tmp_path, config, torch.bfloat16), max_logprobs=-1), Oracle(tmp_path), ids(100))
