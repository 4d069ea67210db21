"""The families with recurrent layers, sinks or wrappers: exact, and the same bits however a text is computed."""

import random

import pytest
from helpers import assert_exact, assert_repeats, essence, ids, with_blocks
from random_requests import random_options
from recent_models import TEXT_MODELS, save_recent
from reference import Oracle

from oddsmith import LLM, SamplingParams, StructuredOutputsParams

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
