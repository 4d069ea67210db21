"""On a head and two workers, each in namespaces of its own. The last test kills a worker."""

import collections
import shutil
import subprocess
import sys
from pathlib import Path

import namespace_cluster
import psutil
import pyarrow as pa
import pyarrow.parquet
import pytest
from jobs import read_everywhere, run_job
from namespace_cluster import HEAD, wait_until

from oddsmith.data import read_provenance

pytestmark = pytest.mark.skipif(not namespace_cluster.is_possible(), reason="It needs the right to make namespaces.")
HERE, ROWS = Path(__file__).parent, 768
FLAGS = ["--ray", "--seed", 0, "--max-tokens", 8, "--logprobs", 2]


@pytest.fixture(scope="module")
def cluster():
    hub = {"HF_ENDPOINT": f"http://{HEAD}:8080"}
    # A tiny model could end a job before its second actor has started.
    on_head = {"RAY_DATA_DEFAULT_WAIT_FOR_MIN_ACTORS_S": 120}
    with namespace_cluster.cluster([hub, hub | {"ODDSMITH_ISA": "baseline"}], on_head) as running:
        yield running
        assert [node.tries_to_leave() for node in (running.head, *running.workers)] == [0, 0, 0]


@pytest.fixture(scope="module")
def expected(cluster, tiny):
    """The rows of a file job, on the table that the folder `in` holds."""
    table = pa.table({"id": range(ROWS), "prompt": ["The" + " cat" * (id % 9) for id in range(ROWS)]})
    (cluster.root / "in").mkdir()
    pyarrow.parquet.write_table(table[:500], cluster.root / "in/a.parquet", row_group_size=100)
    pyarrow.parquet.write_table(table[500:], cluster.root / "in/b.parquet")
    pyarrow.parquet.write_table(table, cluster.root / "whole.parquet")
    return run_job(tiny, cluster.root / "whole.parquet", sampling={"max_tokens": 8, "logprobs": 2})


def instruction_sets(folder):
    return {read_provenance(part)["instruction_set"] for part in folder.glob("*.parquet")}


def test_a_job_spreads_downloads_once_a_node_and_gives_a_file_jobs_rows(cluster, tiny, llm, expected):
    with (cluster.root / "downloads").open("w") as log:
        command = [sys.executable, HERE / "counting_hub.py", tiny, HEAD, 8080]
        cluster.head.start(*command, stdout=log, stderr=subprocess.DEVNULL)
    job = cluster.oddsmith("batch", "org/tiny", "in", f"file://{cluster.root}/spread", *FLAGS, "--concurrency", 4)
    assert job.returncode == 0, job.stderr
    assert read_everywhere(cluster.root / "spread") == expected
    assert instruction_sets(cluster.root / "spread") == {"baseline", llm._engine.config.backend.isa}
    downloads = collections.Counter(map(tuple, map(str.split, (cluster.root / "downloads").read_text().splitlines())))
    assert {node for node, name in downloads if name == "model.safetensors"} == {n.address for n in cluster.workers}
    assert set(downloads.values()) == {1}


@pytest.mark.usefixtures("expected")
def test_a_gguf_file_that_a_node_lacks(cluster):
    (cluster.head.disk / "mine.gguf").touch()
    job = cluster.oddsmith("batch", "disk/mine.gguf", "in", "no-gguf", "--ray")
    assert job.returncode == 1
    assert "Traceback" not in job.stderr
    assert "error: disk/mine.gguf is on the machine that started the job, but not on the node worker" in job.stderr


@pytest.mark.usefixtures("expected")
def test_an_adapter_that_one_node_lacks(cluster, tiny):
    import peft_adapters

    adapter = peft_adapters.save_adapter(tiny, cluster.workers[0].disk / "tuned").lora_path
    shutil.copytree(adapter, cluster.head.disk / "tuned")
    job = cluster.oddsmith("batch", tiny, "in", "no-adapter", *FLAGS, "--concurrency", 2, "--lora", "disk/tuned")
    assert job.returncode == 1
    assert "disk/tuned is on the machine that started the job, but not on the node worker2 (10.77.0.3)" in job.stderr


def test_a_pipeline_resumes_from_its_checkpoints_and_two_jobs_outlive_a_worker(cluster, tiny, expected):
    (folder := cluster.root / "pipeline").mkdir()

    def start(name, *command):
        with (folder / f"{name}.log").open("w") as log:
            return cluster.head.start(sys.executable, *command, stdout=log, stderr=log)

    def committed():
        return [path for path in folder.glob("checkpoints/*.parquet") if "pending" not in path.name]

    pipeline = [HERE / "cluster_pipeline.py", tiny, cluster.root / "whole.parquet", folder]
    first = start("first", *pipeline, "first")
    wait_until(lambda: len(committed()) == 2)
    psutil.Process(first.pid).children()[0].kill()
    first.wait()

    second = start("second", *pipeline, "second")
    wait_until((folder / "worker2 waits in the second run").exists)
    command = start("command", "-m", "oddsmith", "batch", tiny, "in", "killed", *FLAGS, "--concurrency", 2)
    wait_until(lambda: "baseline" in instruction_sets(cluster.root / "killed"))
    cluster.workers[1].kill()
    assert len(list(cluster.root.glob("killed/*.parquet"))) < ROWS // 32

    assert command.wait(150) == 0, (folder / "command.log").read_text()
    assert read_everywhere(cluster.root / "killed") == expected
    assert second.wait(150) == 0, (folder / "second.log").read_text()
    rows = sorted(read_everywhere(folder / "out"), key=lambda row: row["id"])
    assert [row["run"] for row in rows] == ["first"] * 64 + ["second"] * (ROWS - 64)
    results = ["id", "seed", "generated_tokens", "generated_text", "cumulative_logprob", "logprobs"]
    assert [[row[name] for name in results] for row in rows] == [[row[name] for name in results] for row in expected]
