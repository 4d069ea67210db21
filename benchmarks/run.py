"""Prints the table of docs/performance.md. Run it on an idle machine."""

import argparse
import json
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

import ceiling
import over_http
import peers
from workloads import WORKLOADS

from oddsmith import LLM

COMPARISONS = [
    ("batch_logprobs", "batch"),
    ("batch_json", "batch"),
    ("beam_wide", "beam"),
    ("beam", "CTranslate2 beam"),
    ("HTTP single", "single"),
    ("HTTP batch", "batch"),
]


def timed(run, workload):
    prompts, start = workload.prompts(), time.perf_counter()
    result = run(prompts, workload.params)
    return time.perf_counter() - start, result


def print_speed(model, names, rounds):
    llm = LLM(model, max_logprobs=-1)
    setup = llm.llm_engine._setup
    threads, weight_bytes = setup.kernels.num_threads, sum(file.stat().st_size for file in setup.weight_files)
    peer = peers.ctranslate2_beams(model, threads) if "beam" in names else None

    def generate(prompts, params):
        outputs = llm.generate(prompts, params, use_tqdm=False)
        assert {len(completion.token_ids) for output in outputs for completion in output.outputs} == {params.max_tokens}

    # The workloads take turns, and the ceiling is measured beside each, because a shared machine's speed drifts.
    rates, shares, limits = defaultdict(list), defaultdict(list), []
    first_tokens, later_tokens = defaultdict(list), defaultdict(list)
    with ceiling.probe(threads) as measure, over_http.server(model) as stream:
        for name in names * rounds:
            workload = WORKLOADS[name]
            limits.append(measure())
            seconds, _ = timed(generate, workload)
            rates[name].append(workload.units / seconds)
            shares[name].append(
                ceiling.least_seconds(workload.passes, setup.model, weight_bytes, *limits[-1]) / seconds
            )
            if peer and name == "beam":
                rates["CTranslate2 beam"].append(workload.units / timed(peer, workload)[0])
            if name in ("single", "batch"):
                seconds, (first, later) = timed(stream, workload)
                rates[f"HTTP {name}"].append(workload.units / seconds)
                first_tokens[name] += first
                later_tokens[name] += later

    gflops, gb_per_s = map(median, zip(*limits, strict=True))
    print(f"{model}, {threads} threads, {setup.kernels.isa}; ceiling {gflops:.0f} GFLOP/s and {gb_per_s:.0f} GB/s\n")
    print("| Workload | Shape | Per second | Share of ceiling | Range of share |\n|---|---|---|---|---|")
    for name, share in shares.items():
        figures = f"{median(rates[name]):.0f} | {median(share):.2f} | {min(share):.2f}-{max(share):.2f}"
        print(f"| `{name}` | {WORKLOADS[name].shape} | {figures} |")
    print()
    for name, other in COMPARISONS:
        ratios = [mine / theirs for mine, theirs in zip(rates[name], rates[other], strict=False)]
        print(f"- `{name}` against `{other}`: " + (f"{median(ratios):.2f} times the rate" if ratios else "not run"))
    for name in first_tokens:
        first, later = (1000 * median(times[name]) for times in (first_tokens, later_tokens))
        print(f"- `HTTP {name}`, medians: {first:.0f} ms to the first token, {later:.1f} ms between tokens")


def footprint(model):
    command = [sys.executable, Path(__file__).with_name("footprint.py"), model]
    plain, scoring = (json.loads(subprocess.check_output([*command, logprobs])) for logprobs in ("null", "5"))
    return [
        f"- Import to first token: {plain['start']:.2f} s and {scoring['start']:.2f} s, in two new processes",
        f"- Peak memory beyond weights and touched cache, 8 x 1,000 tokens in: {plain['overhead']:.0f} MB",
        f"- The same with `prompt_logprobs=5`: {scoring['overhead']:.0f} MB",
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--only", nargs="+", choices=[*WORKLOADS, "footprint"], default=[*WORKLOADS, "footprint"])
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    # First, because a child inherits its parent's peak memory.
    lines = footprint(args.model) if "footprint" in args.only else []
    if workloads := [name for name in args.only if name in WORKLOADS]:
        print_speed(args.model, workloads, args.rounds)
    print(*lines, sep="\n")
