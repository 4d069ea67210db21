import json
import random

import numpy as np
import pytest
from helpers import essence, first, ids, run, with_blocks
from random_requests import assert_obeyed, random_options
from tiny_models import PROSE

from oddsmith import LLM, SamplingParams


@pytest.mark.parametrize("seed", range(8))
def test_random_options_in_a_crowd_equal_their_solo_runs(llm, tiny, seed):
    rng = random.Random(seed)
    prompts = [ids(rng.randint(0, 50), rng.randrange(3)) + ids(rng.randint(1, 20), 10 + i) for i in range(24)]
    params = [random_options(rng) for _ in prompts]
    alone = LLM(tiny, max_logprobs=-1, enable_prefix_caching=False, num_threads=1)
    expected = [alone.generate([prompt], own, use_tqdm=False)[0] for prompt, own in zip(prompts, params, strict=True)]
    for own, output in zip(params, expected, strict=True):
        assert_obeyed(own, output)

    options = {"max_num_batched_tokens": rng.choice([5, 16, 64]), "max_num_seqs": rng.choice([3, 64]), "num_threads": 3}
    cramped = with_blocks(llm, 10, enable_prefix_caching=seed % 4 > 0, **options)
    for engine in (llm, llm, cramped):
        outputs = engine.generate(prompts, params, use_tqdm=False)
        assert list(map(essence, outputs)) == list(map(essence, expected))
        assert engine.llm_engine.get_stats().num_held_blocks == 0
    assert cramped.llm_engine.get_stats().num_preemptions


def test_scoring_under_preemption(llm):
    prompts = [ids(3, 1), ids(3, 2), *(ids(length, length) for length in (16, 17, 18))]
    params = [SamplingParams(seed=0, max_tokens=40, ignore_eos=True, prompt_logprobs=1)] * 5
    cramped = with_blocks(llm, 5, max_num_batched_tokens=8)
    outputs = cramped.generate(prompts, params, use_tqdm=False)
    assert cramped.llm_engine.get_stats().num_preemptions
    assert [len(output.prompt_logprobs) for output in outputs] == [3, 3, 16, 17, 18]
    assert list(map(essence, outputs)) == list(map(essence, llm.generate(prompts, params, use_tqdm=False)))


def test_seeds(llm, tiny):
    def samples(engine):
        return [output.outputs[0].token_ids for output in engine.generate([[5]] * 2, use_tqdm=False)]

    assert len({json.dumps(tokens) for tokens in samples(LLM(tiny)) + samples(LLM(tiny))}) == 4
    assert samples(LLM(tiny, seed=3)) == samples(LLM(tiny, seed=3))
    drawn = run(llm, [5], n=3)
    assert [first(llm, [5], seed=drawn.seed + i).token_ids for i in range(3)] == [c.token_ids for c in drawn.outputs]


@pytest.mark.real
def test_a_real_model_gives_the_same_bits_every_way(smol):
    tokens = smol.get_tokenizer().encode(PROSE)
    prompt, options = tokens[:70], {"seed": 1, "top_p": 0.9, "max_tokens": 24, "ignore_eos": True, "logprobs": 5}
    params = SamplingParams(prompt_logprobs=5, **options)
    smol.reset_prefix_cache()
    cold, cached = (smol.generate([prompt], params, use_tqdm=False)[0] for _ in range(2))
    assert (cold.num_cached_tokens, cached.num_cached_tokens) == (0, 70)
    assert essence(cached) == essence(cold)

    cramped = with_blocks(smol, 9, num_threads=1, max_num_batched_tokens=13, enable_prefix_caching=False)
    for engine in (cramped, LLM("HuggingFaceTB/SmolLM2-135M-Instruct", num_threads=3)):
        crowd = engine.generate([tokens[100:115], tokens[200:231], prompt, tokens[:40]], params, use_tqdm=False)
        assert essence(crowd[2]) == essence(cold)
    assert cramped.llm_engine.get_stats().num_preemptions

    generated = cold.outputs[0]
    rescored = run(cramped, prompt + generated.token_ids, max_tokens=0, prompt_logprobs=5).prompt_logprobs
    assert rescored[70:] == generated.logprobs
    assert np.isfinite(generated.logprobs.arrays.top_values).all()
