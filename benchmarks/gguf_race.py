"""GGUF files of a Llama-architecture model, on Oddsmith, llama.cpp and ik_llama.cpp."""

import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

import numpy as np
from engines import GGUF_ENGINES
from race import errors, in_float64, logprobs_from, reference, started
from workloads import WORKLOADS

# Repacking weights as they load helps it on some workloads, and hurts on others.
IK = {"ik_llama.cpp": [], "ik_llama.cpp -rtr": ["-rtr"]}
ORIGINAL, FLOAT32, INT8, LLAMA_CPP = GGUF_ENGINES
RACED = ("single", "prefill", "batch", "parallel")


class BatchedBench:
    """ik_llama.cpp's own benchmark, which times no sampling."""

    def __init__(self, command, file, threads):
        self.command = [*command, "-m", file, "-t", threads, "-c", 4352]

    def seconds_for(self, prompts, params):
        length, new, n = len(prompts[0]), params["max_tokens"] - 1, params.get("n", 1)
        if new:
            shape = ["-npp", length, "-npl", n * len(prompts), *(["-pps"] if n > 1 else [])]
        else:  # In its one cache, prompts are faster one after another.
            shape = ["-npp", ",".join([str(length)] * len(prompts)), "-npl", 1]
        command = list(map(str, [*self.command, *shape, "-ntg", new]))
        printed = subprocess.run(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=True
        ).stdout
        rows = [line.split("|") for line in printed.splitlines() if line.startswith(f"|{length:6} |")]
        return sum(float(row[9]) for row in rows)


def ratio(ours, *others):
    """Over the best of the others, round by round."""
    others = [rates for rates in others if rates]
    return f"{median(np.divide(ours, max(others, key=median))):.2f}" if others else ""


def print_rates(rates, names):
    ratios = ["float32 / original", "float32 / best peer", "int8 / best peer"]
    print(f"| Workload | {' | '.join([*names, *ratios])} |\n|---|{'---|' * (len(names) + len(ratios))}")
    for workload, by in rates.items():
        cells, peers = [f"{median(by[name]):.1f}" for name in names], [by[name] for name in (LLAMA_CPP, *IK)]
        cells += [ratio(by[FLOAT32], by[ORIGINAL]), ratio(by[FLOAT32], *peers), ratio(by[INT8], *peers)]
        print(f"| `{workload}` | {' | '.join(cells)} |")


def speed(config, args):
    threads = config.backend.num_threads
    for file in args.gguf:
        models = dict.fromkeys(GGUF_ENGINES, file) | {ORIGINAL: config.model.checkpoint.files.folder}
        rates = defaultdict(lambda: defaultdict(list))
        with started(models, args.python, threads) as runners:
            if args.ik:
                runners |= {name: BatchedBench([args.ik, *flags], file, threads) for name, flags in IK.items()}
            for name in [name for name in args.workloads if name in RACED] * args.rounds:
                workload, prompts = WORKLOADS[name], WORKLOADS[name].prompts()
                print(time.strftime("%X"), name, file=sys.stderr)
                for engine, runner in runners.items():
                    rates[name][engine].append(workload.units / runner.seconds_for(prompts, workload.params))
        print(f"{Path(file).name}\n")
        print_rates(rates, list(runners))


def with_weights_of(file, model):
    """Gives Transformers' model the values that the `gguf` package reads from the file."""
    import gguf
    import torch

    config, tensors = model.config, {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    heads = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}
    for name, parameter in model.named_parameters():
        tensor = tensors.pop(names.get_name(name, try_suffixes=(".weight",)))
        values = gguf.dequantize(tensor.data, tensor.tensor_type)
        if count := heads.get(name.split(".")[-2]):  # The file has rotary pairs side by side.
            values = values.reshape(count, -1, 2, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        parameter.data.copy_(torch.tensor(values))
    assert not tensors, list(tensors)
    return model


def accuracy(config, args):
    model = in_float64(config.model.checkpoint.files.folder)
    references = {file: reference(with_weights_of(file, model), args.tokenizer) for file in args.gguf}
    del model  # The engines need its memory.
    print("| File | Engine | Largest error, any token | In the text | Mean KL | Perplexity |\n" + "|---" * 6 + "|")
    for file, (ids, exact) in references.items():
        models = dict.fromkeys((FLOAT32, INT8, LLAMA_CPP), file)
        with started(models, args.python, config.backend.num_threads) as runners:
            for name, runner in runners.items():
                found = logprobs_from(runner, ids)
                largest = np.abs(found - exact).max()
                print(f"| {Path(file).name} | {name} | {largest:.1e} | {errors(found, ids, exact)} |", flush=True)
