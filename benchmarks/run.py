"""Prints the figures of docs/performance.md. Run it on an idle Linux machine."""

import argparse

import adapters
import batch_jobs
import families
import gguf_race
import machine
import over_http
import race
import speculation
import surprisal
import training
import verifying
from engines import ALL_ENGINES
from workloads import WORKLOAD_NAMES

from oddsmith import EngineArgs
from oddsmith.engine.startup import configure

PARTS = {
    "race": race.main,
    "gguf": gguf_race.speed,
    "gguf-accuracy": gguf_race.accuracy,
    "server": over_http.main,
    "speculation": speculation.main,
    "draft": speculation.draft_model,
    "surprisal": surprisal.main,
    "footprint": machine.footprint,
    "neighbour": machine.neighbour,
    "large": machine.large,
    "families": families.speed,
    "hybrid-choices": families.choices,
    "window-cache": families.window_cache,
    "adapters": adapters.speed,
    "adapter-accuracy": adapters.accuracy,
    "updates": training.updates,
    "grpo": training.rewards,
    "grpo-step": training.step_times,
    "jobs": batch_jobs.jobs,
    "cluster": batch_jobs.cluster,
    "eval": batch_jobs.evaluation,
    "verify": verifying.speed,
    "verify-references": verifying.references,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=[*PARTS, "all"], default=["race"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOAD_NAMES, default=WORKLOAD_NAMES)
    parser.add_argument("--engines", nargs="+", choices=ALL_ENGINES, default=list(ALL_ENGINES))
    parser.add_argument("--no-accuracy", dest="accuracy", action="store_false", help="Leaves it out of the race.")
    parser.add_argument("--python", nargs="+", default=[], help="Interpreters in which to look for the peers.")
    parser.add_argument("--gguf", nargs="+", default=[], help="GGUF files made from the model.")
    parser.add_argument("--llama-bench", help="The llama-bench of ik_llama.cpp, or of another fork, to race on GGUF.")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="The draft model.")
    parser.add_argument("--llama-server", default="llama-server", help="llama.cpp's server.")
    parser.add_argument("--chart", default="race.png", help="Where the race's picture goes.")
    args = parser.parse_args()
    config, args.tokenizer = configure(EngineArgs(args.model))
    print(f"{args.model}, {config.backend.num_threads} threads, {config.backend.isa}\n")
    for part in PARTS if "all" in args.parts else args.parts:
        PARTS[part](config, args)
        print(flush=True)
