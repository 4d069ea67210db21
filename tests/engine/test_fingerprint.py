import hashlib
import json
import os
import re
import shutil

import pytest
from jobs import run_job, write_jsonl
from serving import wait_for

from oddsmith import LLM, AsyncLLM, LLMEngine, ModelLoadError
from oddsmith.backends.choice import ARITHMETIC_VERSION
from oddsmith.backends.native.kernels import supported_isas
from oddsmith.checkpoints import digests
from oddsmith.data import read_provenance
from oddsmith.data.schema import joined_provenance
from oddsmith.plugins import DryPenalty


@pytest.fixture
def copy(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "copy")


def change_a_weight(folder):
    """In place, keeping the file's size and time."""
    file = folder / "model.safetensors"
    before = file.stat()
    with file.open("r+b") as stream:
        stream.seek(-2, os.SEEK_END)
        stream.write(b"\x01\x02")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_paths_the_machine_and_limits_do_not_count(llm, copy, monkeypatch):
    assert re.fullmatch(rf"oddsmith-native{ARITHMETIC_VERSION}-[0-9a-f]{{16}}-[0-9a-f]{{8}}", llm.fingerprint)
    config = json.loads((copy / "config.json").read_text()) | {"transformers_version": "1", "_name_or_path": "/a"}
    (copy / "config.json").write_text(json.dumps(config, sort_keys=True))
    monkeypatch.setenv("ODDSMITH_ISA", supported_isas()[-1])
    options = {"num_threads": 1, "seed": 5, "max_logprobs": 3, "kv_cache_memory_bytes": 50_000, "dtype": "float32"}
    assert LLMEngine(copy, tokenizer=copy, **options).fingerprint == llm.fingerprint


def test_every_option_that_changes_results_counts(llm, tiny):
    options = [
        {"hf_overrides": {"rms_norm_eps": 0.1}},
        {"chat_template": "{{ messages[0].content }}"},
        {"override_generation_config": {"top_k": 3}},
        {"max_model_len": 100},
        {"logprobs_mode": "raw_logits"},
        {"logits_processors": [DryPenalty]},
        {"kv_cache_dtype": "float16"},
    ]
    fingerprints = [LLM(tiny, **each).fingerprint for each in options]
    assert len({llm.fingerprint, *fingerprints}) == len(options) + 1
    assert LLM(tiny, logits_processors=["oddsmith.plugins:DryPenalty"]).fingerprint == fingerprints[5]


def test_pytorch_does_not_pose_as_the_native_arithmetic(llm, tiny):
    digests = llm.fingerprint.split("-", 2)[2]
    on_torch = LLM(tiny, backend="torch", device="cpu")
    assert on_torch.fingerprint == f"oddsmith-torch-cpu-float32-device_dependent-{digests}"


def test_a_changed_file_keeps_no_digest(llm, copy):
    asked_early, asked_late = LLM(copy), LLM(copy)
    assert asked_early.fingerprint == llm.fingerprint
    change_a_weight(copy)
    assert LLM(copy).fingerprint != asked_early.fingerprint == llm.fingerprint
    with pytest.raises(ModelLoadError, match=r"model\.safetensors has changed"):
        _ = asked_late.fingerprint


def test_files_are_read_late_and_the_hubs_blobs_only_if_written_to(llm, copy, monkeypatch):
    expected, weights = llm.fingerprint, copy / "model.safetensors"
    (copy / "blobs").mkdir()
    weights.symlink_to(weights.rename(copy / "blobs" / hashlib.sha256(weights.read_bytes()).hexdigest()))
    read, digest = [], digests.digest
    monkeypatch.setattr(digests, "digest", lambda file: read.append(file.name) or digest(file))
    linked = LLM(copy)
    assert read == []
    assert (linked.fingerprint, read) == (expected, ["tokenizer.json"])
    change_a_weight(copy)
    assert LLM(copy).fingerprint != expected


def test_an_engine_process_that_loads_other_weights_says_so(llm, copy):
    engine = AsyncLLM(copy)
    try:
        assert engine.fingerprint == llm.fingerprint
        change_a_weight(copy)
        supervisor = engine._engine.supervisor
        supervisor._child.process.kill()
        wait_for(lambda: supervisor.restarts)
        assert engine.fingerprint == LLM(copy).fingerprint != llm.fingerprint
    finally:
        engine.shutdown()


def test_a_job_records_it_and_who_took_over(llm, tiny, tmp_path):
    run_job(tiny, write_jsonl(tmp_path / "in.jsonl", [{"prompt": "A"}]))
    source = read_provenance(tmp_path / "out.parquet")
    assert (source["fingerprint"], source["arithmetic_version"]) == (llm.fingerprint, ARITHMETIC_VERSION)
    assert source["weights_digest"][:16] in llm.fingerprint
    assert "also_run_on" not in source

    elsewhere = source | {"instruction_set": "other"}
    makers = joined_provenance([(source, 3), (source, 1), (elsewhere, 2), (elsewhere, 1), (source, 1)])["also_run_on"]
    assert [(maker["first_request_id"], maker["instruction_set"]) for maker in makers] == [(4, "other")]
    # A CPU is listed once, but other bits each time that they take over.
    makers = joined_provenance([(source, 3), (source | {"fingerprint": "other"}, 2), (source, 1)])["also_run_on"]
    assert [(maker["first_request_id"], maker["fingerprint"]) for maker in makers] == [
        (3, "other"),
        (5, llm.fingerprint),
    ]
