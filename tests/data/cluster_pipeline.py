"""A Ray Data job with checkpoints, as its user would write it. test_cluster.py runs it on the head."""

import socket
import sys
import time
from pathlib import Path

import ray.data
from ray.data.checkpoint import CheckpointConfig

from oddsmith.data import EngineProcessorConfig, build_processor

model, source, folder, run = sys.argv[1:]
folder = Path(folder).resolve()


def postprocess(row):
    """The first run gets no further than its first rows. In the second, worker2 waits with its rows to be killed."""
    node = socket.gethostname()
    if (run == "first" and row["id"] >= 64) or (run, node) == ("second", "worker2"):
        (folder / f"{node} waits in the {run} run").touch()
        time.sleep(300)
    return row | {"run": run}


config = EngineProcessorConfig(
    model_source=model, engine_kwargs={"seed": 0}, id_column="id", concurrency=1 if run == "first" else 2
)
fields = {"max_tokens": 8, "logprobs": 2}
processor = build_processor(config, lambda row: {"sampling_params": fields}, postprocess)

context = ray.data.DataContext.get_current()
context.checkpoint_config = CheckpointConfig(id_column="id", checkpoint_path=str(folder / "checkpoints"))
processor(ray.data.read_parquet(source)).write_parquet(str(folder / "out"))
