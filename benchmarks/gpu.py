"""The workloads on a GPU, beside Transformers. It needs no network: the models have real shapes and random weights."""

import argparse
import gc
import tempfile
from collections import defaultdict
from statistics import median

import numpy as np
import tokenizers
import torch
import transformers
from engines import Oddsmith, Transformers
from timing import timed
from workloads import WORKLOADS, tokens

SMOLLM2 = {"vocab_size": 49152, "tie_word_embeddings": True}
SHAPES = {
    "SmolLM2-135M": (576, 1536, 30, 9, 3, SMOLLM2),
    "SmolLM2-1.7B": (2048, 8192, 24, 32, 32, SMOLLM2),
    "Llama-3-8B": (4096, 14336, 32, 32, 8, {"vocab_size": 128256}),
}
"""Hidden size, inner size, layers, query heads, key heads, and the rest of the config."""
ON_GPU = {"device": "cuda", "cache": 4 << 30}
ENGINES = {
    "Oddsmith f32": (Oddsmith, ON_GPU),
    "Oddsmith f32, no graphs": (Oddsmith, {**ON_GPU, "enforce_eager": True}),
    "Transformers f32": (Transformers, {"device": "cuda"}),
    "Oddsmith bf16": (Oddsmith, {**ON_GPU, "dtype": "bfloat16"}),
    "Transformers bf16": (Transformers, {"device": "cuda", "dtype": "bfloat16"}),
}
THREADS = 4


def write_random(folder, hidden, inner, layers, heads, kv_heads, others):
    config = transformers.LlamaConfig(
        hidden_size=hidden,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        max_position_embeddings=8192,
        **others,
    )
    torch.manual_seed(0)
    with torch.device("cuda"):
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    words = {f"w{token}": token for token in range(config.vocab_size)}
    tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0")).save(f"{folder}/tokenizer.json")


def release():
    gc.collect()
    torch.cuda.empty_cache()


def seconds_for(engine, workload, prompts):
    def run():
        engine.run(prompts, workload.params)
        torch.cuda.synchronize()

    return timed(run)[0]


def race(folder, args):
    ids = tokens(500)
    exact = Transformers(folder, THREADS, "cuda", "float64").logprobs(ids)
    release()
    engines = {name: ENGINES[name][0](folder, THREADS, **ENGINES[name][1]) for name in args.engines}
    print(f"| Workload | {' | '.join(engines)} |\n|---|{'---|' * len(engines)}")
    for name in args.workloads:
        rates = defaultdict(list)
        for _ in range(1 + args.rounds):  # The first compiles kernels and captures graphs.
            prompts = WORKLOADS[name].prompts()
            for label, engine in engines.items():
                rates[label].append(WORKLOADS[name].units / seconds_for(engine, WORKLOADS[name], prompts))
        print(f"| `{name}` | {' | '.join(f'{median(own[1:]):,.0f}' for own in rates.values())} |", flush=True)
    errors = [np.abs(engine.logprobs(ids) - exact).max() for engine in engines.values()]
    print(f"| Largest logprob error | {' | '.join(f'{error:.1e}' for error in errors)} |\n", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["SmolLM2-135M", "SmolLM2-1.7B"])
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    parser.add_argument("--workloads", nargs="+", choices=Transformers.workloads, default=Transformers.workloads)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for shape in args.shapes:
        print(f"{shape}, {torch.cuda.get_device_name()}, torch {torch.__version__}\n")
        with tempfile.TemporaryDirectory() as folder:
            write_random(folder, *SHAPES[shape])
            race(folder, args)
        release()
