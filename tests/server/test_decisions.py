"""/v1/decisions, against Transformers, the official client and the other ways to classify."""

import math

import numpy as np
import pytest
import reference
from jobs import run_job, write_jsonl
from reply_families import theirs
from serving import wait_for

from oddsmith.protocol.decisions import Decision

DECISIONS = "/v1/decisions"
TEXT = "The keeper lit the lamp."
PREDICATE = {"type": "predicate", "name": "lit", "instructions": "Is it lit?"}
CHOICES = [{"value": "lamp", "description": "A light."}, {"value": "the cat"}, {"value": True}]
CHOICE = {"type": "choice", "instructions": "What is lit?", "choices": CHOICES}
SCORE = {"type": "score", "instructions": "How bright?", "levels": [{"label": str(level)} for level in (1, 2, 3)]}
OPTIONS = "Options:\nlamp: A light.\nthe cat\ntrue\nReply with one option and nothing else."
ASKED = [{"role": "user", "content": f"{TEXT}\n\nWhat is lit?\n{OPTIONS}"}]
SPELLINGS = {"lamp": ["Lamp", "lamp"], "the cat": ["The cat", "the cat"], "true": ["True", "true"]}


@pytest.fixture
def served(thinking_server):
    return thinking_server


def test_options_have_transformers_probabilities(served, tiny_thinker):
    oracle, tokenizer = reference.Oracle(tiny_thinker), theirs("qwen3")
    prompt = tokenizer.apply_chat_template(ASKED, add_generation_prompt=True, enable_thinking=False, return_dict=False)

    def probability(text):
        ids = tokenizer.encode(text)
        return math.exp(oracle.logprobs(prompt + ids)[len(prompt) - 1 :][np.arange(len(ids)), ids].sum())

    expected = np.array([sum(map(probability, own)) for own in SPELLINGS.values()])
    (answer,) = served.post(DECISIONS, input=TEXT, questions=[CHOICE])["answers"]
    assert [one["logprob"] for one in answer["probabilities"]] == pytest.approx(np.log(expected), abs=1e-4)
    assert [one["probability"] for one in answer["probabilities"]] == pytest.approx(expected / expected.sum(), rel=1e-4)
    assert (answer["total_probability"], answer["confidence"]) == pytest.approx(
        (expected.sum(), expected.max()), 1e-4, 0
    )
    assert answer["choice"] == CHOICES[expected.argmax()]["value"]


def test_offline_and_a_job_give_the_same_bits(served, thinker, tiny_thinker, tmp_path):
    (answer,) = served.post(DECISIONS, input=TEXT, questions=[CHOICE])["answers"]
    logprobs = [one["logprob"] for one in answer["probabilities"]]
    assert list(thinker.classify(ASKED, SPELLINGS, use_tqdm=False)[0].logprobs.values()) == logprobs
    (row,) = run_job(
        tiny_thinker, write_jsonl(tmp_path / "in.jsonl", [{"messages": ASKED}]), "classify", labels=SPELLINGS
    )
    assert [one["logprob"] for one in row["label_scores"]] == logprobs


def test_each_kind_of_question_through_the_official_client(served):
    body = {"model": "m", "input": TEXT, "questions": [PREDICATE, CHOICE, SCORE]}
    decision = served.openai.decisions.create(**body)
    type(decision).model_validate(
        Decision.model_validate(served.post(DECISIONS, **body)).model_dump(exclude_unset=True)
    )
    lit, what, bright = decision.answers
    assert (lit.name, what.name, lit.probability) == ("lit", None, lit.probabilities[0]["probability"])
    assert [one.value for one in what.probabilities] == ["lamp", "the cat", True]
    assert [(one.value, one.label) for one in bright.probabilities] == [(0, "1"), (1, "2"), (2, "3")]
    assert bright.score == pytest.approx(sum(one.value * one.probability for one in bright.probabilities))


def test_the_input_is_computed_once(served):
    def computed(text):
        usage = served.post(DECISIONS, input=text, questions=[PREDICATE, CHOICE, SCORE], cache_salt=text)["usage"]
        return usage["input_tokens"] - usage["input_tokens_details"]["cached_tokens"]

    longer = f"{TEXT} " * 30 + TEXT
    added = len(theirs("qwen3").encode(longer)) - len(theirs("qwen3").encode(TEXT))
    assert added <= computed(longer) - computed(TEXT) + 16 < 2 * added


def choosing(*values):
    return [CHOICE | {"choices": [{"value": value} for value in values]}]


def test_options_that_look_alike_stay_apart(served):
    values = ["true", True, "a", "A", "a b", "", "🦉"]
    (answer,) = served.post(DECISIONS, input=TEXT, questions=choosing(*values))["answers"]
    assert [one["value"] for one in answer["probabilities"]] == values
    assert len({one["logprob"] for one in answer["probabilities"]}) == len(values)
    assert math.fsum(one["probability"] for one in answer["probabilities"]) == pytest.approx(1)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"questions": []}, "at least 1"),
        ({"questions": [PREDICATE] * 401}, "at most 400"),
        ({"questions": [PREDICATE] * 300}, "1200 sequences"),
        ({"questions": choosing(*map(str, range(255))) * 5}, "1275 sequences"),
        ({"questions": choosing("a")}, "at least 2"),
        ({"questions": choosing("a", "a")}, "must differ"),
        ({"questions": [{"type": "essay", "instructions": "a"}]}, "'predicate'"),
        ({"input": "word " * 1000}, "context_length_exceeded"),
        ({"input": "word " * 500_000, "questions": [PREDICATE] * 400}, "context_length_exceeded"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "only text"),
        ({"priority": 2**40}, "priority"),
    ],
    ids=lambda given: str(given)[:30],
)
def test_what_is_refused_names_its_field(served, fields, words):
    error = served.post(DECISIONS, 400, **{"input": TEXT, "questions": [PREDICATE], **fields})["error"]
    assert error["param"] == next(iter(fields))
    assert words in error["message"]
    assert "truncate_prompt_tokens" not in error["message"]


def test_a_client_that_hangs_up_frees_its_sequences(served):
    questions = [PREDICATE | {"instructions": f"{number}? " * 300} for number in range(60)]
    before = served.metric("prompt_tokens_total") or 0
    with served.unread(DECISIONS, input=TEXT, questions=questions):
        wait_for(lambda: served.metric("kv_cache_usage_perc"))
    wait_for(served.is_idle, 10)
    assert served.metric("prompt_tokens_total") - before < 60 * 4 * 900 / 2
