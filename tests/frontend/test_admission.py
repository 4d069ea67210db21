import dataclasses
import functools
import math

import numpy as np
import pytest
from helpers import essence, first, ids, run
from tiny_models import VOCAB_SIZE

from oddsmith import LLM, BeamSearchParams, InvalidRequestError, SamplingParams


@pytest.fixture(scope="module")
def strict(tiny):
    return LLM(tiny, max_model_len=32, max_result_bytes=1 << 20)


@pytest.mark.parametrize(
    ("params", "param", "message"),
    [
        ({"logit_bias": {"AI": -100}}, "logit_bias", "integers from 0 to .*'AI'"),
        ({"logit_bias": {"9000000": 3}}, "logit_bias", "from 0 to 402; got 9000000"),
        ({"logit_bias": {3: math.inf}}, "logit_bias", "finite"),
        *[({name: [VOCAB_SIZE]}, name, "from 0 to 402") for name in ("allowed_token_ids", "stop_token_ids")],
        *[({"logprob_token_ids": bad}, "logprob_token_ids", "token id") for bad in ([403], [-1], [1.0], [True], [])],
        ({"temperature": -1}, "temperature", "at least 0"),
        ({"top_p": 0}, "top_p", "above 0, at most 1"),
        ({"n": 2, "temperature": 0}, "n", "temperature 0"),
        ({"n": 3, "best_of": 2}, "best_of", "at least n"),
        ({"min_tokens": 17}, "min_tokens", "at most max_tokens"),
        ({"stop": ""}, "stop", "1 to 1024"),
        ({"stop": "a", "detokenize": False}, "stop", "detokenize"),
        ({"bad_words": ["  "]}, "bad_words", "whitespace"),
        ({"logprobs": 5_000_000}, "logprobs", "at most 20.*max_logprobs"),
        ({"prompt_logprobs": -1}, "prompt_logprobs", "at most 20.*max_logprobs"),
        ({"logprobs": 1, "logprob_token_ids": [1, 2]}, "logprobs", "length of"),
        ({"length_penalty": 2}, "length_penalty", "use_beam_search"),
        ({"use_beam_search": True, "best_of": 257}, "best_of", "at most 256.*max_beam_width"),
        ({"logits_processors": [lambda logits: logits]}, "logits_processors", "output_ids, logits"),
        ({"n": 1000, "max_tokens": 30, "logprobs": 20}, "max_result_bytes", "MiB or more.*1 MiB.*max_result_bytes"),
        ({"allowed_token_ids": [VOCAB_SIZE - 1]}, "allowed_token_ids", "No first token"),
        ({"allowed_token_ids": [1], "min_tokens": 1}, "allowed_token_ids", "allowed_token_ids and min_tokens"),
    ],
)
def test_refusals_name_the_field(strict, params, param, message):
    with pytest.raises(InvalidRequestError, match=message) as caught:
        run(strict, "The", **params)
    assert caught.value.param == param
    assert run(strict, "The").finished


DEEP = functools.reduce(lambda inner, _: [inner], range(5000), [])


@pytest.mark.parametrize("name", [field.name for field in dataclasses.fields(SamplingParams)])
@pytest.mark.parametrize("value", [math.nan, -math.inf, 1e39, 10**5000, "\ud800", b"1", 1j, DEEP, object()], ids=type)
def test_every_field_refuses_nonsense(name, value):
    with pytest.raises(InvalidRequestError) as caught:
        SamplingParams(**{name: value})
    assert caught.value.param == name
    assert len(str(caught.value).encode()) < 300


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("", "empty"),
        ({"prompt_token_ids": []}, "empty"),
        (ids(32), "32 tokens, and max_model_len=32"),
        ("x" * 50_000_000, "50000000 characters"),
        ([5, VOCAB_SIZE], "from 0 to 402; got 403"),
        ([5, -1], "got -1"),
        ([5, 1.5], "got 1.5"),
        ("a\ud800", "Unicode"),
        ({"prompt": "a", "multi_modal_data": {}}, "multi_modal_data"),
        (None, "prompt must be"),
    ],
    ids=lambda value: str(value)[:20].encode(errors="replace"),
)
def test_one_bad_prompt_refuses_the_call_before_any_work(strict, prompt, message):
    with pytest.raises(InvalidRequestError, match=f"Prompt 1: .*{message}") as caught:
        strict.generate(["fine", prompt])
    assert caught.value.param == "prompt"
    assert not strict.llm_engine.has_unfinished_requests()


def test_many_prompts_count_against_the_result_budget_together(strict):
    params = SamplingParams(n=20, logprobs=20)
    assert len(strict.generate(["The"] * 2, params, use_tqdm=False)) == 2
    with pytest.raises(InvalidRequestError, match="max_result_bytes"):
        strict.generate(["The"] * 100, params)


def test_bad_calls(strict):
    for call, param in [
        (lambda: strict.generate(["a", "b"], [SamplingParams()]), "sampling_params"),
        (lambda: strict.generate("a", {"temperature": 0}), "sampling_params"),
        (lambda: strict.generate(["a", "b"], priority=[0, "high"]), "priority"),
        (lambda: strict.generate("a", lora_request=object()), "lora_request"),
        (lambda: strict.generate("a", tokenization_kwargs={"padding": True}), "tokenization_kwargs"),
        (lambda: strict.beam_search("a", BeamSearchParams(0, 5)), "beam_width"),
    ]:
        with pytest.raises(InvalidRequestError) as caught:
            call()
        assert caught.value.param == param
        assert not strict.llm_engine.has_unfinished_requests()


def test_a_field_changed_after_construction_is_checked(strict):
    params = SamplingParams()
    params.temperature = math.nan
    with pytest.raises(InvalidRequestError, match="temperature"):
        strict.generate("The", params)


def test_numpy_values_are_python_values(llm):
    plain = {"temperature": 0.5, "top_k": 9, "seed": 2**53 + 1, "logprobs": True, "stop": ["e"], "stop_token_ids": [4]}
    as_numpy = {name: np.array(value)[()] for name, value in plain.items()}
    expected = run(llm, "The", logit_bias={7: 2.0}, **plain)
    assert essence(run(llm, "The", logit_bias={np.int32(7): np.float32(2)}, **as_numpy)) == essence(expected)


@pytest.mark.parametrize("params", [{"temperature": 0.00005}, {"top_p": 1e-7}, {"top_p": 5e-324}, {"min_p": 1}])
def test_one_token_always_survives(llm, params):
    assert first(llm, "The", seed=0, max_tokens=4, **params) == first(llm, "The", temperature=0, max_tokens=4)


def test_the_edges_of_the_context(strict):
    scored = run(strict, ids(32), max_tokens=0, prompt_logprobs=0, logprobs=0)
    assert [position and len(position) for position in scored.prompt_logprobs] == [None] + [1] * 31
    assert (scored.outputs[0].token_ids, list(scored.outputs[0].logprobs)) == ([], [])
    last = first(strict, ids(31), max_tokens=100, ignore_eos=True)
    assert (len(last.token_ids), last.finish_reason, scored.outputs[0].finish_reason) == (1, "length", "length")


def test_truncation(strict):
    assert run(strict, ids(99), truncate_prompt_tokens=5).prompt_token_ids == ids(99)[-5:]
    assert run(strict, ids(99), truncate_prompt_tokens=-1).prompt_token_ids == ids(99)[-31:]
    kwargs = {"truncate_prompt_tokens": 5, "truncation_side": "right"}
    assert strict.generate(ids(99), tokenization_kwargs=kwargs)[0].prompt_token_ids == ids(5)
