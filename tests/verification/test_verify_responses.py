import copy
import json

import numpy as np
import pytest
from helpers import cli, ids
from jobs import write_jsonl
from openai.types import Completion
from openai.types.chat import ChatCompletion
from serving import HELLO

from oddsmith import EngineArgs, InvalidRequestError, verify
from oddsmith.data.openai_job import OpenAIJob

TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object", "properties": {}}}}
REQUESTS = [
    {"messages": HELLO, "logprobs": True, "top_logprobs": 2, "seed": 3, "ignore_eos": True},
    {"prompt": ["The cat", "é 猫"], "n": 2, "logprobs": 1, "echo": True},
    {"messages": HELLO, "presence_penalty": 1.0, "stop": ["e"]},
    {"prompt": [5, 6], "logprobs": 2, "logprobs_format": "base64", "return_token_ids": True},
    {"messages": HELLO, "tools": [TOOL], "tool_choice": TOOL},
]


def route(request):
    return "/v1/chat/completions" if "messages" in request else "/v1/completions"


@pytest.fixture(scope="module")
def saved(server):
    """As the `openai` client dumps them."""
    pairs = []
    for request in ({"model": "m", "max_tokens": 20, **fields} for fields in REQUESTS):
        kind = ChatCompletion if "messages" in request else Completion
        response = kind.construct(**server.post(route(request), **request)).model_dump(warnings=False)
        pairs.append({"request": request, "response": response})
    return pairs


def test_our_responses_pass_however_they_were_saved(tiny, saved, tmp_path):
    result = verify(tiny, write_jsonl(tmp_path / "pairs.jsonl", [*saved, {"response": {"error": {"code": 400}}}]))
    assert (result.passed, result.exact.rows, result.exact.rows_with_logprobs, result.failed_rows) == (True, 5, 3, 1)
    for key in ("request", "response"):
        (tmp_path / f"{key}.json").write_text(json.dumps([pair[key] for pair in saved], indent=2))
    assert verify(tiny, tmp_path / "response.json", requests=tmp_path / "request.json").exact == result.exact
    with pytest.raises(InvalidRequestError, match="--requests"):
        verify(tiny, tmp_path / "response.json")
    with pytest.raises(InvalidRequestError, match=r"5 responses, and .* has 6 requests"):
        verify(tiny, tmp_path / "response.json", requests=tmp_path / "pairs.jsonl")


def test_run_batch_in_any_order(tiny, saved, tmp_path):
    lines = [
        {"custom_id": str(at), "url": route(one["request"]), "body": one["request"]} for at, one in enumerate(saved)
    ]
    source, target = write_jsonl(tmp_path / "in.jsonl", [*lines, {"custom_id": "bad"}]), tmp_path / "out.jsonl"
    OpenAIJob(source, target, EngineArgs(tiny), ["m"], print).run(False)
    result = verify(tiny, write_jsonl(target, target.read_text().split("\n")[::-1]), requests=source)
    assert (result.passed, result.exact.rows, result.failed_rows) == (True, 5, 1)


def test_changes_are_found(tiny, saved, tmp_path):
    def first_difference(index, change):
        pair = copy.deepcopy(saved[index])
        change(pair["response"]["choices"][-1])
        found = verify(tiny, write_jsonl(tmp_path / "changed.jsonl", [pair])).exact.first_difference
        return found.position, found.field.removeprefix("choices[0].")

    def entry(choice):
        return choice["logprobs"]["content"][6]

    assert first_difference(0, lambda c: entry(c).update(token="x", bytes=[120])) == (6, "logprobs.content[6].token")
    assert first_difference(0, lambda c: entry(c).update(logprob=entry(c)["logprob"] + 1e-12))[0] == 6
    assert first_difference(1, lambda c: c["logprobs"]["top_logprobs"][9].update(added=-1.0))[0] == 9
    assert first_difference(2, lambda c: c["message"].update(content="Other")) == (None, "message.content")
    assert first_difference(2, lambda c: c["message"].update(tool_calls=[TOOL])) == (None, "message.tool_calls")


def test_a_drawn_response_needs_its_seed(tiny, saved, tmp_path):
    pair = {"request": saved[2]["request"], "response": saved[2]["response"] | {"seed": None}}
    result = verify(tiny, write_jsonl(tmp_path / "saved.jsonl", [pair]))
    assert (result.passed, result.first_unchecked) == (
        False,
        "Line 1: Neither the request nor the response has a seed.",
    )


@pytest.fixture(scope="module")
def foreign(llm, oracle):
    """Makes a response from Transformers' logprobs, with these errors added."""
    tokenizer, prompt = llm.get_tokenizer(), ids(6)
    tokens = tokenizer.encode("The cat sat on the mat, and the keeper lit the lamp.")
    true = oracle.logprobs(prompt + tokens)[len(prompt) - 1 : -1]

    def make(spelling, errors=0.0):
        values = true[np.arange(len(tokens)), tokens] + errors
        best = [*true.argmax(1).tolist()[:-1], int(true[-1].argmin())]

        def named(token):
            return {
                "bytes": {"token": "", "bytes": list(tokenizer.token_bytes(token))},
                "id": {"token": "", "id": token},
            }.get(spelling, {"token": f"token_id:{token}"})

        content = [
            named(token) | {"logprob": value, "top_logprobs": [named(top) | {"logprob": -0.1}]}
            for token, value, top in zip(tokens, values.tolist(), best, strict=True)
        ]
        logprobs = {"content": content}
        if spelling == "text":
            logprobs = {"tokens": list(map(tokenizer.decode, tokens)), "token_logprobs": values.tolist()}
        request = {"prompt": prompt, "logprobs": 1, "top_k": "theirs", "store": True}
        return {"request": request, "response": {"system_fingerprint": "b1", "choices": [{"logprobs": logprobs}]}}

    make.count, make.doubt = len(tokens), (1 - np.exp(true[np.arange(len(tokens)), tokens])).sum()
    return make


@pytest.mark.parametrize("spelling", ["bytes", "id", "token_id", "text"])
def test_another_engines_errors(tiny, foreign, tmp_path, spelling):
    errors = np.random.default_rng(0).uniform(-0.01, 0.01, foreign.count)
    errors[3] = -0.05
    result = verify(tiny, write_jsonl(tmp_path / "saved.jsonl", [foreign(spelling, errors)]))
    found, total = result.measured, np.abs(errors).sum()
    assert (result.passed, result.exact, found.tokens, found.worst.position) == (True, None, foreign.count, 3)
    expected = (0.05, total / foreign.count, total / foreign.doubt)
    assert (found.largest_error, found.mean_error, found.scaled_error) == pytest.approx(expected, abs=1e-4)
    assert found.top1_agreement == (None if spelling == "text" else 1 - 1 / foreign.count)


def test_verdicts(tiny, foreign, tmp_path):
    def verdict(error, **options):
        result = verify(tiny, write_jsonl(tmp_path / "saved.jsonl", [foreign("id", error)]), **options)
        return result.measured.resembles, result.passed

    assert [verdict(error) for error in (0, 0.06, 0.4, 3)] == [
        ("float32", True),
        ("8-bit", True),
        ("4-bit", False),
        ("none", False),
    ]
    assert verdict(0.06, max_error=0.01) == ("8-bit", False)


def test_what_could_not_be_measured_is_said(tiny, foreign, tmp_path):
    cut, without = foreign("text"), foreign("text")
    cut["response"]["choices"][0]["logprobs"]["tokens"][4] = "\ufffd"
    cut["response"]["usage"] = {"prompt_tokens": 99}
    without["response"]["choices"][0]["logprobs"] = None
    result = verify(tiny, write_jsonl(tmp_path / "saved.jsonl", [cut, without]))
    assert (result.passed, result.measured.tokens, result.unchecked_rows) == (False, 4, 1)
    assert all(words in " ".join(result.notes) for words in ("only up to a token", "number of prompt tokens", "rough"))


def test_an_echo_is_measured_once(tiny, server, tmp_path):
    request = {"prompt": "The cat", "echo": True, "logprobs": 1, "max_tokens": 4, "return_tokens_as_token_ids": True}
    response = server.post("/v1/completions", **request)
    file = write_jsonl(tmp_path / "saved.jsonl", [{"request": request, "response": response}])
    found = verify(tiny, file, mode="measure").measured
    assert (found.tokens, found.largest_error, found.top1_agreement) == (response["usage"]["total_tokens"] - 1, 0, 1)


def test_the_command_shows_the_references(tiny, foreign, tmp_path):
    printed = cli("verify", tiny, write_jsonl(tmp_path / "saved.jsonl", [foreign("id")]))
    assert all(words in printed for words in ("Passed.", "as closely as float32", "bfloat16", "8-bit", "4-bit"))
