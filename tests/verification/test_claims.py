"""A claim saves steps, and never changes a result."""

import random

import pytest
import recent_models
from helpers import essence, ids, with_blocks
from random_requests import random_options

from oddsmith import LLM, SamplingParams
from oddsmith.decoding.claims import with_claims
from oddsmith.engine.core import EngineCore
from oddsmith.frontend.frontend import Ask


def run_claimed(llm, prompts, params, claims):
    engine = llm._engine
    requests = engine.admit_final(list(map(Ask, prompts, params)))
    claimed = [with_claims(one, own, engine.config.vocab_size) for one, own in zip(requests, claims, strict=True)]
    outputs = dict(engine.run(claimed))
    return [outputs[index] for index in range(len(prompts))]


def damaged(tokens, rng):
    at = rng.randrange(len(tokens))
    wrong = [*tokens[:at], rng.choice([5, -1, 10**6]), *tokens[at + 1 :]]
    return rng.choice([tokens, tokens, tokens[:at], tokens + ids(40), wrong])


def assert_claims_change_nothing(llm, count):
    rng = random.Random(0)
    prompts = [ids(rng.randint(1, 50), seed % 5) for seed in range(count)]
    params = [random_options(rng) for _ in prompts]
    plain = llm.generate(prompts, params, use_tqdm=False)
    claims = [[damaged(one.token_ids, rng) for one in output.outputs] for output in plain]
    llm.reset_prefix_cache()
    for _ in ("cold", "cached"):
        assert list(map(essence, run_claimed(llm, prompts, params, claims))) == list(map(essence, plain))
    assert llm.llm_engine.get_stats().num_held_blocks == 0


def test_in_a_crowd(llm):
    assert_claims_change_nothing(llm, 60)


def test_in_scraps_with_little_memory(llm):
    assert_claims_change_nothing(with_blocks(llm, 14, max_num_batched_tokens=7, enable_prefix_caching=False), 20)


@pytest.mark.parametrize("family", ["qwen3_5", "gpt_oss"])
def test_with_recurrent_states_and_windows(family, tmp_path):
    folder = recent_models.save_recent(tmp_path, family)
    assert_claims_change_nothing(LLM(folder, max_logprobs=-1, max_num_batched_tokens=29), 15)


def test_a_true_claim_takes_one_step(llm, monkeypatch):
    params = SamplingParams(seed=1, max_tokens=100, ignore_eos=True, repetition_penalty=1.2)
    (plain,) = llm.generate([ids(20)], params, use_tqdm=False)
    llm.reset_prefix_cache()
    steps, step = [], EngineCore.step
    monkeypatch.setattr(EngineCore, "step", lambda core: steps.append(1) or step(core))
    (claimed,) = run_claimed(llm, [ids(20)], [params], [[plain.outputs[0].token_ids]])
    assert (essence(claimed), len(steps)) == (essence(plain), 1)
