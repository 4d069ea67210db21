"""Templates, spreadsheets, and the table with a row for each word."""

import csv
import json
from dataclasses import asdict

import duckdb
import pandas
import pyarrow.parquet
import pytest
from helpers import cli
from jobs import ERROR, read_everywhere, run_job, write_jsonl
from typer.testing import CliRunner

from oddsmith import InvalidRequestError
from oddsmith.cli import app
from oddsmith.data import read_provenance, schema, table_job
from oddsmith.data.journal import Journal

LABELS = {"cat": [" cat", " Cat"], "dog": [" dog"]}


def test_a_classified_spreadsheet(llm, tiny, tmp_path):
    texts = ['=HYPERLINK("x")', "@cmd", " +1+1", "-3.5", 'Café, "我"\n{text} \\n', "\tx"]
    with (tmp_path / "in.csv").open("w", newline="") as stream:
        csv.writer(stream).writerows([["=id", "The Text", "probability_cat"], *([7, text, "mine"] for text in texts)])
    template = r"{{Review}}: {the text}\nIt is a"
    cli(
        "batch", tiny, tmp_path / "in.csv", tmp_path / "out.csv", "--template", template, "--labels", json.dumps(LABELS)
    )

    table = pandas.read_csv(tmp_path / "out.csv", keep_default_na=False, float_precision="round_trip")
    assert list(table) == [
        *("'=id", "the text", "input_probability_cat", "predicted_label", "probability_cat", "probability_dog"),
        *("total_probability", "num_input_tokens", "request_id", ERROR),
    ]
    assert list(table["the text"]) == ["'" + texts[0], "'@cmd", "' +1+1", "-3.5", texts[4], "'\tx"]
    expected = llm.classify([f"{{Review}}: {text}\nIt is a" for text in texts], LABELS, use_tqdm=False)
    assert list(table["probability_dog"]) == [result.probabilities["dog"] for result in expected]
    assert list(table["total_probability"]) == [result.total_probability for result in expected]
    assert len(duckdb.sql(f"select * from '{tmp_path / 'out.csv'}'").fetchall()) == len(texts)
    assert read_provenance(tmp_path / "out.csv")["input"]["flags"]["template"] == template


def test_rows_with_labels_of_their_own_and_generated_text_as_tsv(tiny, tmp_path):
    rows = [{"text": "The", "labels": labels} for labels in ([" a", " b"], [" b", " c"], 7)]
    own = run_job(tiny, write_jsonl(tmp_path / "in.jsonl", rows), "classify", target=tmp_path / "out.tsv")
    assert [[bool(row[f"probability_{label}"]) for label in "abc"] for row in own] == [[1, 1, 0], [0, 1, 1], [0, 0, 0]]
    assert own[2][ERROR].startswith("Line 3")

    formula = {"structured_outputs": {"choice": ["=1+1"]}, "logprobs": 0}
    row = run_job(tiny, tmp_path / "in.jsonl", sampling=formula, target=tmp_path / "out.tsv")[0]
    assert (row["generated_text"], json.loads(row["labels"])) == ("'=1+1", [" a", " b"])
    assert "".join(entry["decoded_token"] for entry in json.loads(row["logprobs"])) == "=1+1</s>"
    assert not row.keys() & {"completions", "prompt_token_ids", "metrics"}


def test_a_template_in_every_task(llm, tiny, tmp_path):
    def job(task, row, template="Q: {q}", **recipe):
        return run_job(tiny, write_jsonl(tmp_path / "in.jsonl", [row, {"other": 1}]), task, template=template, **recipe)

    generated, lacking = job("generate", {"q": 2, "messages": "unread"})
    assert generated["prompt"] == "Q: 2"
    assert "no value for {q}" in lacking[ERROR]
    assert "[user] Q: 2" in job("generate", {"q": 2}, chat=True)[0]["prompt"]
    assert [row["word"] for row in job("surprisal", {"q": "a b"})] == ["Q:", "a", "b", None]
    (whole,), (pair,) = llm.perplexity("Q: 2 4", use_tqdm=False), llm.loglikelihood([("Q: 2", " 4")], use_tqdm=False)
    assert job("score", {"q": 2, "completion": " 4"}, "Q: {q}{completion}")[0]["cumulative_logprob"] == whole.logprob
    assert job("score", {"q": 2, "completion": " 4"})[0]["cumulative_logprob"] == pair.logprob
    assert job("score", {"q": 2, "a": " 4"}, column="a")[0]["cumulative_logprob"] == pair.logprob
    for template, message in [("{r}{q}", "no column 'r'"), ("{q}}", "lone } at character 4"), ("Q", "a {column}")]:
        with pytest.raises(InvalidRequestError, match=message):
            job("generate", {"q": 2}, template)


@pytest.mark.parametrize("ending", ["parquet", "jsonl", "csv"])
def test_a_row_for_each_word(llm, tiny, tmp_path, ending):
    rows = [{"item": 1, "text": "Café 🦉 sat."}, {"item": 2, "text": " "}, {"item": 3, "regions": ["The old", "man"]}]
    source = write_jsonl(tmp_path / "in.jsonl", [row | {"word": "mine"} for row in rows] + [{"text": "a " * 40_000}])
    found = run_job(tiny, source, "surprisal", target=(target := tmp_path / f"out.{ending}"))
    assert [str(row["request_id"]) for row in found] == list("0001223")
    assert [(str(row["item"]), row["input_word"]) for row in found[:-1]] == [(item, "mine") for item in "111233"]
    assert "has no words" in found[3][ERROR]
    assert "Divide the text among rows" in found[6][ERROR]
    units = llm.surprisal([rows[0]["text"], rows[2]["regions"]], use_tqdm=False)
    expected = [[index, *asdict(unit).values()] for own in units for index, unit in enumerate(own)]
    columns = ["word_index", "word", "start", "end", "logprob", "surprisal", "entropy"]
    assert [[str(row[name]) for name in columns] for row in found if not row[ERROR]] == [
        list(map(str, e)) for e in expected
    ]
    assert read_provenance(target)["task"] == "surprisal"
    if ending == "parquet":
        read_everywhere(target)


def stop_after_two_rows(patch):
    append = Journal.append

    def appending(self, *block):
        append(self, *block)
        if self.counts.rows == 2:
            raise KeyboardInterrupt

    patch.setattr(table_job, "CHECKPOINT_SECONDS", 0)
    patch.setattr(Journal, "append", appending)


def test_a_table_of_words_resumes(tiny, tmp_path):
    (source := tmp_path / "in.txt").write_text("The cat sat\n" * 4)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        stop_after_two_rows(patch)
        run_job(tiny, source, "surprisal", target=tmp_path / "stopped.csv")
    resumed = run_job(tiny, source, "surprisal", target=tmp_path / "stopped.csv", overwrite=False)
    assert resumed == run_job(tiny, source, "surprisal", target=tmp_path / "whole.csv")


def test_a_job_from_before_a_column_was_added_goes_on_without_it(tiny, tmp_path):
    source = write_jsonl(tmp_path / "in.jsonl", [{"context": "The", "labels": ["a"], "total_probability": "mine"}] * 4)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        stop_after_two_rows(patch)
        patch.delitem(schema._TASK_COLUMNS["classify"], "total_probability")
        run_job(tiny, source, "classify")
    state = json.loads((file := tmp_path / "out.parquet.partial/job.json").read_text())
    del state["settings"]["later_columns"]
    file.write_text(json.dumps(state))
    run_job(tiny, source, "classify", overwrite=False)
    assert pyarrow.parquet.read_table(tmp_path / "out.parquet")["total_probability"].to_pylist() == ["mine"] * 4


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--surprisal", "--score"], "--surprisal cannot go with"),
        (["--surprisal", "--unit", "letter"], "one of word, token"),
        (["--surprisal", "--max-tokens", "3"], "left out of a surprisal job"),
        (["--unit", "token"], "need --surprisal"),
        (["--turns", "last"], "--turns needs --score"),
        (["--score", "--turns", "first"], "--turns must be"),
        (["--score", "--temperature", "0"], "at least 0.01"),
        (["--labels", "yes"], "--labels must be JSON"),
        (["--labels", '{"a": "x", "b": "x"}'], "share a spelling"),
        (["--template", "{a}", "--column", "b"], "only in --score"),
    ],
)
def test_flags_are_refused_before_any_work(flags, message):
    error = CliRunner().invoke(app, ["batch", "no-model", "in.csv", "out.csv", *flags]).exception
    assert isinstance(error, InvalidRequestError)
    assert message in str(error)
