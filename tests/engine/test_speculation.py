"""Guessing changes how many steps a request takes, and nothing else."""

import random

import pytest
from helpers import assert_joins_to, drain, essence, forcing, ids, run, stream, with_blocks

from oddsmith import LLM, SamplingParams
from oddsmith.engine.proposers import NgramProposer


@pytest.fixture(scope="module")
def plain(tiny):
    return LLM(tiny, max_logprobs=-1, num_speculative_tokens=0)


@pytest.mark.parametrize(
    ("prompt", "fields"),
    [
        (ids(60), {"logits_processors": [forcing(ids(60)[5:])]}),
        ("The", {"structured_outputs": {"regex": "(Nothing here is left to choose, but for a digit: [0-9]){2}"}}),
    ],
)
def test_repeats_and_forced_tokens_save_steps(llm, plain, prompt, fields):
    fields = {"max_tokens": 100, "seed": 0, "logprobs": 2, **fields}
    deltas, expected = stream(llm, prompt, **fields), run(plain, prompt, **fields)
    assert_joins_to(deltas, expected)
    assert len(deltas) < len(expected.outputs[0].token_ids) / 2


@pytest.mark.parametrize("seed", range(25))
def test_any_guesses_give_the_same_bits(llm, plain, seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(
        NgramProposer,
        "_look_up",
        lambda self, sample, most: rng.choices([70, 70, 70, 71], k=rng.randint(0, most)),
    )
    engine = with_blocks(llm, rng.choice([6, 9, 40]), max_num_batched_tokens=rng.choice([5, 64])).llm_engine
    requests = {}
    for name in "abcd":
        fields = {"allowed_token_ids": [70, 71], "logit_bias": {70: 3}, "temperature": 3, "seed": rng.randrange(9)}
        fields |= {"n": rng.randint(1, 2), "max_tokens": rng.randint(1, 50), "logprobs": 1, "prompt_logprobs": 1}
        fields |= rng.choice([{}, {"stop": llm.get_tokenizer().decode([71] * 3)}, {"frequency_penalty": 0.2}])
        requests[name] = ids(rng.randint(1, 20)) + [70] * rng.randrange(12), fields
        engine.add_request(name, requests[name][0], SamplingParams(**fields))
    outputs = {output.request_id: output for output in drain(engine)}
    for name, (prompt, fields) in requests.items():
        assert essence(outputs[name]) == essence(run(plain, prompt, **fields))
    assert engine.get_stats().num_held_blocks == 0
