"""Runs test_cluster.py's jobs on the head. They share this process, since each new driver costs Ray several seconds.

A line of input has a file, a function and its arguments. The file gets the job's error, or nothing, when it ends.
"""

import json
import socket
import sys
import threading
import time
from pathlib import Path

import ray.data
from ray.data.checkpoint import CheckpointConfig

from oddsmith.cli import app
from oddsmith.data import EngineProcessorConfig, build_processor, start_ray


def command(*arguments):
    assert not app(list(arguments), standalone_mode=False)


def pipeline(model, source, folder, run):
    """The first run fails once two batches are safe. In the second, worker2 holds its rows until it is killed."""
    folder = Path(folder)

    def postprocess(row):
        if run == "first" and row["id"] >= 64:
            while len([path for path in folder.glob("checkpoints/*.parquet") if "pending" not in path.name]) < 2:
                time.sleep(0.05)
            raise RuntimeError("The first run ends here.")
        if run == "second" and socket.gethostname() == "worker2":
            (folder / "worker2 has rows").touch()
            time.sleep(300)
        return row | {"run": run}

    actors = 1 if run == "first" else 2
    config = EngineProcessorConfig(model_source=model, engine_kwargs={"seed": 0}, id_column="id", concurrency=actors)
    processor = build_processor(config, lambda row: {"sampling_params": {"max_tokens": 8, "logprobs": 2}}, postprocess)
    context = ray.data.DataContext.get_current()
    context.checkpoint_config = CheckpointConfig(id_column="id", checkpoint_path=str(folder / "checkpoints"))
    rows = ray.data.read_parquet(source)
    context.checkpoint_config = None  # The Dataset has its own copy.
    processor(rows).write_parquet(str(folder / "out"))


def report(file, function, *arguments):
    outcome = ""
    try:
        {"command": command, "pipeline": pipeline}[function](*arguments)
    except Exception as error:
        outcome = f"{type(error).__name__}: {error}"
    Path(f"{file}.draft").write_text(outcome)
    Path(f"{file}.draft").rename(file)


start_ray(log_to_driver=False)
# A tiny model could end a job before its second actor has started.
ray.data.DataContext.get_current().wait_for_min_actors_s = 120
for line in sys.stdin:
    threading.Thread(target=report, args=json.loads(line), daemon=True).start()
