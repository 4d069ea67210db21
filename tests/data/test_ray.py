"""On a real, local Ray."""

import collections
import json
import os
import shutil
import signal
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from helpers import cli, run
from jobs import ERROR, assert_same_as_generate, read_everywhere, run_job, write_jsonl

from oddsmith import verify
from oddsmith.data import EngineProcessorConfig, build_llm_processor, build_processor, read_provenance
from oddsmith.data.postprocess import Postprocessor
from oddsmith.data.processor import map_on_actors
from oddsmith.data.schema import empty_value, joined_provenance, output_types

TIMING = ("batch_uuid", "time_taken_llm", "metrics")


def closed(**properties):
    return {"json": {"properties": properties, "required": list(properties), "additionalProperties": False}}


def by_id(rows):
    return [{k: v for k, v in row.items() if k not in TIMING} for row in sorted(rows, key=lambda row: row["id"])]


def test_rows_keep_their_own_settings_and_equal_generate(ray, llm, tiny, tmp_path):
    settings = [
        {"logprobs": 2, "prompt_logprobs": 1, "n": 2},
        {"logprobs": True, "top_k": np.int64(3), "seed": 2**53 + 1, "temperature": None},
        {"structured_outputs": closed(a={"type": "boolean"}), "logprobs": 5},
        {"structured_outputs": closed(b={"const": None}), "stop_token_ids": np.array([7, 8])},
        {"logit_bias": {5: 3.0}, "top_k": 3.0, "logits_processors": [lambda ids, logits: 2 * logits]},
        {"use_beam_search": True, "n": 3, "logprobs": 0, "max_tokens": 9},
        {},
    ]
    processor = build_llm_processor(
        EngineProcessorConfig(model_source=str(tiny), batch_size=1, should_continue_on_error=True),
        preprocess=lambda row: {
            "messages": [{"role": "user", "content": "cat " * (600 if row["id"] == 6 else row["id"])}],
            "sampling_params": settings[row["id"]],
        },
        postprocess=lambda row: dict(**row),
    )
    processor(ray.data.range(7)).write_parquet(tmp_path)
    *rows, failed = by_id(read_everywhere(tmp_path))
    settings[1].pop("temperature")
    settings[4]["top_k"] = 3
    for row, fields in zip(rows, settings[:6], strict=True):
        assert_same_as_generate(row, run(llm, row["prompt"], **{"seed": row["seed"], **fields}))
    assert rows[1]["seed"] == 2**53 + 1
    assert "max_model_len=512" in failed[ERROR]
    assert (failed["logprobs"], failed["finish_reason"]) == ([], "error")
    checked = verify(tiny, tmp_path)  # The row with a lambda cannot be repeated.
    assert (checked.exact.rows, checked.exact.differing_rows, checked.unchecked_rows) == (5, 0, 1)
    assert len({pyarrow.parquet.read_schema(file).remove_metadata() for file in tmp_path.iterdir()}) == 1
    assert ray.data.read_parquet(tmp_path).materialize().count() == 7
    source = read_provenance(tmp_path)
    assert (source["schema_version"], source["model"], source["logprobs_mode"]) == (1, str(tiny), "raw_logprobs")


def test_two_actors_and_a_kill_change_no_row(ray, tiny, tmp_path):
    def rows(actors, dataset, fatal=None):
        def die_once(row):
            if row["id"] == fatal and not (tmp_path / "died").exists():
                (tmp_path / "died").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return row

        config = EngineProcessorConfig(
            model_source=str(tiny), engine_kwargs={"seed": 5}, concurrency=actors, batch_size=8
        )
        prepare = lambda row: {"prompt": "The cat", "sampling_params": {"logprobs": 1}}  # noqa: E731
        return by_id(build_processor(config, prepare, die_once)(dataset).take_all())

    alone = rows(1, ray.data.range(100))
    assert [row["id"] for row in alone] == list(range(100))
    assert len({row["generated_text"] for row in alone}) > 90
    assert rows(2, ray.data.from_items([{"id": id} for id in reversed(range(100))]), fatal=50) == alone
    assert (tmp_path / "died").exists()


def test_whole_batches_are_in_flight_together(ray, tiny, tmp_path):
    def meet(row):
        (tmp_path / str(row["id"] // 32)).touch()
        deadline = time.monotonic() + 60
        while len(list(tmp_path.iterdir())) < 4:
            assert time.monotonic() < deadline
            time.sleep(0.01)
        return {"prompt": "A"}

    dataset = ray.data.from_items([{"id": id} for id in range(450)])
    rows = build_processor(EngineProcessorConfig(model_source=str(tiny)), meet)(dataset).take_all()
    assert sorted(collections.Counter(row["batch_uuid"] for row in rows).values()) == [2] + [32] * 14


def test_a_bad_row_fails_the_job_by_name(ray, tiny):
    dataset = ray.data.from_items([{"key": "good", "prompt": "A"}, {"key": "bad", "prompt": ""}])
    with pytest.raises(Exception, match=r"The row with key = 'bad' failed.*prompt is empty"):
        build_processor(EngineProcessorConfig(model_source=str(tiny), id_column="key"))(dataset).take_all()


def test_a_missing_model_fails_the_job(ray, tmp_path):
    with pytest.raises(Exception, match=r"has no config\.json"):
        build_processor(EngineProcessorConfig(model_source=str(tmp_path)))(ray.data.range(1)).take_all()


def test_settings_in_a_column_tensors_and_whole_vocabularies(ray, llm, tiny, tmp_path):
    fields = [{"logprobs": -1, "structured_outputs": closed(a={"type": "null"})}, {"logprobs": -1, "top_k": 2}]
    fields[1]["structured_outputs"] = closed(b={"type": "boolean"})
    table = pa.Table.from_pylist([{"id": i, "seed": "007", "sampling_params": f} for i, f in enumerate(fields)])
    dataset = ray.data.from_arrow(table).map(lambda row: row | {"tokenized_prompt": np.arange(5, 9), "x": np.eye(2)})
    config = EngineProcessorConfig(model_source=str(tiny), engine_kwargs={"max_logprobs": -1})
    rename = lambda row: row | {"array": np.stack([entry["full"] for entry in row["logprobs"]])}  # noqa: E731
    output = build_processor(config, postprocess=rename)(dataset).materialize()
    assert output.schema().base_schema.field("array").type == pa.list_(pa.list_(pa.float32()))
    for row, own in zip(by_id(output.take_all()), fields, strict=True):
        expected = run(llm, [5, 6, 7, 8], seed=row["seed"], **own).outputs[0]
        np.testing.assert_array_equal(row["array"], expected.logprobs.arrays.full)
        np.testing.assert_array_equal(row["x"], np.eye(2))
        assert row["input_seed"] == "007"


def test_the_command_gives_the_same_file_on_ray(ray, tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", ray.get_runtime_context().gcs_address)
    source = write_jsonl(tmp_path / "in.jsonl", [{"prompt": "cat " * i} for i in range(70)])
    flags = ["--seed", 0, "--max-tokens", 4, "--logprobs", 2, "--ray", "--concurrency", 2]
    cli("batch", tiny, source, tmp_path / "ray.parquet", *flags)
    assert read_everywhere(tmp_path / "ray.parquet") == run_job(tiny, source, sampling={"max_tokens": 4, "logprobs": 2})


def test_generating_by_a_generation_config_and_scoring_the_result(ray, llm, tiny, tmp_path):
    model = str(shutil.copytree(tiny, tmp_path / "model"))
    (tmp_path / "model" / "generation_config.json").write_text(json.dumps({"top_k": 2, "max_new_tokens": 3}))

    def rows(given, preprocess=None, **fields):
        processor = build_processor(EngineProcessorConfig(model_source=model, **fields), preprocess)
        return processor(ray.data.from_items(given)).take_all()

    (unasked,) = rows([{"prompt": "The cat"}], engine_kwargs={"device": "auto"})
    (asked,) = rows([{"prompt": "The cat"}], engine_kwargs={"generation_config": "auto"})
    assert (json.loads(unasked["params"]), json.loads(asked["params"])) == ({}, {"max_tokens": 3, "top_k": 2})

    given = {name: asked[name] for name in ("prompt", "prompt_token_ids", "generated_tokens", "generated_text")}
    pick = lambda row: {"text": "A"} if row["id"] else {}  # noqa: E731
    tokens, text = by_id(rows([given | {"id": id} for id in range(2)], pick, task_type="score"))
    (expected,) = llm.loglikelihood([(asked["prompt_token_ids"], asked["generated_tokens"])])
    assert (tokens["cumulative_logprob"], text["perplexity"]) == (expected.logprob, llm.perplexity("A")[0].perplexity)


def test_an_accelerator_is_given_to_the_engine(ray):
    class Dataset:
        def map_batches(self, actor, fn_constructor_kwargs, num_gpus=0, **_):
            return fn_constructor_kwargs["config"].engine_kwargs.get("device"), num_gpus

    config = EngineProcessorConfig(model_source="any", accelerator_type="L4")
    assert map_on_actors(Dataset(), object, config) in [("cuda", 1), ("mps", 0)]


def test_nodes_that_take_turns_are_listed_once_in_the_provenance():
    fast, slow = ({"instruction_set": name, "fingerprint": "a"} for name in ("avx2", "baseline"))
    blocks = [fast, slow, fast, slow, fast | {"fingerprint": "b"}, fast]
    makers = joined_provenance((source, 10) for source in blocks)["also_run_on"]
    listed = [(one["first_request_id"], one["instruction_set"], one["fingerprint"]) for one in makers]
    assert listed == [(10, "baseline", "a"), (40, "avx2", "b"), (50, "avx2", "a")]


def test_a_block_of_failed_rows_has_the_schema_of_good_ones():
    types = output_types("generate")
    failed = {name: empty_value(kind) for name, kind in types.items()} | {"id": 1, ERROR: "Too long."}

    def postprocess(row):
        return {"id": row["id"], "scores": row["logprobs"], "first": row["logprobs"][0]["logprob"]}

    table = Postprocessor(postprocess, types, {}, keeps_errors=True).table([failed], {"id": pa.int8()})
    assert table.to_pylist() == [{"id": None, "scores": None, "first": None, ERROR: "Too long."}]
    assert table.schema.types == [pa.int8(), types["logprobs"], pa.float64(), pa.string()]


def test_a_failed_rows_odd_value_does_not_fail_its_block():
    types = output_types("classify")
    blank = {name: empty_value(kind) for name, kind in types.items()}
    good, bad = blank | {"labels": ["a"]}, blank | {"labels": 7, ERROR: "Not a list."}
    postprocessor = Postprocessor(None, types, {}, keeps_errors=True)
    mixed, failed = (postprocessor.table(rows, {}) for rows in ([bad, good], [bad]))
    assert (mixed["labels"].to_pylist(), failed.schema) == ([None, ["a"]], mixed.schema)


@pytest.mark.parametrize(
    "fields",
    [
        {"task_type": "rerank"},
        {"concurrency": (2, 1)},
        {"engine_kwargs": {"max_model_length": 5}},
        {"engine_kwargs": {"max_num_seqs": 0}},
        {"dynamic_lora_loading_path": "adapters"},
        {"prepare_multimodal_stage": True},
        {"unheard_of": 1},
    ],
    ids=json.dumps,
)
def test_bad_configs(fields):
    ((name, value),) = fields.items()
    with pytest.raises(ValueError, match=next(iter(value)) if isinstance(value, dict) else name):
        EngineProcessorConfig(model_source="any", **fields)


def test_older_field_names():
    config = EngineProcessorConfig(model_source="any", apply_chat_template=False, tokenize=False, has_image=False)
    assert not config.chat_template_stage.enabled
