"""The families with recurrent layers, sinks or wrappers: exact, and the same bits however a text is computed."""

import copy
import random

import pytest
import torch
import transformers
from helpers import assert_exact, assert_repeats, essence, ids, with_blocks
from quantizers import save_tensors
from random_requests import random_options
from recent_models import TEXT_MODELS, VISION, save_recent
from reference import Oracle
from safetensors.torch import load_file
from tiny_models import SIZES, _save

from oddsmith import LLM, ModelLoadError, SamplingParams, StructuredOutputsParams
from oddsmith.models.config import ModelConfig
from oddsmith.models.families import describe

EAGER = {"attn_implementation": "eager", "experts_implementation": "eager"}


@pytest.fixture(scope="module", params=TEXT_MODELS)
def folder(request, tmp_path_factory):
    return save_recent(tmp_path_factory.mktemp(request.param), request.param)


def test_exact(folder):
    oracle = Oracle(folder, **EAGER)
    for backend in ("native", "torch"):
        assert_exact(LLM(folder, max_logprobs=-1, max_num_batched_tokens=77, backend=backend), oracle, ids(300))


def test_chunked_and_rescored(folder):
    assert_repeats(folder)
    assert_repeats(folder, quantization="int8", kv_cache_dtype="float16")


def test_cached_preempted_speculated_and_forked(folder):
    rng, fields = random.Random(0), {"seed": 0, "max_tokens": 30, "ignore_eos": True, "logprobs": 2}
    params = [
        SamplingParams(n=3, **fields),
        SamplingParams(best_of=3, use_beam_search=True, **fields),
        SamplingParams(structured_outputs=StructuredOutputsParams(regex="[a-c]{3}, the cats sat, [a-c]+"), **fields),
        SamplingParams(allowed_token_ids=[5, 6], **fields),  # Drafts are often right, and often wrong.
        *(random_options(rng) for _ in range(6)),
    ]
    prompts = [ids(rng.randint(40, 120), rng.randrange(2)) + ids(rng.randint(1, 20), 10 + i) for i in range(10)]
    alone = LLM(folder, max_logprobs=-1, enable_prefix_caching=False, num_speculative_tokens=0, num_threads=1)
    expected = [
        essence(alone.generate([prompt], own, use_tqdm=False)[0]) for prompt, own in zip(prompts, params, strict=True)
    ]

    roomy = LLM(folder, max_logprobs=-1, max_num_batched_tokens=16)
    footprint = roomy._engine.config.footprint
    cramped = with_blocks(roomy, footprint.pages_for(170) + 4 * footprint.pages_for(1), max_num_batched_tokens=16)
    for engine in (roomy, cramped):
        assert list(map(essence, engine.generate(prompts, params, use_tqdm=False))) == expected
        assert engine.llm_engine.get_stats().num_held_blocks == 0
    assert cramped.llm_engine.get_stats().num_preemptions
    one_by_one = [roomy.generate([prompt], own, use_tqdm=False)[0] for prompt, own in zip(prompts, params, strict=True)]
    assert list(map(essence, one_by_one)) == expected
    assert all(output.num_cached_tokens >= len(output.prompt_token_ids) - 8 for output in one_by_one)


def test_experts_that_share_a_tensor(tmp_path):
    file = save_recent(tmp_path, "qwen3_5_moe") / "model.safetensors"
    oracle, tensors = Oracle(tmp_path, **EAGER), load_file(file)
    tensors = {name: tensor for name, tensor in tensors.items() if ".experts." not in name}
    stacks = {name: tensor.bfloat16() for name, tensor in oracle.model.state_dict().items() if ".experts." in name}
    assert {tensor.ndim for tensor in stacks.values()} == {3}
    save_tensors(tmp_path, tensors | stacks)
    assert_exact(LLM(tmp_path, max_logprobs=-1), oracle, ids(40))


def test_lfm2_with_a_vision_tower(tmp_path):
    text = transformers.Lfm2Config(**SIZES | TEXT_MODELS["lfm2"][1])
    config = transformers.Lfm2VlConfig(text_config=text, vision_config=VISION.copy(), projector_hidden_size=16)
    _save(tmp_path, config, torch.bfloat16)
    assert_exact(LLM(tmp_path, max_logprobs=-1), Oracle(tmp_path, **EAGER), ids(40))


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("granite4", "layer_types", ["mamba", "attention"]),
        ("granite4", "num_local_experts", 4),
        ("gpt_oss", "swiglu_limit", 10),
        ("gemma4", "use_bidirectional_attention", "all"),
        ("gemma4", "num_kv_shared_layers", 5),
        ("qwen3_5", "linear_num_key_heads", 4),
        ("qwen3_5", "attn_output_gate", False),
        ("lfm2", "layer_types", ["conv", "sliding_attention", "conv"]),
    ],
)
def test_settings_that_would_give_other_numbers_are_refused(name, key, value):
    model_type, settings = TEXT_MODELS[name]
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(SIZES | settings)).to_dict()
    describe(ModelConfig(config))
    with pytest.raises(ModelLoadError, match=key):
        describe(ModelConfig(config | {key: value}))
