"""What a job takes from its columns and options."""

import itertools
import json

import pyarrow.parquet
import pytest
from helpers import cli, first
from jobs import ERROR, run_job, write_jsonl
from serving import HELLO

from oddsmith import InvalidRequestError
from oddsmith.data import blocks
from oddsmith.data.journal import Journal


def test_a_completion_is_scored_after_its_prompt(llm, tiny, tmp_path):
    chat = llm.get_tokenizer().apply_chat_template(HELLO, add_generation_prompt=True, tokenize=False)
    rows = [
        {"prompt": "2+2=", "completion": "4"},
        {"messages": HELLO, "completion": "4"},
        {"prompt": "2+2=", "generated_text": "4"},
        {"prompt": "2+2=", "completion": ""},
    ]
    expected = llm.loglikelihood([("2+2=", "4"), (chat, "4"), ("2+2=", "4"), ("2+2=", "")], use_tqdm=False)
    scored = run_job(tiny, write_jsonl(tmp_path / "in.jsonl", rows), "score")
    assert [row["cumulative_logprob"] for row in scored] == [one.logprob for one in expected]

    (tmp_path / "in.csv").write_text("Prompt,Completion,text\n2+2=,4,\n,,The cat\n")
    pair, text = run_job(tiny, tmp_path / "in.csv", "score")
    assert (pair["cumulative_logprob"], text["perplexity"]) == (
        expected[0].logprob,
        llm.perplexity("The cat", use_tqdm=False)[0].perplexity,
    )


@pytest.mark.parametrize("ending", [".parquet", ".jsonl"])
def test_generated_tokens_score_as_they_were_generated(tiny, tmp_path, ending):
    rows = [{"prompt": "The cat", "sampling_params": {"temperature": 2, "stop": "e"}}, {"messages": HELLO}]
    rows = [*rows, {"text": "A", "answer": "B"}] * 5
    files = [tmp_path / f"{number}{ending}" for number in range(3)]
    generated = run_job(tiny, write_jsonl(tmp_path / "in.jsonl", rows), sampling={"logprobs": 0}, target=files[0])
    for source, target in itertools.pairwise(files):  # A second scorer reads the first one's output.
        for row, scored in zip(generated, run_job(tiny, source, "score", {"logprobs": 0}, target), strict=True):
            assert scored["prompt_token_ids"] == row["prompt_token_ids"] + row["generated_tokens"]
            assert [one["logprob"] for one in scored["logprobs"]] == [one["logprob"] for one in row["logprobs"]]


def test_ambiguous_columns_are_refused(llm, tiny, tmp_path):
    generated = {"prompt_token_ids": [5], "generated_tokens": [6]}
    cases = [
        ({"prompt": "A", "completion": "B", "continuation": "C"}, "continuation, completion"),
        ({"prompt": "A", "context": "B", "completion": "C"}, "context, prompt"),
        ({"prompt": "A", "text": "B"}, "text, prompt"),
        ({"prompt": "A", "response": "B"}, "prompt, response"),
        ({"prompt": "A", "completion": None}, "prompt, completion"),
        ({"prompt": "A", "completion": "B", **generated}, "completion, generated_tokens"),
        ({"prompt": "A", "generated_text": "From another vocabulary", **generated}, "do not spell"),
        ({"prompt": "A", "messages": HELLO, "completion": "B"}, "messages, prompt"),
        ({"prompt": "A", "completion": 4}, "completion must be text"),
    ]
    source = write_jsonl(tmp_path / "in.jsonl", [row for row, _ in cases])
    for row, (_, named) in zip(run_job(tiny, source, "score"), cases, strict=True):
        assert named in row[ERROR]
    alone = {row["perplexity"] for row in run_job(tiny, source, "score", column="prompt")}
    assert alone == {llm.perplexity("A", use_tqdm=False)[0].perplexity}


def test_a_generation_config_is_used_when_asked_for(llm, tiny, tmp_path):
    (tmp_path / "generation_config.json").write_text(json.dumps({"temperature": 0, "max_new_tokens": 5, "top_k": 7}))
    source = write_jsonl(tmp_path / "in.jsonl", [{"prompt": "A"}, {"prompt": "A", "sampling_params": {"top_k": 2}}])
    flags = ["--generation-config", tmp_path, "--override-generation-config", '{"top_p": 0.5}', "--top-k", 3]
    cli("batch", tiny, source, tmp_path / "out.parquet", *flags)
    rows = pyarrow.parquet.read_table(tmp_path / "out.parquet").to_pylist()
    assert [json.loads(row["params"]) for row in rows] == [
        {"max_tokens": 5, "temperature": 0, "top_k": top_k, "top_p": 0.5} for top_k in (3, 2)
    ]
    assert rows[0]["generated_tokens"] == first(llm, "A", temperature=0, max_tokens=5).token_ids


def stop_as_the_release_would(monkeypatch, folder, start_job):
    """After one row, and without the settings that it did not record."""
    append = Journal.append

    def append_and_stop(*arguments):
        append(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(blocks, "_BLOCK_BYTES", 1)
        patch.setattr(Journal, "append", append_and_stop)
        with pytest.raises(KeyboardInterrupt):
            start_job()
    file = folder / "out.parquet.partial" / "job.json"
    state = json.loads(file.read_text())
    for name in ("generation_defaults", "scored_columns"):
        state["settings"].pop(name, None)
    file.write_text(json.dumps(state))


def test_a_job_that_began_without_its_generation_config_ends_without(tiny, tmp_path, monkeypatch):
    source = write_jsonl(tmp_path / "in.jsonl", [{"prompt": "A"}] * 4)
    engine = {"override_generation_config": {"temperature": 0}}
    expected = run_job(tiny, source, target=tmp_path / "plain.parquet")
    stop_as_the_release_would(monkeypatch, tmp_path, lambda: run_job(tiny, source, engine=engine))
    assert run_job(tiny, source, engine=engine, overwrite=False, generation_defaults={"temperature": 0}) == expected


def test_scored_prompts_are_not_mixed_with_scored_completions(tiny, tmp_path, monkeypatch):
    source = write_jsonl(tmp_path / "in.jsonl", [{"prompt": "A", "completion": "B"}] * 4)
    stop_as_the_release_would(monkeypatch, tmp_path, lambda: run_job(tiny, source, "score"))
    with pytest.raises(InvalidRequestError, match=r"scored_columns.*--overwrite"):
        run_job(tiny, source, "score", overwrite=False)
