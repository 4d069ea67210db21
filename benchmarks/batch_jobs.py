"""File jobs and Ray against `LLM.generate`, and `oddsmith eval` against the harness's Transformers model."""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import namespace_cluster
import psutil
import pyarrow as pa
import pyarrow.parquet
from timing import timed
from workloads import PROSE, SAMPLED, tokens

from oddsmith import LLM, EngineArgs, SamplingParams
from oddsmith.data import EngineProcessorConfig, build_processor, start_ray
from oddsmith.data.recipe import Recipe
from oddsmith.data.table_job import TableJob

FIELDS = {"max_tokens": 16, "ignore_eos": True, "logprobs": 5, **SAMPLED}
# A cache that every run fills, so that none pays more than another for touching new memory.
ENGINE = {"kv_cache_memory_bytes": 1 << 30}
ROWS = 512


def _write(path, count, length=32):
    path.write_text("".join(json.dumps({"tokenized_prompt": tokens(length)}) + "\n" for _ in range(count)))
    return path


def _offline(model):
    """Seconds to load, and to generate."""
    loading, llm = timed(LLM, model, **ENGINE)
    return loading, timed(llm.generate, [tokens(32) for _ in range(ROWS)], SamplingParams(**FIELDS), use_tqdm=False)[0]


def _file(model, folder):
    """With the loading of the model."""
    source, args = _write(folder / "in.jsonl", ROWS), EngineArgs(model, **ENGINE)
    return timed(TableJob(source, folder / "out.parquet", args, Recipe("generate", FIELDS), 0, str).run, True)[0]


def _ray(model):
    """From the first request's arrival to the last row's return."""
    import ray.data

    config = EngineProcessorConfig(model_source=model, engine_kwargs=ENGINE)
    processor = build_processor(config, lambda row: {"sampling_params": FIELDS})
    rows = processor(ray.data.from_items([{"tokenized_prompt": tokens(32)} for _ in range(ROWS)])).materialize()
    return time.time() - min(row["metrics"]["arrival_time"] for row in rows.iter_rows())


def _peak_megabytes(model, folder, count):
    flags = [
        "--max-tokens",
        2,
        "--logprobs",
        5,
        "--kv-cache-memory-bytes",
        200 << 20,
        "--max-model-len",
        512,
        "--overwrite",
    ]
    command = [
        sys.executable,
        "-m",
        "oddsmith",
        "batch",
        model,
        _write(folder / "in.jsonl", count, 3),
        folder / "out.parquet",
    ]
    job, peak = psutil.Popen(list(map(str, [*command, *flags])), stderr=subprocess.DEVNULL), 0
    while job.poll() is None:
        peak = max(peak, job.memory_info().rss)
        time.sleep(0.05)
    assert job.returncode == 0
    return peak / 1e6


def jobs(config, args):
    import ray

    files, on_ray = [], []
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(args.rounds):
            in_file, (loading, offline) = _file(args.model, Path(folder)), _offline(args.model)
            start_ray(address="local")
            files.append((loading + offline) / in_file)
            on_ray.append(offline / _ray(args.model))
            ray.shutdown()
        few, many = (_peak_megabytes(args.model, Path(folder), count) for count in (600, 6000))
    for name, ratios in (("A file job", files), ("A Ray job, after start-up,", on_ray)):
        print(f"- {name} runs at {median(ratios):.2f} of `LLM.generate`'s rate ({min(ratios):.2f}-{max(ratios):.2f}).")
    print(f"- A file job's peak memory: {few:.0f} MB for 600 rows, {many:.0f} MB for 6,000.")


def cluster(config, args):
    """Each worker has one core, and the head has none of its own. Start-up is the time of a job of two rows."""
    files, sizes = config.model.checkpoint.files, {"short": 2, "long": 2 * ROWS}
    files.weight_files()  # The cluster could not download them.
    flags = ["--ray", "--overwrite", "--params", json.dumps(FIELDS), "--kv-cache-memory-bytes", 1 << 30]
    whole, working = [], []
    with namespace_cluster.cluster([{}, {}], cores=sorted(os.sched_getaffinity(0))[:2]) as nodes:

        def seconds(folder, actors):
            taken, job = timed(nodes.oddsmith, "batch", files.folder, folder, "out", *flags, "--concurrency", actors)
            assert job.returncode == 0, job.stderr
            return taken

        for folder, rows in sizes.items():
            (nodes.root / folder).mkdir()
            for name in "ab":
                table = pa.table({"tokenized_prompt": [tokens(32) for _ in range(rows // 2)]})
                pyarrow.parquet.write_table(table, nodes.root / folder / f"{name}.parquet")
        seconds("short", 2)  # A cluster's first job starts some of Ray's own services.
        for _ in range(args.rounds):
            one, two = ({folder: seconds(folder, actors) for folder in sizes} for actors in (1, 2))
            whole.append(one["long"] / two["long"])
            working.append((one["long"] - one["short"]) / (two["long"] - two["short"]))
    for name, ratios in (("With start-up", whole), ("After start-up", working)):
        print(f"- {name}, two workers have {median(ratios):.2f} of one's rate ({min(ratios):.2f}-{max(ratios):.2f}).")
    print(f"- Two workers last took {two['long']:.1f} s, of which start-up was {two['short']:.1f} s.")


def evaluation(config, args):
    """Each question is a stretch of prose, with the true next words and three others."""
    os.environ["HF_DATASETS_OFFLINE"] = "1"
    import lm_eval.tasks
    from lm_eval.models.huggingface import HFLM

    from oddsmith.evaluation import OddsmithLM

    rng, words = random.Random(0), PROSE.split()
    starts = [[rng.randrange(50, len(words) - 5) for _ in range(4)] for _ in range(100)]
    docs = [
        {"q": " ".join(words[own[0] - 50 : own[0]]), "choices": [" ".join(words[at : at + 5]) for at in own]}
        for own in starts
    ]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "docs.jsonl").write_text("\n".join(map(json.dumps, docs)))
        task = {"task": "next_words", "dataset_path": "json", "test_split": "test", "output_type": "multiple_choice"}
        task |= {"doc_to_text": "q", "doc_to_choice": "choices", "doc_to_target": 0, "metric_list": [{"metric": "acc"}]}
        task["dataset_kwargs"] = {"data_files": {"test": f"{folder}/docs.jsonl"}, "cache_dir": folder}
        Path(folder, "task.yaml").write_text(json.dumps(task))
        manager = lm_eval.tasks.TaskManager(include_path=folder, include_defaults=False)
        models = OddsmithLM(args.model), HFLM(args.model, device="cpu", dtype="float32", batch_size=16)
        (ours, mine), (theirs, other) = (
            timed(lm_eval.simple_evaluate, m, tasks=["next_words"], task_manager=manager) for m in models
        )
    scores = [
        [r[0] for doc in result["samples"]["next_words"] for r in doc["filtered_resps"]] for result in (mine, other)
    ]
    gap = max(abs(a - b) for a, b in zip(*scores, strict=True))
    accuracies = " and ".join(str(result["results"]["next_words"]["acc,none"]) for result in (mine, other))
    print(f"- The harness runs {theirs / ours:.1f} times as fast as with `hf` in float32, at batch size 16.")
    print(f"- Accuracy {accuracies}; log-likelihoods differ by at most {gap:.0e}.")
