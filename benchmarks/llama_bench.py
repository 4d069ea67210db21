"""A fork of llama.cpp, through the benchmark programs that it builds. They time no sampling."""

import json
import subprocess
from pathlib import Path

from engine_basics import CONTEXT


def _printed(*command):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True)


def takes(program, flags):
    usage = subprocess.run([program, "--help"], capture_output=True, text=True).stdout
    return all(f"{flag}," in usage for flag in flags)


class LlamaBench:
    """`llama-bench` runs one sequence. Several need the `llama-batched-bench` that lies beside it."""

    def __init__(self, program, flags, file, threads):
        self._program, self._batched = program, Path(program).with_name("llama-batched-bench")
        self._flags, self._model = flags, ["-m", file, "-t", threads]
        self.workloads = ["single", "prefill", "long"]
        if self._batched.exists():
            self.workloads += ["batch", "parallel", "shared"]

    def seconds_for(self, prompts, params):
        length, new, n = len(prompts[0]), params["max_tokens"] - 1, params.get("n", 1)
        if new and n * len(prompts) > 1:
            return self._together(length, new, n * len(prompts), shares_prompt=n > 1)
        shape = ["-p", 0, "-n", 0, "-pg", f"{length},{new}"] if new else ["-p", length, "-n", 0]
        switches = [word for flag in self._flags for word in (flag, 1)]
        printed = _printed(self._program, *self._model, *switches, *shape, "-r", len(prompts), "-o", "json").stdout
        (result,) = json.loads(printed[printed.index("[\n") :])
        return sum(result["samples_ns"]) / 1e9

    def _together(self, length, new, sequences, shares_prompt):
        shape = ["-npp", length, "-ntg", new, "-npl", sequences, *(["-pps"] if shares_prompt else [])]
        run = _printed(self._batched, *self._model, *self._flags, "-c", CONTEXT, *shape)
        (row,) = [line for line in (run.stdout + run.stderr).splitlines() if line.startswith(f"|{length:6} |")]
        return float(row.split("|")[9])
