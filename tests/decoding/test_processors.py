import pickle
import threading

import numpy as np
import pytest
from helpers import essence, first, run
from tiny_models import TOKENS

from oddsmith import LLM, InvalidRequestError, SamplingParams
from oddsmith.frontend.frontend import Ask


class OnlyToken:
    extra_args = ("only",)

    def for_request(self, params):
        token = (params.extra_args or {}).get("only")
        if token is not None and token < 0:
            raise ValueError("only must not be negative")
        return token and (lambda output_ids, logits: np.where(np.arange(len(logits)) == token, 0, -np.inf))


def test_both_signatures_see_the_right_ids(llm):
    seen = []

    def short(output_ids, logits):
        seen.append(list(output_ids))
        output_ids.append(99)
        return logits

    def long(prompt_ids, output_ids, logits):
        logits[prompt_ids[len(output_ids)]] += 1000
        prompt_ids.clear()
        return logits

    assert first(llm, [7, 8, 9], max_tokens=3, logits_processors=[short, long]).token_ids == [7, 8, 9]
    assert seen == [[], [7], [7, 8]]


def test_a_processor_cannot_lift_another_controls_ban(llm):
    output = first(llm, "The", allowed_token_ids=[5, 6], logits_processors=[lambda ids, logits: np.zeros(len(logits))])
    assert set(output.token_ids) <= {5, 6}


@pytest.mark.parametrize("search", [{}, {"n": 2}, {"use_beam_search": True, "n": 2}])
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda logits: 1 / 0, "raised ZeroDivisionError"),
        (lambda logits: logits * np.nan, "returned NaN"),
        (lambda logits: logits[:-1], r"returned shape (402,)"),
        (lambda logits: None, "returned None"),
        (lambda logits: "text", "raised ValueError"),
        (lambda logits: logits - np.inf, "no token"),
    ],
)
def test_a_faulty_processor_fails_only_its_own_request(llm, fault, message, search):
    faulty = SamplingParams(
        logits_processors=[lambda ids, logits: fault(logits) if len(ids) == 2 else logits], logprobs=1, seed=0, **search
    )
    healthy = SamplingParams(seed=0, logprobs=1, **search)
    before, failed, after = llm.generate(["The"] * 3, [healthy, faulty, healthy], use_tqdm=False)
    assert message in failed.error
    assert {(c.finish_reason, len(c.logprobs) == len(c.token_ids)) for c in failed.outputs} == {("error", True)}
    assert essence(before) == essence(after) == essence(llm.generate("The", healthy, use_tqdm=False)[0])
    assert llm.llm_engine.get_stats().num_held_blocks == 0


@pytest.mark.parametrize("source", [OnlyToken, "test_processors:OnlyToken"])
def test_plugins(llm, tiny, source, caplog):
    extended = LLM(tiny, logits_processors=[source])
    assert first(extended, "The", max_tokens=3, extra_args={"only": 9}).token_ids == [9, 9, 9]
    assert first(extended, "The", seed=0, extra_args={"olny": 9}) == first(llm, "The", seed=0)
    assert caplog.messages == ["No plugin reads extra_args['olny'], so it has no effect."]
    with pytest.raises(InvalidRequestError, match="OnlyToken refused the request: only must not be negative"):
        run(extended, "The", extra_args={"only": -1})


def test_requests_that_use_no_control_run_no_rule(llm):
    frontend = llm._engine.frontend
    (controls,) = frontend._compiler.compile(frontend.admit([Ask("The", SamplingParams())]))
    assert len([*controls.rules, *controls.processors]) == 1  # The ban on this model's ids that have no token.


@pytest.mark.parametrize("breakers", [[], [6]])
def test_dry_is_installed_and_matches_its_definition(llm, breakers):
    prompt, options = [5, 6, 7, 5, 6, 7, 5, 5], {"logprobs": -1, "logprobs_mode": "processed_logits"}
    extra_args = {"dry_multiplier": 0.8, "dry_base": 1.5, "dry_sequence_breakers": breakers}
    output = first(llm, prompt, seed=0, max_tokens=30, allowed_token_ids=[5, 6, 7], extra_args=extra_args, **options)
    tokens, total = prompt + output.token_ids, 0
    raw = run(llm, tokens, max_tokens=0, prompt_logprobs=-1, logprobs_mode="raw_logits").prompt_logprobs.arrays.full
    for end in range(len(prompt), len(tokens)):
        penalties = np.zeros(TOKENS)
        for at in range(end):
            for length in range(2, at + 1):
                if tokens[at - length : at] == tokens[end - length : end] and not set(breakers) & set(
                    tokens[at - length : at]
                ):
                    penalties[tokens[at]] = max(penalties[tokens[at]], 0.8 * 1.5 ** (length - 2))
        np.testing.assert_allclose(
            output.logprobs.arrays.full[end - len(prompt), 5:8], raw[end, 5:8] - penalties[5:8], atol=1e-5
        )
        total += penalties.sum()
    assert total > 0
    with pytest.raises(InvalidRequestError, match="dry_multiplier"):
        run(llm, prompt, extra_args={"dry_base": 2})


def test_callables_cross_processes_or_are_refused_by_name(llm):
    token, lock = 9, threading.Lock()
    params = SamplingParams(max_tokens=2, logits_processors=[lambda ids, x: x + 999 * (np.arange(len(x)) == token)])
    assert llm.generate("The", pickle.loads(pickle.dumps(params)))[0].outputs[0].token_ids == [9, 9]
    with pytest.raises(InvalidRequestError, match="logits_processors cannot be sent to another process"):
        pickle.dumps(SamplingParams(logits_processors=[lambda ids, logits: lock and logits]))
