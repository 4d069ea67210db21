import datetime
import json
import math
import signal
import subprocess
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from helpers import COMMAND, cli, run
from jobs import ERROR, assert_same_as_generate, read_everywhere, run_job, write_jsonl
from openai.types import Completion
from openai.types.chat import ChatCompletion
from serving import HELLO, strict_json, wait_for

from oddsmith import EngineArgs, InvalidRequestError, PoolingParams
from oddsmith.data import blocks, read_provenance, table_job
from oddsmith.data.openai_job import OpenAIJob


def test_rows_equal_generate_and_bad_ones_say_where(llm, tiny, tmp_path):
    fields = {"logprobs": 2, "prompt_logprobs": 1, "n": 2}
    rows = [{"prompt": "The cat", "sampling_params": fields}, {"prompt": "cat " * 600}, "", "{oops", {"prompt": 5}]
    rows += [{"messages": HELLO, "sampling_params": {"logprobs": True}, "seed": "mine"}]
    cli("batch", tiny, write_jsonl(tmp_path / "in.jsonl", rows), tmp_path / "out.parquet", "--max-tokens", 5)
    good, long, broken, number, chat = read_everywhere(tmp_path / "out.parquet")
    assert_same_as_generate(good, run(llm, "The cat", seed=good["seed"], max_tokens=5, **fields))
    assert json.loads(good["params"]) == {**fields, "max_tokens": 5}
    assert [row[ERROR][:7] for row in (long, broken, number)] == ["Line 2:", "Line 4:", "Line 5:"]
    assert chat["prompt_token_ids"] == llm.get_tokenizer().apply_chat_template(HELLO, add_generation_prompt=True)
    assert (number["prompt"], chat["input_seed"]) == ("5", "mine")
    source = read_provenance(tmp_path / "out.parquet")
    assert (source["model"], source["sampling_params"]) == (str(tiny), {"max_tokens": 5})
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.jsonl", "out.parquet"]


def test_input_columns_come_out_unchanged(tiny, tmp_path):
    columns = {
        "Prompt": pa.array(["A", "B"], pa.large_string()),
        "when": pa.array([1, None], pa.timestamp("ns")),
        "kind": pa.array(["x", "x"]).dictionary_encode(),
        "day": [datetime.date(2020, 1, 2), None],
        "tags": pa.array([[("a", b"\xff")], None], pa.map_(pa.string(), pa.binary())),
    }
    pyarrow.parquet.write_table(pa.table(columns), tmp_path / "in.parquet")
    assert run_job(tiny, tmp_path / "in.parquet", target=tmp_path / "out.jsonl")[0]["tags"] == [["a", "/w=="]]
    run_job(tiny, tmp_path / "in.parquet")
    kept = pyarrow.parquet.read_table(tmp_path / "out.parquet").columns[:5]
    assert kept == pyarrow.parquet.read_table(tmp_path / "in.parquet").columns

    rows = [
        {"text": "A", "n": 2**60 + 1, "x": 1, "m": {"a": [1]}, "e": {}},
        {"text": "B", "n": 0.5, "x": 1.5, "m": {"b": ""}},
    ]
    source = write_jsonl(tmp_path / "in.jsonl", rows)
    assert [(r["n"], r["x"], r["m"], r["e"]) for r in run_job(tiny, source)] == [
        (str(2**60 + 1), 1, {"a": [1], "b": None}, "{}"),
        ("0.5", 1.5, {"a": None, "b": ""}, None),
    ]
    processed = {"top_k": 1, "logprobs": 2, "logprobs_mode": "processed_logprobs"}
    written = run_job(tiny, source, sampling=processed, target=tmp_path / "out.jsonl")
    assert [{name: out[name] for name in row} for out, row in zip(written, rows, strict=True)] == rows
    assert [one["logprob"] for one in written[0]["logprobs"][0]["top"]] == [0, -9999]
    assert read_provenance(tmp_path / "out.jsonl")["sampling_params"] == processed


def test_scoring(llm, oracle, tiny, tmp_path):
    turns = [("user", "Hello"), ("assistant", "The cat"), ("user", "More"), ("assistant", "cats")]
    rows = [{"text": "The cats sat. " * 150}, {"prompt": "The", "continuation": " cat sat"}]
    rows += [{"messages": [{"role": role, "content": content} for role, content in turns]}]
    text, pair, chat = run_job(tiny, write_jsonl(tmp_path / "in.jsonl", rows), "score", {"logprobs": 3})
    (whole,) = llm.perplexity(rows[0]["text"], use_tqdm=False)
    assert (text["perplexity"], [entry["logprob"] for entry in text["logprobs"]]) == (
        whole.perplexity,
        whole.token_logprobs,
    )
    assert text["num_scored_tokens"] > 512
    assert pair["cumulative_logprob"] == llm.loglikelihood([("The", " cat sat")], use_tqdm=False)[0].logprob
    assert "".join(entry["decoded_token"] for entry in chat["logprobs"]).split() == ["The", "cat</s>", "cats</s>"]
    expected = oracle.logprobs(chat["prompt_token_ids"])
    for at, entry in zip(chat["scored_positions"], chat["logprobs"], strict=True):
        best = np.argsort(-expected[at - 1])[:3]
        assert (entry["token_id"], [one["token_id"] for one in entry["top"]]) == (
            chat["prompt_token_ids"][at],
            list(best),
        )
        assert entry["tail_probability"] == pytest.approx(1 - np.exp(expected[at - 1, best]).sum(), abs=1e-4)


def test_labels(oracle, tiny, tmp_path):
    (tmp_path / "in.csv").write_text('text,labels\nThe,\nThe,"["" a""]"\nThe,oops\n')
    both, own, bad = run_job(tiny, tmp_path / "in.csv", "classify", labels=[" cat", " cats sat"])
    start = len(oracle.tokenizer.encode("The")) - 1
    weights = [
        math.exp(oracle.token_logprobs(oracle.tokenizer.encode(t))[start:].sum()) for t in ("The cat", "The cats sat")
    ]
    assert [one["probability"] for one in both["label_scores"]] == pytest.approx(
        np.divide(weights, sum(weights)), rel=1e-3
    )
    assert (own["predicted_label"], own["label_scores"][0]["probability"]) == (" a", 1)
    assert "labels is not valid JSON" in bad[ERROR]


def test_whole_vocabularies_come_in_bounded_blocks(llm, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "_BLOCK_BYTES", 50_000)
    monkeypatch.setattr(table_job, "_ROW_GROUP_BYTES", 1)
    (tmp_path / "in.txt").write_text("The cat\n" * 10)
    rows = run_job(tiny, tmp_path / "in.txt", sampling={"logprobs": -1, "ignore_eos": True})
    expected = run(llm, "The cat", seed=rows[9]["seed"], logprobs=-1, ignore_eos=True).outputs[0].logprobs.arrays.full
    np.testing.assert_array_equal([entry["full"] for entry in rows[9]["logprobs"]], expected)
    assert pyarrow.parquet.ParquetFile(tmp_path / "out.parquet").num_row_groups >= 5


def stop_midway(arguments, journal, number):
    before = journal.stat().st_size if journal.exists() else 0
    with subprocess.Popen([*COMMAND, *map(str, arguments)], stderr=subprocess.PIPE, text=True) as job:
        wait_for(lambda: journal.exists() and journal.stat().st_size > before)
        job.send_signal(signal.SIGSTOP)
        assert "Another job is writing" in cli(*arguments, status=1)
        job.send_signal(number)
        job.send_signal(signal.SIGCONT)
        log = job.stderr.read()
    assert job.returncode
    return log


def test_a_killed_job_resumes_to_the_same_file(tiny, tmp_path):
    (source := tmp_path / "in.txt").write_text(text := "".join(f"Cat {i}\n" for i in range(2500)))
    target, journal = tmp_path / "out.parquet", tmp_path / "out.parquet.partial" / "blocks"
    command = ["batch", tiny, source, target, "--max-tokens", 24, "--logprobs", 1]
    stop_midway(command, journal, signal.SIGKILL)
    assert "The same command will resume" in stop_midway(command, journal, signal.SIGINT)
    with journal.open("ab") as stream:
        stream.write(b"\xff" * 100)  # As if cut off in a write.

    assert "had sampling" in cli(*command, "--top-k", 3, status=1)
    source.write_text(text + "More\n")
    assert "had other input" in cli(*command, status=1)
    source.write_text(text)
    cli(*command, "--num-threads", 1)
    assert "exists" in cli(*command, status=1)

    engine = read_provenance(target)["engine"]
    undisturbed = run_job(tiny, source, "generate", {"max_tokens": 24, "logprobs": 1}, tmp_path / "b.parquet", engine)
    assert pyarrow.parquet.read_table(target).to_pylist() == undisturbed


def test_other_work_is_never_overwritten(tiny, tmp_path):
    source = write_jsonl(tmp_path / "in.jsonl", [{"prompt": "A"}])
    with pytest.raises(InvalidRequestError, match="is the input"):
        run_job(tiny, source, target=source)
    (tmp_path / "out.parquet.partial").mkdir()
    Path(tmp_path, "out.parquet.partial", "notes").touch()
    with pytest.raises(InvalidRequestError, match="in the way"):
        run_job(tiny, source)


@pytest.mark.parametrize("flags", [["--score", "--temperature", 0], ["--logprobs", 50], ["--system", "Be brief."]])
def test_flags_that_would_fail_every_row_are_refused_at_once(tiny, tmp_path, flags):
    message = cli("batch", tiny, tmp_path / "absent.txt", tmp_path / "out.jsonl", *flags, status=1)
    assert flags[-2].lstrip("-") in message


def test_run_batch_answers_as_the_server_does(server, llm, tiny, tmp_path):
    def line(url="/v1/completions", **body):
        return {"custom_id": str(len(body)), "method": "POST", "url": url, "body": {"model": "m", "seed": 1, **body}}

    lines = [
        line(prompt=["A", "B"], logprobs=2),
        line("/v1/chat/completions", messages=HELLO, max_tokens=5, logprobs=True),
    ]
    bad = [line(prompt="A", stream=True), line(prompt=[[]]), line(prompt="A", n="2"), line("/v1/rerank"), "{"]
    source = write_jsonl(tmp_path / "in.jsonl", [*lines, *bad, line(prompt="A", model="other")])
    cli("run-batch", "-i", source, "-o", tmp_path / "out.jsonl", "--model", tiny, "--served-model-name", "m")
    results = [strict_json(text) for text in (tmp_path / "out.jsonl").read_bytes().splitlines()]
    assert [result["response"]["status_code"] for result in results] == [200] * 2 + [400] * 5 + [404]
    for request, result, kind in zip(lines, results, (Completion, ChatCompletion), strict=False):
        body = result["response"]["body"]
        assert (kind.model_validate(body).model, body["system_fingerprint"]) == ("m", llm.fingerprint)
        assert (result["custom_id"], result["error"]) == (request["custom_id"], None)
        assert body["choices"] == server.post(request["url"], **request["body"])["choices"]
    assert [result["error"]["error"]["param"] for result in results[2:]] == [
        "stream",
        "prompt",
        "n",
        "url",
        None,
        "model",
    ]
    assert results[6]["error"]["error"]["message"].startswith("Line 7:")


def test_run_batch_embeds(llm, tiny, tmp_path):
    bodies = [{"input": ["A", "The cat"], "dimensions": 8}, {"input": [[]]}]
    lines = [{"custom_id": "a", "url": "/v1/embeddings", "body": body} for body in bodies]
    source, target = write_jsonl(tmp_path / "in.jsonl", lines), tmp_path / "out.jsonl"
    OpenAIJob(source, target, EngineArgs(tiny), [], print).run(False)
    good, bad = map(strict_json, target.read_bytes().splitlines())
    expected = llm.embed(["A", "The cat"], pooling_params=PoolingParams(dimensions=8), use_tqdm=False)
    assert [one["embedding"] for one in good["response"]["body"]["data"]] == [e.outputs.embedding for e in expected]
    assert bad["error"]["error"]["param"] == "input"


def test_empty_chat_cells_of_a_csv_are_left_out(tiny, tmp_path):
    (tmp_path / "in.csv").write_text("text,tools,tool_choice,parallel_tool_calls,reasoning_effort\nHello,,,,\n")
    (tmp_path / "plain.csv").write_text("text\nHello\n")
    (row,), (plain,) = (run_job(tiny, tmp_path / name, chat=True) for name in ("in.csv", "plain.csv"))
    assert (row[ERROR], row["generated_tokens"]) == ("", plain["generated_tokens"])
