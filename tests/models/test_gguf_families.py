"""Each family from a GGUF file, against Transformers on the checkpoint that the file was made from."""

import copy
import logging

import numpy as np
import pytest
import torch
import transformers
from helpers import assert_exact, ids
from recent_gguf import convert_recent
from recent_models import TEXT_MODELS, save_recent
from reference import Oracle
from tiny_gguf import Type, convert
from tiny_models import PROSE, save_family, save_gpt2

from oddsmith import LLM

WINDOW = {"sliding_window": 37}
GEMMA = {"head_dim": 12, "query_pre_attn_scalar": 12, **WINDOW}
# llama.cpp knows Gemma's largest models by their depth, and scales their queries differently.
GEMMA_27B = {"head_dim": 4, "query_pre_attn_scalar": 6, "hidden_size": 12, "num_attention_heads": 2, **WINDOW}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True}
LONGROPE = {
    "rope_parameters": {
        "rope_type": "longrope",
        "short_factor": [1, 1.1, 1.3],
        "long_factor": [1, 2, 5],
        "partial_rotary_factor": 0.6,
    },
    "original_max_position_embeddings": 128,
}
GEMMA_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 3000.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
}


def stretched(kind, **settings):
    settings |= {"rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 128}
    return {"rope_parameters": {"rope_type": kind, **settings}}


CASES = [
    ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    ("llama", stretched("llama3", low_freq_factor=1.0, high_freq_factor=4.0)),
    ("mistral", WINDOW | {"head_dim": 14}),
    ("ministral", WINDOW | {"head_dim": 10, "layer_types": ["full_attention", "sliding_attention"]}),
    ("qwen2", stretched("yarn", beta_fast=4.0, truncate=False)),
    ("qwen3", {"head_dim": 16}),
    ("qwen3_moe", EXPERTS),
    ("gemma2", GEMMA | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 5.0}),
    ("gemma2", GEMMA_27B | {"num_hidden_layers": 46}),
    ("gemma3_text", GEMMA | {"num_hidden_layers": 7, "rope_parameters": GEMMA_ROPE}),
    ("gemma3_text", GEMMA_27B | {"num_hidden_layers": 62}),
    ("phi3", WINDOW),
    ("phi3", LONGROPE),
    ("smollm3", {"no_rope_layer_interval": 2}),
]


def assert_is(folder, stored, length=100, **options):
    llm = LLM(stored.write(folder / "model.gguf"), max_logprobs=-1, num_threads=1, **options)
    assert_exact(llm, Oracle(folder, attn_implementation="eager", experts_implementation="eager"), ids(length))
    return llm


@pytest.mark.parametrize(("family", "options"), CASES)
def test_family(tmp_path, family, options):
    folder = save_family(tmp_path, family, **copy.deepcopy(options))
    assert_is(folder, convert(folder))


@pytest.mark.parametrize("name", TEXT_MODELS)
def test_recent_family(tmp_path, name):
    unstored = {"routed_scaling_factor": 1.0} if name == "lfm2_moe" else {}
    assert_is(save_recent(tmp_path, name, wrapped=False, **unstored), convert_recent(tmp_path), 150)


def test_qwen3_5_with_merged_tensors_and_a_prediction_head(tmp_path):
    stored = convert_recent(save_recent(tmp_path, "qwen3_5", wrapped=False))
    for merged, parts in {
        "attn_qkv_gate": ("attn_qkv", "attn_gate"),
        "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    }.items():
        stored.tensors[f"blk.0.{merged}.weight"] = np.vstack(
            [stored.tensors.pop(f"blk.0.{part}.weight") for part in parts]
        )
    recurrent = [*stored.keys["qwen35.attention.recurrent_layers"], False]
    keys = {"qwen35.block_count": 5, "qwen35.nextn_predict_layers": 1, "qwen35.attention.recurrent_layers": recurrent}
    assert_is(tmp_path, stored.changed(keys, {"blk.4.nextn.enorm.weight": np.ones(60, np.float32)}), backend="torch")


def test_gpt_oss_is_not_truncated_where_its_file_does_not_say(tmp_path):
    stored = convert_recent(save_recent(tmp_path, "gpt_oss"))
    assert_is(tmp_path, stored.changed({"gpt-oss.rope.scaling.yarn_truncate": None}))


def test_gpt2(tmp_path):
    assert_is(save_gpt2(tmp_path), convert(tmp_path))


def test_max_model_len_picks_the_long_factors(tmp_path):
    folder = save_family(tmp_path, "phi3", **copy.deepcopy(LONGROPE))
    assert_is(folder, convert(folder), 200, max_model_len=512)
    assert LLM(folder / "model.gguf").llm_engine.max_model_len == 128


def test_what_llama_cpp_does_not_store_takes_its_values(tmp_path):
    folder = save_family(tmp_path / "smol", "smollm3", num_hidden_layers=5)
    assert_is(folder, convert(folder).changed({"smollm3.attention.rope_pattern": None}))
    folder = save_family(tmp_path / "gemma", "gemma3_text", **GEMMA, layer_types=["full_attention"] * 2)
    assert_is(folder, convert(folder).changed({"gemma3.attention.sliding_window": None}))


def test_hf_overrides_restore_a_window(tmp_path):
    stored = convert(save_family(tmp_path, "mistral", **WINDOW)).changed({"llama.attention.sliding_window": None})
    assert_is(tmp_path, stored, hf_overrides={"llama.attention.sliding_window": 37})
    assert_is(tmp_path, stored, hf_overrides={"model_type": "mistral", **WINDOW})


def test_queries_keys_and_values_that_the_converter_fused(tmp_path):
    stored = convert(save_family(tmp_path, "llama"))
    for at in ("blk.0", "blk.1"):
        separate = [stored.tensors.pop(f"{at}.attn_{part}.weight") for part in "qkv"]
        stored.tensors[f"{at}.attn_qkv.weight"] = np.concatenate(separate)
    assert_is(tmp_path, stored)


@pytest.mark.parametrize(("family", "options"), [("llama", {}), ("qwen3_moe", EXPERTS)])
@pytest.mark.parametrize("backend", ["native", "torch"])
def test_a_mix_of_types(tmp_path, family, options, backend):
    types = {"attn_q": Type.Q4_0, "attn_k": Type.Q5_1, "attn_v": Type.BF16, "attn_output": Type.F16}
    types |= {"ffn_gate_inp": None, "ffn_down_exps": Type.MXFP4, "ffn_up_exps": Type.Q4_1}
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
    folder = save_family(tmp_path, family, torch.float32, **sizes, **options)
    assert_is(folder, convert(folder, lambda name: types.get(name.split(".")[-2], Type.Q8_0)), backend=backend)


def test_types_without_a_kernel_are_widened_and_counted(tmp_path, caplog):
    types = {"ffn_up": Type.Q2_K, "ffn_gate": Type.Q3_K, "attn_q": Type.Q4_K, "output": Type.Q6_K}
    sizes = {"hidden_size": 256, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    stored = convert(save_family(tmp_path, "llama", **sizes), lambda name: types.get(name.split(".")[-2]))
    with caplog.at_level(logging.WARNING, "oddsmith"):
        config = assert_is(tmp_path, stored)._engine.config
    (line,) = caplog.messages
    assert "Q2_K, Q3_K, so" in line
    assert "64 KiB of memory" in line
    assert config.weight_formats == ("Q2_K", "Q3_K", "Q4_K", "Q6_K")
    kept = [each for name, each in stored.tensors.items() if not name.endswith(("ffn_up.weight", "ffn_gate.weight"))]
    kept_bytes = sum((each[0] if isinstance(each, tuple) else each).nbytes for each in kept)
    assert config.backend.memory - config.spare_memory == kept_bytes + (64 << 10)


@pytest.mark.real
@pytest.mark.slow
def test_real_weights_in_several_types(tmp_path):
    name, types = "HuggingFaceTB/SmolLM2-135M-Instruct", {"token_embd": Type.Q8_0, "attn_v": Type.Q5_1}
    transformers.AutoModelForCausalLM.from_pretrained(name).save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(name).save_pretrained(tmp_path)
    file = convert(tmp_path, lambda name: types.get(name.split(".")[-2], Type.Q4_0)).write(tmp_path / "model.gguf")
    exact, rounded = (LLM(file, tokenizer=name, max_logprobs=-1, activation_dtype=kind) for kind in ("float32", "int8"))
    assert_exact(exact, Oracle(tmp_path), exact.get_tokenizer().encode(PROSE)[:200])
    perplexities = [llm.perplexity(PROSE, use_tqdm=False)[0].perplexity for llm in (exact, rounded)]
    assert perplexities[1] == pytest.approx(perplexities[0], rel=0.02)
