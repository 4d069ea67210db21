import json
import shutil
import subprocess

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from helpers import COMMAND, cli
from jobs import run_job, write_jsonl
from peft_adapters import save_adapter
from serving import HELLO, strict_json

from oddsmith import InvalidRequestError, verify
from oddsmith.backends.native.kernels import supported_isas
from oddsmith.data import read_provenance
from oddsmith.data.schema import sidecar, with_provenance

SAMPLING = {"max_tokens": 12, "ignore_eos": True, "logprobs": 2}
ROWS = [
    {"prompt": "The cat", "seed": "an input's own"},
    {"text": "A dog, é 猫", "sampling_params": {"n": 2, "top_p": 0.9, "logit_bias": {"7": 3}, "entropy": True}},
    {"prompt": "", "seed": "fails"},
    {"messages": HELLO, "sampling_params": {"use_beam_search": True, "n": 2, "prompt_logprobs": 1}},
    {"prompt": "B", "sampling_params": {"structured_outputs": {"regex": "[a-c]+"}, "logprobs": -1}},
    {"prompt": "C", "sampling_params": {"best_of": 3, "top_k": 1, "logprobs_mode": "processed_logprobs"}},
]


@pytest.fixture(scope="module")
def made(tiny, tmp_path_factory):
    """By the plainest instruction set."""
    source = write_jsonl(tmp_path_factory.mktemp("made") / "in.jsonl", ROWS)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ODDSMITH_ISA", supported_isas()[-1])
        for name in ("out.jsonl", "out.parquet"):
            run_job(tiny, source, sampling=SAMPLING, target=source.with_name(name))
    assert read_provenance(source.with_name("out.jsonl"))["instruction_set"] == supported_isas()[-1]
    return source.with_name("out.jsonl")


def edited(made, folder, change=lambda rows: None, **provenance):
    rows = [json.loads(line) for line in made.read_bytes().splitlines()]
    change(rows)
    sidecar(folder / "edited.jsonl").write_text(json.dumps(read_provenance(made) | provenance))
    return write_jsonl(folder / "edited.jsonl", rows)


def setting(*path, to):
    def change(value):
        for step in path[:-1]:
            value = value[step]
        value[path[-1]] = to(value[path[-1]])

    return change


def next_float(value):
    return float(np.nextafter(np.float32(value), np.float32(0)))


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
def test_an_honest_file_passes(tiny, llm, made, suffix):
    result = verify(tiny, made.with_suffix(suffix))
    assert (result.passed, result.exact.rows, result.failed_rows, result.measured) == (True, 5, 1, None)
    assert (result.exact.rows_with_logprobs, result.fingerprint) == (5, llm.fingerprint)


@pytest.mark.parametrize(
    ("path", "to", "position", "field"),
    [
        ((0, "generated_tokens", 4), lambda token: token ^ 1, 4, "generated_tokens[4]"),
        ((0, "generated_tokens"), lambda tokens: tokens[:7], 7, "generated_tokens[7]"),
        ((0, "logprobs", 5, "logprob"), next_float, 5, "logprobs[5].logprob"),
        ((0, "generated_text"), lambda text: text + "!", None, "generated_text"),
        ((0, "prompt"), lambda text: "Not " + text, 0, "prompt_token_ids[0]"),
        ((0, "request_id"), lambda id: id + 1, None, "seed"),
        ((1, "completions", 1, "logprobs", 3, "top", 1, "logprob"), next_float, 3, None),
        ((3, "prompt_logprobs", 2, "rank"), lambda rank: rank + 1, 2, "prompt_logprobs[2].rank"),
        ((4, "logprobs", 6, "full", 99), next_float, 6, "logprobs[6].full[99]"),
    ],
)
def test_one_change_is_found(tiny, made, tmp_path, path, to, position, field):
    result = verify(tiny, edited(made, tmp_path, setting(*path, to=to)))
    found = result.exact.first_difference
    assert (result.passed, result.exact.differing_rows) == (False, 1)
    assert (found.row, found.position) == (f"Line {path[0] + 1}", position)
    assert found.field == (field or "completions[1].logprobs[3].top[1].logprob")


def test_a_quantised_model_is_caught_whatever_it_says(tiny, made, tmp_path):
    rounded = tmp_path / "rounded.jsonl"
    run_job(tiny, made.with_name("in.jsonl"), sampling=SAMPLING, target=rounded, engine={"quantization": "int8"})
    declared = verify(tiny, rounded)
    assert not declared.passed
    assert any('"quantization": "int8"' in note for note in declared.notes)
    assert verify(tiny, rounded, quantization="int8").passed

    shutil.copy(sidecar(made), sidecar(rounded))
    disguised = verify(tiny, rounded)
    assert (disguised.passed, disguised.exact.differing_rows) == (False, 5)


def test_the_file_chooses_no_code(tiny, made, tmp_path):
    engine = read_provenance(made)["engine"] | {"logits_processors": ["no_such_module:Plugin"], "tokenizer": "absent"}
    assert verify(tiny, edited(made, tmp_path, engine=engine)).passed


@pytest.mark.parametrize(
    ("task", "recipe", "column"),
    [
        ("score", {"sampling": {"logprobs": 1}}, "perplexity"),
        ("classify", {"labels": [" a", " b"]}, "predicted_label"),
        ("classify", {"labels": {"a": [" a", " A"], "b": " b"}}, "total_probability"),
        ("embed", {}, "embeddings"),
    ],
)
def test_other_tasks(tiny, tmp_path, task, recipe, column):
    source = write_jsonl(tmp_path / "in.jsonl", [{"body": "The cat sat"}, {"body": "on the mat"}])
    run_job(tiny, source, task, target=(made := tmp_path / "out.jsonl"), column="body", **recipe)
    assert verify(tiny, made).passed
    found = verify(tiny, edited(made, tmp_path, setting(1, column, to=lambda value: value * 2))).exact.first_difference
    assert (found.row, found.field.partition("[")[0]) == ("Line 2", column)


def test_a_template_is_filled_again(tiny, tmp_path):
    source = write_jsonl(tmp_path / "in.jsonl", [{"body": "The cat sat"}, {"body": "on the mat"}])
    run_job(tiny, source, "generate", target=(made := tmp_path / "out.jsonl"), template="Q: {body}\nA:")
    assert verify(tiny, made).passed
    assert not verify(tiny, edited(made, tmp_path, setting(1, "body", to=str.upper))).passed


def test_a_table_of_words_is_refused(tiny, tmp_path):
    source = write_jsonl(tmp_path / "in.jsonl", [{"text": "The cat sat"}])
    run_job(tiny, source, "surprisal", target=(made := tmp_path / "out.jsonl"))
    with pytest.raises(InvalidRequestError, match="has a row for each word"):
        verify(tiny, made)


def test_a_folder_that_does_not_say_how_its_input_was_read(tiny, made, tmp_path):
    table = pyarrow.parquet.read_table(made.with_suffix(".parquet")).drop_columns(["messages", "sampling_params"])
    source = {key: value for key, value in read_provenance(made).items() if key not in ("input", "sampling_params")}
    for name, part in (("a", table[:3]), ("b", table[3:])):
        pyarrow.parquet.write_table(with_provenance(part, source), tmp_path / f"{name}.parquet")
    assert verify(tiny, tmp_path).passed
    part = part.set_column(part.schema.get_field_index("seed"), "seed", pa.array([1, 2, 3], pa.uint64()))
    pyarrow.parquet.write_table(with_provenance(part, source), tmp_path / "b.parquet")
    assert verify(tiny, tmp_path).exact.first_difference.row == "Row 2 of b.parquet"


def test_rows_of_an_earlier_arithmetic_are_measured(tiny, made, tmp_path):
    later = {"first_request_id": 2, "arithmetic_version": read_provenance(made)["arithmetic_version"]}
    change = setting(0, "logprobs", 5, "logprob", to=next_float)
    file = edited(made, tmp_path, change, arithmetic_version=1, also_run_on=[later])
    result = verify(tiny, file)
    assert (result.passed, result.exact.rows, result.measured.rows) == (True, 3, 2)
    assert (result.measured.resembles, result.measured.worst.position, result.measured.tokens) == ("float32", 5, 36)
    assert not verify(tiny, file, mode="exact").passed


def test_a_row_that_cannot_be_checked_fails_the_file(tiny, made, tmp_path):
    result = verify(tiny, edited(made, tmp_path, lambda rows: rows.insert(1, "{broken")))
    assert (result.passed, result.exact.rows, result.unchecked_rows) == (False, 5, 1)
    assert result.first_unchecked.startswith("Line 2: ")


def test_refusals_come_before_the_model_loads(made, tmp_path):
    for file, options, message in [
        (shutil.copy(made, tmp_path), {}, "provenance .* is missing"),
        (tmp_path / "absent.jsonl", {}, "There is no file"),
        (made.with_name("in.jsonl"), {}, "neither a batch job's rows nor"),
        (made, {"requests": made}, "has its own requests"),
        (made, {"mode": "loose"}, "mode must be"),
        (made, {"seed": 1}, "seeds come from the file"),
    ]:
        with pytest.raises(InvalidRequestError, match=message):
            verify("no/such-model", file, **options)


def test_the_command(tiny, made, tmp_path):
    assert cli("verify", tiny, made).startswith("Passed. This model gives the same result, to the bit, for 5 rows.")
    file = edited(made, tmp_path, setting(0, "logprobs", 5, "logprob", to=lambda value: float("nan")))
    done = subprocess.run([*COMMAND, "verify", tiny, file, "--json"], capture_output=True)
    found = strict_json(done.stdout)["exact"]["first_difference"]
    assert (done.returncode, found["row"], found["position"], found["claimed"]) == (1, "Line 1", 5, "nan")


def test_a_rows_adapter_must_be_given(tiny, tmp_path):
    save_adapter(tiny, tmp_path / "tuned")
    options = {"lora_modules": {"tuned": tmp_path / "tuned"}}
    source = write_jsonl(tmp_path / "in.jsonl", [{"prompt": "The cat", "model": "tuned"}, {"prompt": "The cat"}])
    run_job(tiny, source, sampling=SAMPLING, target=(made := tmp_path / "out.jsonl"), engine=options)
    assert verify(tiny, made, **options).passed
    assert verify(tiny, made).exact.differing_rows == 1
