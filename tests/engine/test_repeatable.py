import json
import random
import re

import numpy as np
import pytest
from helpers import essence, first, ids, run, with_blocks
from tiny_models import EOS, PROSE, TOKENS

from oddsmith import LLM, SamplingParams, StructuredOutputsParams


def favour_even(output_ids, logits):
    logits[len(output_ids) % 2 :: 2] += 1
    return logits


def random_options(rng):
    menu = {
        "temperature": rng.choice([0.3, 2.5]),
        "top_k": rng.randint(1, 50),
        "top_p": rng.uniform(0.1, 1),
        "min_p": rng.uniform(0, 0.3),
        "n": rng.randint(1, 3),
        "best_of": rng.randint(3, 5),
        "use_beam_search": True,
        "min_tokens": rng.randint(1, 6),
        "ignore_eos": True,
        "presence_penalty": rng.uniform(-2, 2),
        "frequency_penalty": rng.uniform(-2, 2),
        "repetition_penalty": rng.uniform(0.5, 2),
        "no_repeat_ngram_size": rng.randint(2, 3),
        "logit_bias": {EOS: 4, rng.randrange(TOKENS): 8},
        "allowed_token_ids": [EOS, *rng.sample(range(2, TOKENS), 300)],
        "bad_words": ["the", "a", "cat"],
        "stop": rng.sample(["e", "th", " w", "s "], 2),
        "stop_token_ids": rng.sample(range(2, TOKENS), 20),
        "include_stop_str_in_output": True,
        "structured_outputs": StructuredOutputsParams(regex="[a-z ]{4,30}"),
        "logits_processors": [favour_even],
        "extra_args": {"dry_multiplier": 1.0, "dry_allowed_length": 1},
        "logprobs": rng.choice([0, 3, 30, -1]),
        "prompt_logprobs": rng.choice([0, 3, 30, -1]),
        "logprobs_mode": rng.choice(["raw_logits", "processed_logprobs", "processed_logits"]),
        "entropy": True,
    }
    options = {name: value for name, value in menu.items() if rng.random() < 0.3}
    return SamplingParams(seed=rng.randrange(2**63), max_tokens=rng.randint(6, 24), **options)


def assert_obeyed(params, output):
    assert output.error is None
    assert len(output.outputs) == params.n or params.use_beam_search
    for completion in output.outputs:
        tokens, text = completion.token_ids, completion.text
        assert min(params.min_tokens, 1 if params.structured_outputs else 99) <= len(tokens) <= params.max_tokens
        assert set(tokens) <= set(params.allowed_token_ids or range(TOKENS))
        assert not set(tokens[:-1]) & {*params.stop_token_ids, *[EOS] * (not params.ignore_eos)}
        if not isinstance(completion.stop_reason, str):  # A stop string can cut a word short.
            assert not set(re.findall(r"[^\W_]+", text)) & set(params.bad_words)
        if not params.min_tokens:
            assert not any(stop in text[: -1 if params.include_stop_str_in_output else None] for stop in params.stop)
        if params.structured_outputs:
            complete = completion.finish_reason == "stop" and completion.stop_reason is None
            assert re.fullmatch("[a-z ]{4,30}" if complete else "[a-z ]{0,30}", text)
        if size := params.no_repeat_ngram_size:
            whole = output.prompt_token_ids + tokens
            grams = [tuple(whole[end - size : end]) for end in range(size, len(whole) + 1)]
            assert all(grams[i] not in grams[:i] for i in range(max(0, len(grams) - len(tokens)), len(grams)))
        if params.logprobs is not None:
            assert completion.logprobs.arrays.token_ids.tolist() == tokens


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
