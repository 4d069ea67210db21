import json
import math

import numpy as np
import pytest
from jobs import run_job, write_jsonl
from tiny_models import save_llama

from oddsmith import LLM, InvalidRequestError

LABELS = {"cat": [" cat", " Cat"], "dog": " dog", "other": [" the fish", " a"]}


def classify(llm, prompts, labels, **options):
    return llm.classify(prompts, labels, use_tqdm=False, **options)


def probability(oracle, context, spelling):
    known, whole = oracle.tokenizer.encode(context), oracle.tokenizer.encode(context + spelling)
    assert whole[: len(known)] == known
    return math.exp(oracle.token_logprobs(whole)[len(known) - 1 :].sum())


def test_spellings_add(llm, oracle):
    (result,) = classify(llm, "I saw the", LABELS)
    expected = [sum(probability(oracle, "I saw the", one) for one in np.atleast_1d(own)) for own in LABELS.values()]
    assert list(result.logprobs) == list(result.probabilities) == list(LABELS)
    assert list(result.logprobs.values()) == pytest.approx(np.log(expected), abs=1e-4)
    assert list(result.probabilities.values()) == pytest.approx(np.divide(expected, sum(expected)), rel=1e-4)
    assert result.total_probability == pytest.approx(sum(expected), rel=1e-4)
    assert result.label == list(LABELS)[np.argmax(expected)]


def test_a_spelling_that_begins_another_is_not_counted_twice(llm, oracle):
    (result,) = classify(llm, "Rating:", {"low": ["1", "10", "1"]})
    assert result.total_probability == pytest.approx(probability(oracle, "Rating:", "1"), rel=1e-4)


def test_spellings_with_the_same_tokens_count_once(tmp_path):
    file = save_llama(tmp_path) / "tokenizer.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"normalizer": {"type": "Lowercase"}}))
    uncased = LLM(tmp_path)
    assert classify(uncased, "the", {"cat": [" cat", " Cat"]}) == classify(uncased, "the", {"cat": " cat"})
    with pytest.raises(InvalidRequestError, match="share a spelling"):
        classify(uncased, "the", [" cat", " Cat"])


def test_a_job_gives_the_same_for_texts_and_conversations(llm, tiny, tmp_path):
    chat = [{"role": "user", "content": "What did you see?"}]
    rows = [{"context": "I saw the", "labels": LABELS}, {"messages": chat, "labels": LABELS}]
    results = classify(llm, ["I saw the", chat], LABELS)
    assert classify(llm, chat, LABELS) == results[1:]
    for row, result in zip(run_job(tiny, write_jsonl(tmp_path / "in.jsonl", rows), "classify"), results, strict=True):
        assert row["predicted_label"] == result.label
        assert {one["label"]: one["probability"] for one in row["label_scores"]} == result.probabilities


def test_the_prompt_is_computed_once(tiny, monkeypatch):
    from oddsmith.engine.runner import Runner

    computed, run = [], Runner.run

    def counting(self, schedule, pages):
        computed.extend(work.length for work in schedule.work)
        run(self, schedule, pages)

    monkeypatch.setattr(Runner, "run", counting)
    classify(LLM(tiny), list(range(2, 202)), list("abcdefgh"))
    assert 200 <= sum(computed) < 250


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([], "at least one label"),
        ("yes", "must be a list"),
        ([""], "strings of 1 to"),
        ({"yes": []}, "has no spelling"),
        ({1: "one"}, "must be a string"),
        ({"yes": [" y"], "no": [" n", " y"]}, "'yes' and 'no' share a spelling"),
        ({str(at): [f"a{at}", f"b{at}"] for at in range(2049)}, "at most 4096"),
    ],
)
def test_bad_labels(llm, labels, message):
    with pytest.raises(InvalidRequestError, match=message):
        classify(llm, "The", labels)
