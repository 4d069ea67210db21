"""Every logprob against Transformers in float64."""

import numpy as np
import pytest
import safetensors.torch
import torch
from helpers import assert_exact, first, ids, run
from reference import Oracle
from tiny_models import PROSE, save_gpt2, save_llama

from oddsmith import LLM, SamplingParams
from oddsmith.backends.native.kernels import supported_isas


@pytest.mark.parametrize(
    ("save", "options"),
    [
        (save_llama, {}),
        (save_llama, {"dtype": torch.float16, "tie_word_embeddings": True, "num_key_value_heads": 6}),
        (save_llama, {"dtype": torch.float32, "attention_bias": True, "mlp_bias": True, "head_dim": 18}),
        (save_llama, {"max_shard_size": "30KB", "hidden_act": "gelu", "rope_theta": 500.0, "rms_norm_eps": 0.1}),
        (save_gpt2, {}),
        (save_gpt2, {"dtype": torch.bfloat16, "n_inner": 50, "activation_function": "relu"}),
        (save_gpt2, {"scale_attn_weights": False, "tie_word_embeddings": False}),
    ],
)
def test_random_models(tmp_path, monkeypatch, save, options):
    oracle = Oracle(save(tmp_path, **options))
    for isa in supported_isas():
        monkeypatch.setenv("ODDSMITH_ISA", isa)
        assert_exact(LLM(tmp_path, max_logprobs=-1, max_num_batched_tokens=77), oracle, ids(200))


def test_mixed_types_in_one_projection(tmp_path):
    file = save_llama(tmp_path) / "model.safetensors"
    tensors = {
        name: t.half() if "k_proj" in name else t for name, t in safetensors.torch.load(file.read_bytes()).items()
    }
    safetensors.torch.save_file(tensors, file, {"format": "pt"})
    assert_exact(LLM(tmp_path, max_logprobs=-1), Oracle(tmp_path), ids(30))


@pytest.mark.real
@pytest.mark.parametrize(
    "name",
    [
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        pytest.param("HuggingFaceTB/SmolLM2-360M-Instruct", marks=pytest.mark.slow),
        "openai-community/gpt2",
        pytest.param("distilbert/distilgpt2", marks=pytest.mark.slow),
        "ibm-granite/granite-4.0-350m",
    ],
)
def test_real_models(name):
    llm, oracle = LLM(name, max_logprobs=-1), Oracle(name)
    tokens = llm.get_tokenizer().encode(PROSE)
    assert tokens == oracle.tokenizer.encode(PROSE)
    assert len(tokens) >= 500
    assert_exact(llm, oracle, tokens[:500])
    greedy = first(llm, tokens[:20], temperature=0, max_tokens=24, ignore_eos=True)
    (expected,) = oracle.generate(tokens[:20], max_new_tokens=24)
    assert greedy.token_ids == expected
    assert greedy.text == oracle.tokenizer.decode(expected, skip_special_tokens=True)
    if oracle.tokenizer.chat_template:
        messages = [{"role": "user", "content": "What is 12 + 30?"}]
        (reply,) = llm.chat(messages, SamplingParams(max_tokens=1), use_tqdm=False)
        assert reply.prompt == oracle.tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True
        )


@pytest.mark.real
def test_a_model_that_float32_itself_cannot_hold_to_the_bound():
    name = "EleutherAI/pythia-160m"
    llm, oracle = LLM(name, max_logprobs=-1, device="cpu"), Oracle(name)
    tokens = llm.get_tokenizer().encode(PROSE)[:200]
    exact = oracle.logprobs(tokens)[:-1]
    oracle.model.float()
    float32_error = np.abs(oracle.logprobs(tokens)[:-1] - exact).max()
    error = np.abs(run(llm, tokens, max_tokens=0, prompt_logprobs=-1).prompt_logprobs.arrays.full[1:] - exact).max()
    print(f"largest error: {error:.2g}; Transformers in float32: {float32_error:.2g}")
    assert float32_error > 1e-3
    assert error < 2 * float32_error  # Two orders of summation round differently, and so only alike in size.


@pytest.mark.real
@pytest.mark.parametrize("size", ["135M", "360M"])
def test_lossy_options_keep_the_perplexity(size):
    exact, *lossy = (
        LLM(f"HuggingFaceTB/SmolLM2-{size}-Instruct", **options).perplexity(PROSE, use_tqdm=False)[0].perplexity
        for options in ({}, {"quantization": "int8"}, {"kv_cache_dtype": "float16"})
    )
    print(exact, *lossy)
    assert exact not in lossy
    assert lossy == [pytest.approx(exact, rel=0.02), pytest.approx(exact, rel=0.001)]
