"""What the tests of batch jobs share."""

import csv
import json

import duckdb
import pandas
import pyarrow.parquet

from oddsmith import EngineArgs
from oddsmith.data.recipe import Recipe
from oddsmith.data.table_job import TableJob

ERROR = "__inference_error__"


def write_jsonl(path, rows):
    path.write_text("".join(f"{row if isinstance(row, str) else json.dumps(row)}\n" for row in rows))
    return path


def read_everywhere(path):
    """The rows of a Parquet file or folder, once three readers have opened it."""
    table = pyarrow.parquet.read_table(path)
    assert "extension" not in str(table.schema.types)
    assert pandas.read_parquet(path).shape == table.shape
    pattern = path / "*.parquet" if path.is_dir() else path
    assert len(duckdb.sql(f"select * from '{pattern}'").fetchall()) == len(table)
    return table.to_pylist()


def run_job(model, source, task="generate", sampling=None, target=None, engine=None, overwrite=True, **recipe):
    """`oddsmith batch`, in this process."""
    target = target or source.with_name("out.parquet")
    args = EngineArgs(model, **{"seed": 0, "max_logprobs": -1, **(engine or {})})
    TableJob(source, target, args, Recipe(task, sampling or {}, **recipe), 0, print).run(overwrite)
    if target.suffix in (".csv", ".tsv"):
        with target.open(encoding="utf-8-sig", newline="") as stream:
            return list(csv.DictReader(stream, delimiter="," if target.suffix == ".csv" else "\t"))
    if target.suffix == ".jsonl":
        return [json.loads(line) for line in target.read_bytes().splitlines()]
    return pyarrow.parquet.read_table(target).to_pylist()


def assert_same_logprobs(column, logprobs):
    """To the bit."""
    assert [entry is None for entry in column] == [position is None for position in logprobs]
    for entry, position in zip(filter(None, column), filter(None, logprobs), strict=True):
        listed = {
            one["token_id"]: (one["logprob"], one["rank"], one["decoded_token"]) for one in [entry, *entry["top"]]
        }
        assert list(listed.items()) == [(token, tuple(vars(one).values())) for token, one in position.items()]


def assert_same_as_generate(row, output):
    best = output.outputs[0]
    assert (row["generated_text"], row["generated_tokens"]) == (best.text, best.token_ids)
    assert (row["finish_reason"], row["cumulative_logprob"]) == (best.finish_reason, best.cumulative_logprob)
    assert (row["prompt_token_ids"], row[ERROR]) == (output.prompt_token_ids, "")
    assert_same_logprobs(row["logprobs"] or [], best.logprobs or [])
    assert_same_logprobs(row["prompt_logprobs"] or [], output.prompt_logprobs or [])
    if len(output.outputs) > 1:
        for stored, completion in zip(row["completions"], output.outputs, strict=True):
            assert (stored["text"], stored["score"]) == (completion.text, completion.score)
            assert_same_logprobs(stored["logprobs"] or [], completion.logprobs or [])
