"""On a head and two workers, each in namespaces of its own. The last test kills a worker."""

import collections
import itertools
import json
import subprocess
import sys
from pathlib import Path

import namespace_cluster
import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import safetensors.numpy
from jobs import read_everywhere, run_job
from namespace_cluster import HEAD, wait_until

from oddsmith.data import read_provenance

pytestmark = pytest.mark.skipif(not namespace_cluster.is_possible(), reason="It needs the right to make namespaces.")
HERE, ROWS = Path(__file__).parent, 640
FLAGS = ["--ray", "--seed", 0, "--max-tokens", 8, "--logprobs", 2]


@pytest.fixture(scope="module")
def cluster():
    hub = {"HF_ENDPOINT": f"http://{HEAD}:8080"}
    with namespace_cluster.cluster([hub, hub | {"ODDSMITH_ISA": "baseline"}]) as running:
        yield running
        assert [node.tries_to_leave() for node in (running.head, *running.workers)] == [0, 0, 0]


@pytest.fixture(scope="module")
def start(cluster):
    """Starts one of cluster_driver.py's jobs. Gives a function that waits for it, and gives its error."""
    driver = cluster.head.start(sys.executable, HERE / "cluster_driver.py", stdin=subprocess.PIPE)
    files = (cluster.root / f"outcome{number}" for number in itertools.count())

    def start(*arguments):
        file = next(files)
        print(json.dumps(list(map(str, [file, *arguments]))), file=driver.stdin, flush=True)
        return lambda: wait_until(file.exists) or file.read_text()

    yield start
    driver.stdin.close()


@pytest.fixture(scope="module", autouse=True)
def expected(cluster, start, tiny):
    """The rows of a file job, on the table that the folder `in` holds."""
    table = pa.table({"id": range(ROWS), "prompt": ["The" + " cat" * (id % 9) for id in range(ROWS)]})
    (cluster.root / "in").mkdir()
    pyarrow.parquet.write_table(table[:416], cluster.root / "in/a.parquet", row_group_size=100)
    pyarrow.parquet.write_table(table[416:], cluster.root / "in/b.parquet")
    pyarrow.parquet.write_table(table, cluster.root / "whole.parquet")
    return run_job(tiny, cluster.root / "whole.parquet", sampling={"max_tokens": 8, "logprobs": 2})


def instruction_sets(folder):
    return {read_provenance(part)["instruction_set"] for part in folder.glob("*.parquet")}


def test_a_job_spreads_downloads_once_a_node_and_gives_a_file_jobs_rows(cluster, start, tiny, expected):
    with (cluster.root / "downloads").open("w") as log:
        cluster.head.start(sys.executable, HERE / "counting_hub.py", tiny, HEAD, 8080, stdout=log)
    target = cluster.root / "spread"
    assert not start("command", "batch", "org/tiny", "in", target.as_uri(), *FLAGS, "--concurrency", 3)()
    assert read_everywhere(target) == expected
    assert instruction_sets(target) == {"baseline", read_provenance(cluster.root / "out.parquet")["instruction_set"]}
    downloads = collections.Counter(map(tuple, map(str.split, (cluster.root / "downloads").read_text().splitlines())))
    assert {node for node, name in downloads if name == "model.safetensors"} == {n.address for n in cluster.workers}
    assert set(downloads.values()) == {1}


def test_a_gguf_file_that_a_node_lacks(cluster, start):
    (cluster.head.disk / "mine.gguf").touch()
    error = start("command", "batch", "disk/mine.gguf", "in", "no-gguf", "--ray")()
    assert error.startswith(
        "ModelLoadError: disk/mine.gguf is on the machine that started the job, but not on the node"
    )


def test_an_adapter_that_one_node_lacks(cluster, start, tiny):
    width = json.loads((tiny / "config.json").read_text())["hidden_size"]
    module = "base_model.model.model.layers.0.self_attn.q_proj"
    factors = {f"{module}.lora_A.weight": np.ones((8, width)), f"{module}.lora_B.weight": np.ones((width, 8))}
    (adapter := cluster.workers[0].disk / "tuned").mkdir()
    (adapter / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    safetensors.numpy.save_file({k: v.astype("f4") for k, v in factors.items()}, adapter / "adapter_model.safetensors")
    path = cluster.root / "disk/tuned"
    error = start("command", "batch", tiny, "in", "no-adapter", *FLAGS, "--concurrency", 2, "--lora", path)()
    assert error.startswith(f"ModelLoadError: On the node worker2 (10.77.0.3): '{path}' is not a folder.")


def test_a_pipeline_resumes_from_its_checkpoints_and_two_jobs_outlive_a_worker(cluster, start, tiny, expected):
    (folder := cluster.root / "pipeline").mkdir()
    pipeline = ["pipeline", tiny, cluster.root / "whole.parquet", folder]
    assert "The first run ends here." in start(*pipeline, "first")()

    resumed = start(*pipeline, "second")
    wait_until((folder / "worker2 has rows").exists)
    command = start("command", "batch", tiny, "in", "killed", *FLAGS, "--concurrency", 2)
    wait_until(lambda: any(cluster.root.glob("killed/*.parquet")))
    cluster.workers[1].kill()
    assert len(list(cluster.root.glob("killed/*.parquet"))) < ROWS // 32

    assert (command(), resumed()) == ("", "")
    assert read_everywhere(cluster.root / "killed") == expected
    rows = sorted(read_everywhere(folder / "out"), key=lambda row: row["id"])
    assert [row["run"] for row in rows] == ["first"] * 64 + ["second"] * (ROWS - 64)
    results = ["id", "seed", "generated_tokens", "generated_text", "cumulative_logprob", "logprobs"]
    assert [[row[name] for name in results] for row in rows] == [[row[name] for name in results] for row in expected]
