"""Oddsmith and its peers in one run, taking turns on the same weights and tokens."""

import ctypes.util
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from statistics import median

import ceiling
import chart
import numpy as np
import psutil
from engines import ALL_ENGINES, ENGINES
from workloads import PROSE, tokens, workload_named

from oddsmith.analysis.compare_tally import kl_divergence
from oddsmith.backends.native.kernels import chosen_isa

EIGHT_BIT = ["Oddsmith int8", "CTranslate2 int8", "llama.cpp Q8_0"]
EXACT = [name for name in ENGINES if name not in EIGHT_BIT]
COMPARISONS = [("batch_logprobs", "batch"), ("batch_json", "batch"), ("beam_wide", "beam")]

# What keeps the peers' libraries to AVX2 on a CPU that has more. llama.cpp has to be compiled for it.
ONLY_AVX2 = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "CT2_FORCE_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
}


class Runner:
    """An engine in a process of its own, which is kept stopped between turns, since idle threads may spin."""

    def __init__(self, name, python, model, threads, log):
        environment = {**os.environ, "HF_HUB_OFFLINE": "1"}
        if chosen_isa() == "avx2":
            environment |= ONLY_AVX2
        if name.startswith("vLLM"):  # As its manual advises.
            libraries = [
                ctypes.util.find_library("tcmalloc_minimal"),
                *Path(python).parent.parent.glob("lib/libiomp5.so"),
            ]
            environment["LD_PRELOAD"] = ":".join(map(str, filter(None, libraries)))
        command = [python, Path(__file__).with_name("engines.py"), name, model, threads]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
        self.process = psutil.Popen(list(map(str, command)), env=environment, text=True, **pipes)
        self.name, self.log = name, log

    def _family(self):
        return [self.process, *self.process.children(recursive=True)]

    def _answer(self):
        if not (line := self.process.stdout.readline()):
            self.log.seek(0)
            raise SystemExit(f"{self.name} failed:\n{self.log.read()[-3000:]}")
        return json.loads(line)

    def warm_up(self):
        self.workloads = self._answer()
        self.ask(prompts=[tokens(32) for _ in range(4)], params={"max_tokens": 8, "temperature": 0})
        for process in self._family():  # Converting weights does not count toward the peak.
            Path(f"/proc/{process.pid}/clear_refs").write_text("5")

    def ask(self, **order):
        for process in self._family():
            process.resume()
        print(json.dumps(order), file=self.process.stdin, flush=True)
        answer = self._answer()
        for process in self._family():
            process.suspend()
        return answer

    def seconds_for(self, prompts, params):
        seconds, count = self.ask(prompts=prompts, params=params)
        assert count == len(prompts) * params.get("n", 1) * params["max_tokens"], (self.name, params, count)
        return seconds

    def peak_megabytes(self):
        statuses = (Path(f"/proc/{process.pid}/status").read_text() for process in self._family())
        return sum(int(status.partition("VmHWM:")[2].split()[0]) for status in statuses) * 1.024e-3

    def close(self):
        with suppress(psutil.NoSuchProcess):
            for process in self._family():
                process.kill()


@contextmanager
def started(models, pythons, threads):
    """`models` has a folder or a file for each engine."""
    with ExitStack() as stack:
        runners = {}
        for name, model in models.items():
            test = f"import importlib.util as u; raise SystemExit(not u.find_spec({ALL_ENGINES[name][0]!r}))"
            if python := next((p for p in [sys.executable, *pythons] if not subprocess.call([p, "-c", test])), None):
                log = stack.enter_context(tempfile.TemporaryFile("w+"))
                runners[name] = Runner(name, python, model, threads, log)
                stack.callback(runners[name].close)
                runners[name].warm_up()
        yield runners


def in_float64(folder):
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float64")


def prose_ids(tokenizer):
    return tokenizer.encode(PROSE)[:500]


def reference(model, ids):
    """The logprobs that Transformers' `model` gives after each id but the last."""
    import torch

    return model.requires_grad_(False)(torch.tensor([ids])).logits[0, :-1].log_softmax(-1).numpy()


def logprobs_from(runner, ids):
    with tempfile.NamedTemporaryFile(suffix=".npy") as file:
        runner.ask(ids=ids, save=file.name)
        return np.load(file.name)


def errors(found, ids, exact):
    """The largest error in the logprob of a token of the text, the mean KL, and the perplexity."""
    own = np.arange(len(ids) - 1), ids[1:]
    kl = f"{np.mean(list(map(kl_divergence, exact, found.astype(np.float64)))):.1e}" if found.ndim == 2 else ""
    chosen = found[own] if found.ndim == 2 else found
    return f"{np.abs(chosen - exact[own]).max():.1e} | {kl} | {np.exp(-chosen.mean()):.2f}"


def worth_running(engine, workload, rates):
    """The peers take most of the time, so one that was far behind the best of them is not run again."""
    ours, *peers = EIGHT_BIT if engine in EIGHT_BIT else EXACT
    if engine == ours:
        return True
    if engine in EIGHT_BIT and workload not in ("single", "prefill", "batch", "beam"):
        return False
    return engine not in rates or rates[engine][0] > 0.6 * max(rates[p][0] for p in peers if p in rates)


def spread(values):
    return f"{median(values):.2f} ({min(values):.2f}-{max(values):.2f})"


def print_table(names, rates, ratio_name, ratios):
    """`ratios` has the last column: for each workload, a value from each round."""
    ours, *peers = names
    extra = ["x best peer", f"{ratio_name} (range)"]
    print(f"| Workload | {' | '.join([*names, *extra])} |\n|---|{'---|' * (len(names) + len(extra))}")
    for workload, by_engine in rates.items():
        if ours not in by_engine:
            continue
        cells = [
            f"{median(by_engine[name]):.{int(median(by_engine[name]) < 100)}f}" if name in by_engine else ""
            for name in names
        ]
        best = max(
            (by_engine[name] for name in peers if len(by_engine.get(name, ())) == len(by_engine[ours])),
            key=median,
            default=None,
        )
        cells.append(f"{median(np.divide(by_engine[ours], best)):.2f}" if best else "")
        cells.append(spread(ratios[workload]) if workload in ratios else "")
        print(f"| `{workload}` | {' | '.join(cells)} |")
    print()


def print_accuracy(peaks, found, ids, exact):
    print("| Engine | Peak MB | Largest logprob error | Mean KL | Perplexity |\n|---|---|---|---|---|")
    for name, logprobs in found.items():
        print(f"| {name} | {peaks[name]:.0f} | {errors(logprobs, ids, exact)} |")
    print()


def main(config, args):
    weight_bytes = sum(file.stat().st_size for file in config.model.checkpoint.files.weight_files())
    rates, shares, limits = defaultdict(lambda: defaultdict(list)), defaultdict(list), []
    folder, threads = config.model.checkpoint.files.folder, config.backend.num_threads
    models = {name: folder for name in args.engines if name in ENGINES}
    with ceiling.probe(config.backend) as measure, started(models, args.python, threads) as runners:
        # The ceiling is measured on both sides of Oddsmith's turn, because a shared machine's speed drifts.
        for name in args.workloads * args.rounds:
            workload = workload_named(name, args.tokenizer)
            prompts, params = workload.prompts(), workload.params
            print(time.strftime("%X"), name, file=sys.stderr)
            for engine, runner in runners.items():
                if name not in runner.workloads or not worth_running(engine, name, rates[name]):
                    continue
                before = measure() if engine == "Oddsmith" else None
                seconds = runner.seconds_for(prompts, params)
                rates[name][engine].append(workload.units / seconds)
                print(f"  {engine}: {rates[name][engine][-1]:.1f}", file=sys.stderr)
                if before:
                    limits.append(np.maximum(before, measure()))
                    shares[name].append(
                        ceiling.least_seconds(workload.passes, config.model.architecture, weight_bytes, *limits[-1])
                        / seconds
                    )
        peaks = {name: runner.peak_megabytes() for name, runner in runners.items()}
        ids = prose_ids(args.tokenizer)
        found = {name: logprobs_from(runner, ids) for name, runner in runners.items() if args.accuracy}

    if limits:
        print("Ceiling: {:.0f} GFLOP/s and {:.0f} GB/s\n".format(*np.median(limits, axis=0)))
    print_table([name for name in EXACT if name in runners or name == EXACT[0]], rates, "Share of ceiling", shares)
    if EIGHT_BIT[0] in runners:
        gains = {name: np.divide(rates[name][EIGHT_BIT[0]], rates[name][EXACT[0]]) for name in shares}
        print_table([name for name in EIGHT_BIT if name in runners], rates, "x exact", gains)
    if args.accuracy:  # The reference has waited for the engines' memory.
        print_accuracy(peaks, found, ids, reference(in_float64(folder), ids))
    for name in models:
        if name not in runners:
            print(f"- {name} was not found, and has not run.")
    for name, other in COMPARISONS:
        if name in shares and other in shares:
            ratio = median(np.divide(rates[name]["Oddsmith"], rates[other]["Oddsmith"]))
            print(f"- `{name}` runs at {ratio:.2f} times the rate of `{other}`.")
    if args.chart:
        medians = {w: {name: median(by[name]) for name in EXACT if name in by} for w, by in rates.items()}
        chart.draw({workload: by for workload, by in medians.items() if len(by) > 1}, args.model, args.chart)
