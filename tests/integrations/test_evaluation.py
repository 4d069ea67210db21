"""Against the harness's own Transformers model."""

import json
import random

import pytest
from helpers import cli
from jobs import write_jsonl
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from tiny_models import PROSE

from oddsmith import InvalidRequestError
from oddsmith.evaluation import OddsmithLM


@pytest.fixture(scope="module")
def theirs(tiny):
    return HFLM(str(tiny), device="cpu", dtype="float32", max_length=64)


def requests(*arguments):
    return [Instance("loglikelihood", {}, each, 0) for each in arguments]


def test_each_kind_of_request(tiny, theirs):
    ours = OddsmithLM(str(tiny), max_length=64)
    pairs = requests(("The cat ", "sat"), ("", "cats"), ("The ca", "t sat"), (PROSE[:900], " and so on"))
    assert ours.loglikelihood(pairs) == [(pytest.approx(p, abs=1e-3), g) for p, g in theirs.loglikelihood(pairs)]
    texts = requests(("cat",), (PROSE[:900],))
    assert ours.loglikelihood_rolling(texts) == pytest.approx(theirs.loglikelihood_rolling(texts), rel=1e-5)
    prompts = requests(*((text, {"until": ["e"], "max_gen_toks": 12}) for text in ("The cat", PROSE[:900])))
    assert ours.generate_until(prompts) == theirs.generate_until(prompts)
    chat = [{"role": "user", "content": "Hello"}]
    assert ours.apply_chat_template(chat) == theirs.apply_chat_template(chat)


def test_sampling_follows_the_harness_seed(tiny):
    ours, prompts = OddsmithLM(str(tiny)), requests(*[("The cat", {"do_sample": True, "max_gen_toks": 12})] * 2)

    def texts(seed):
        random.seed(seed)  # As simple_evaluate does.
        return ours.generate_until(prompts)

    assert texts(1234) == texts(1234) != texts(5)
    assert len(set(texts(1234))) == 2


def test_the_arguments_of_the_vllm_model(tiny):
    options = {"prefix_token_id": 7, "max_length": 64, "chat_template_args": {"bos_token": "!"}}
    ours, theirs = OddsmithLM(str(tiny), **options), HFLM(str(tiny), device="cpu", dtype="float32", **options)
    pair, text, chat = requests(("", "cats")), requests(("cat",)), [{"role": "user", "content": "Hello"}]
    assert ours.loglikelihood(pair)[0][0] == pytest.approx(theirs.loglikelihood(pair)[0][0], abs=1e-3)
    assert ours.loglikelihood_rolling(text) == pytest.approx(theirs.loglikelihood_rolling(text), abs=1e-3)
    assert ours.apply_chat_template(chat) == theirs.apply_chat_template(chat) == "![user] Hello</s>\n[assistant] "
    eager = {"max_gen_toks": 9, "logit_bias": {1: 100}}
    plain, delayed = ours.generate_until(requests(("A", eager), ("A", eager | {"min_new_tokens": 9})))
    assert (plain, [delayed]) == ("", theirs.generate_until(requests(("A", {"max_gen_toks": 9, "min_new_tokens": 9}))))


def test_stop_strings_apply_after_the_reasoning(tiny):
    template = "{{ messages[0].content }}{{ enable_thinking }}"
    ours = OddsmithLM(str(tiny), enable_thinking=True, think_end_token="<s>", chat_template=template)
    assert ours.apply_chat_template([{"role": "user", "content": "A"}]) == "ATrue"
    forced = ours.tokenizer.encode("Hm. Yes.<s> The cat. More")
    settings = {"until": ["."], "forced_token_ids": forced, "max_gen_toks": len(forced)}
    assert ours.generate_until(requests(("A", settings))) == ["The cat"]
    with pytest.raises(InvalidRequestError, match="enable_thinking"):
        ours.loglikelihood(requests(("A", "B")))
    with pytest.raises(InvalidRequestError, match="think_end_token"):
        OddsmithLM(str(tiny), enable_thinking=True)


def test_beams_are_those_of_transformers(tiny, oracle):
    """The harness's own wrapper ends the whole search when its first beam meets a stop string, so it is no judge."""
    ours, settings = OddsmithLM(str(tiny)), {"num_beams": 3, "early_stopping": "never"}
    for text in ("The cat", "The keeper rose", "A"):
        (expected,) = oracle.generate(oracle.tokenizer.encode(text), max_new_tokens=8, **settings)
        found = ours.generate_until(requests((text, {"max_gen_toks": 8, "ignore_eos": True, **settings})))
        assert found == [oracle.tokenizer.decode(expected, skip_special_tokens=True)]


def test_a_small_cache_does_not_shorten_max_length(tiny):
    ours = OddsmithLM(str(tiny), kv_cache_memory_bytes=100_000)
    assert ours.max_length == 511
    with pytest.raises(InvalidRequestError, match="max_model_len"):
        ours.loglikelihood_rolling(requests((PROSE,)))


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
    config = json.loads(result.read_text())["config"]
    assert (config["model_name"], config["model_sha"][:6]) == (str(tiny), "files@")
    accuracy = json.loads(result.read_text())["results"]["next_word"]["acc,none"]
    assert 0 < accuracy == sum(own[0] == max(own) for own in scores) / len(docs)
