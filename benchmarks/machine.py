"""Start-up, memory, a busy neighbour, and a model too large for any cache."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import ceiling
import random_weights
from timing import rate_of
from workloads import UNAIDED, WORKLOADS

from oddsmith import LLM


def _footprint(model, prompts, prompt_logprobs=None):
    command = [
        sys.executable,
        Path(__file__).with_name("footprint.py"),
        model,
        str(prompts),
        json.dumps(prompt_logprobs),
    ]
    return json.loads(subprocess.check_output(command))


def footprint(config, args):
    starts = [_footprint(args.model, 0)["start"] for _ in range(args.rounds)]
    print(f"- Import to first token: {median(starts):.2f} s ({min(starts):.2f}-{max(starts):.2f}).")
    for file in args.gguf:
        start = median(_footprint(file, 0)["start"] for _ in range(args.rounds))
        share = 1 + 1e6 * _footprint(file, 2)["overhead"] / Path(file).stat().st_size
        print(
            f"- {Path(file).name}: first token in {start:.2f} s; peak beyond the touched cache {share:.2f} x the file."
        )
    plain, scoring = (_footprint(args.model, 8, logprobs)["overhead"] for logprobs in (None, 5))
    print(f"- Memory beyond weights and touched cache, 8 x 1,000 tokens in: {plain:.0f} MB; scored, {scoring:.0f} MB.")


def neighbour(config, args):
    llm = LLM(args.model, **UNAIDED)
    spin = f"import os; os.sched_setaffinity(0, [{min(os.sched_getaffinity(0))}])\nwhile True: pass"
    for name in ("single", "prefill", "batch"):
        ratios = []
        for _ in range(args.rounds):
            alone = rate_of(llm, WORKLOADS[name])
            with subprocess.Popen([sys.executable, "-c", spin]) as busy:
                try:
                    ratios.append(rate_of(llm, WORKLOADS[name]) / alone)
                finally:
                    busy.kill()
        print(
            f"- `{name}` with a busy process on one core: {median(ratios):.2f} of its rate (least {min(ratios):.2f})."
        )


def large(config, args):
    with tempfile.TemporaryDirectory() as folder, ceiling.probe(config.backend) as measure:
        model = random_weights.write(Path(folder), random_weights.LLAMA_3B, args.tokenizer)
        size, peak = Path(folder, "model.safetensors").stat().st_size, _footprint(folder, 0)["peak"]
        rate, share = ceiling.share_of(LLM(folder, **UNAIDED), model, WORKLOADS["single"], measure, args.rounds)
    print(f"- {model.size.weights / 1e9:.1f} billion random weights: peak memory {peak / size:.2f} times the file.")
    print(f"- `single` on them: {rate:.1f} tokens/s, {share:.2f} of the ceiling.")
