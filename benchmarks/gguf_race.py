"""GGUF files on Oddsmith, llama.cpp and ik_llama.cpp. `accuracy` is for the Llama architecture."""

import sys
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

import numpy as np
from engines import GGUF_ENGINES
from llama_bench import LlamaBench, takes
from race import errors, in_float64, logprobs_from, prose_ids, reference, started
from workloads import workload_named

# ik_llama.cpp can repack weights as they load, which helps on some workloads and hurts on others.
FORKS = {"llama-bench": [], "llama-bench -rtr": ["-rtr"]}
ORIGINAL, FLOAT32, INT8, LLAMA_CPP = GGUF_ENGINES
RACED = ("single", "prefill", "batch", "parallel", "chat")


def ratio(ours, *others):
    """Over the best of the others, round by round."""
    others = [rates for rates in others if rates]
    return f"{median(np.divide(ours, max(others, key=median))):.2f}" if ours and others else ""


def print_rates(rates, names):
    ratios = ["float32 / original", "float32 / best peer", "int8 / best peer"]
    print(f"| Workload | {' | '.join([*names, *ratios])} |\n|---|{'---|' * (len(names) + len(ratios))}")
    for workload, by in rates.items():
        cells = [f"{median(by[name]):.1f}" if by[name] else "" for name in names]
        peers = [by[name] for name in (LLAMA_CPP, *FORKS)]
        cells += [ratio(by[FLOAT32], by[ORIGINAL]), ratio(by[FLOAT32], *peers), ratio(by[INT8], *peers)]
        print(f"| `{workload}` | {' | '.join(cells)} |")


def speed(config, args):
    threads = config.backend.num_threads
    for file in args.gguf:
        models = dict.fromkeys(GGUF_ENGINES, file) | {ORIGINAL: config.model.checkpoint.files.folder}
        models = {name: model for name, model in models.items() if name in args.engines}
        rates = defaultdict(lambda: defaultdict(list))
        with started(models, args.python, threads) as runners:
            for name, flags in FORKS.items():
                if args.llama_bench and takes(args.llama_bench, flags):
                    runners[name] = LlamaBench(args.llama_bench, flags, file, threads)
            for name in [name for name in args.workloads if name in RACED] * args.rounds:
                workload = workload_named(name, args.tokenizer)
                prompts = workload.prompts()
                print(time.strftime("%X"), name, file=sys.stderr)
                for engine, runner in runners.items():
                    if name in runner.workloads:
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
    ids = prose_ids(args.tokenizer)
    references = {file: reference(with_weights_of(file, model), ids) for file in args.gguf}
    del model  # The engines need its memory.
    print("| File | Engine | Largest error, any token | In the text | Mean KL | Perplexity |\n" + "|---" * 6 + "|")
    for file, exact in references.items():
        models = dict.fromkeys((FLOAT32, INT8, LLAMA_CPP), file)
        with started(models, args.python, config.backend.num_threads) as runners:
            for name, runner in runners.items():
                found = logprobs_from(runner, ids)
                largest = np.abs(found - exact).max()
                print(f"| {Path(file).name} | {name} | {largest:.1e} | {errors(found, ids, exact)} |", flush=True)
