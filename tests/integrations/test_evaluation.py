"""Against the harness's own Transformers model."""

import json

import pytest
from helpers import cli
from jobs import write_jsonl
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from tiny_models import PROSE

from oddsmith.evaluation import OddsmithLM


@pytest.fixture(scope="module")
def theirs(tiny):
    return HFLM(str(tiny), device="cpu", dtype="float32", max_length=64)


def requests(*arguments):
    return [Instance("loglikelihood", {}, each, 0) for each in arguments]


def test_each_kind_of_request(tiny, theirs):
    ours = OddsmithLM(str(tiny), max_length=64)
    pairs = requests(("The cat ", "sat"), ("", "cats"), (PROSE[:900], " and so on"))
    assert ours.loglikelihood(pairs) == [(pytest.approx(p, abs=1e-3), g) for p, g in theirs.loglikelihood(pairs)]
    texts = requests(("cat",), (PROSE[:900],))
    assert ours.loglikelihood_rolling(texts) == pytest.approx(theirs.loglikelihood_rolling(texts), rel=1e-5)
    prompts = requests(*((text, {"until": ["e"], "max_gen_toks": 12}) for text in ("The cat", PROSE[:900])))
    assert ours.generate_until(prompts) == theirs.generate_until(prompts)
    chat = [{"role": "user", "content": "Hello"}]
    assert ours.apply_chat_template(chat) == theirs.apply_chat_template(chat)


def test_the_command_on_a_local_task(tiny, theirs, tmp_path, monkeypatch):
    words = PROSE.split()
    docs = [{"q": " ".join(words[i : i + 5]), "choices": words[i + 5 : i + 9], "gold": 0} for i in range(0, 120, 6)]
    task = {
        "task": "next_word",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(write_jsonl(tmp_path / "docs.jsonl", docs))}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "q",
        "doc_to_choice": "choices",
        "doc_to_target": "gold",
        "metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "task.yaml").write_text(json.dumps(task))
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    cli(
        "eval",
        "--model_args",
        f"pretrained={tiny}",
        "--tasks",
        tmp_path / "task.yaml",
        "--output_path",
        tmp_path / "out",
    )
    scores = [theirs.loglikelihood(requests(*((doc["q"], f" {c}") for c in doc["choices"]))) for doc in docs]
    (result,) = (tmp_path / "out").rglob("results*.json")
    accuracy = json.loads(result.read_text())["results"]["next_word"]["acc,none"]
    assert 0 < accuracy == sum(own[0] == max(own) for own in scores) / len(docs)
