"""The workloads on a GPU, beside Transformers. It needs no network: the models have real shapes and random weights.

With TRITON_INTERPRET=1 it takes the same steps on the CPU, in miniature. Those rates say nothing of speed.
"""

import argparse
import contextlib
import gc
import tempfile
from collections import defaultdict
from statistics import median

import numpy as np
import tokenizers
import torch
import transformers
import triton
from engines import Oddsmith, Transformers
from interpreter import interpreted
from timing import timed
from workloads import WORKLOADS, tokens

INTERPRETED = triton.knobs.runtime.interpret
DEVICE = "cpu" if INTERPRETED else "cuda"
SMOLLM2 = {"vocab_size": 49152, "tie_word_embeddings": True}
SHAPES = {
    "miniature": (32, 48, 1, 2, 1, {"vocab_size": 256}),
    "SmolLM2-135M": (576, 1536, 30, 9, 3, SMOLLM2),
    "SmolLM2-1.7B": (2048, 8192, 24, 32, 32, SMOLLM2),
    "Llama-3-8B": (4096, 14336, 32, 32, 8, {"vocab_size": 128256}),
}
"""Hidden size, inner size, layers, query heads, key heads, and the rest of the config."""
ON_GPU = {"device": DEVICE, "cache": 64 << 20 if INTERPRETED else 4 << 30, "touches_cache": False}
ENGINES = {
    "Oddsmith f32": (Oddsmith, ON_GPU),
    "Oddsmith f32, no graphs": (Oddsmith, {**ON_GPU, "enforce_eager": True}),
    "Transformers f32": (Transformers, {"device": DEVICE}),
    "Oddsmith bf16": (Oddsmith, {**ON_GPU, "dtype": "bfloat16"}),
    "Transformers bf16": (Transformers, {"device": DEVICE, "dtype": "bfloat16"}),
}
THREADS = 1 if INTERPRETED else 4
DEFAULTS = {"shapes": ["SmolLM2-135M", "SmolLM2-1.7B"], "engines": list(ENGINES), "rounds": 3}
if INTERPRETED:  # It has neither graphs nor bfloat16.
    DEFAULTS = {"shapes": ["miniature"], "engines": ["Oddsmith f32, no graphs", "Transformers f32"], "rounds": 1}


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
    with torch.device(DEVICE):
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    words = {f"w{token}": token for token in range(config.vocab_size)}
    tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0")).save(f"{folder}/tokenizer.json")


def release():
    gc.collect()
    torch.cuda.empty_cache()


def miniature(workload):
    """At most two prompts of four tokens, with two samples of two tokens each."""
    params = workload.params | {key: min(2, workload.params.get(key, 1)) for key in ("max_tokens", "n")}
    count = min(2, len(workload.prompts()))
    units = count * params["n"] * 2 if params["max_tokens"] == 2 else count * 4
    return workload._replace(prompts=lambda: [tokens(4) for _ in range(count)], params=params, units=units)


def seconds_for(engine, workload, prompts):
    def run():
        engine.run(prompts, workload.params)
        if not INTERPRETED:
            torch.cuda.synchronize()

    return timed(run)[0]


def race(folder, vocab_size, args):
    ids = [token % vocab_size for token in tokens(8 if INTERPRETED else 500)]
    exact = Transformers(folder, THREADS, DEVICE, "float64").logprobs(ids)
    release()
    engines = {name: ENGINES[name][0](folder, THREADS, **ENGINES[name][1]) for name in args.engines}
    print(f"| Workload | {' | '.join(engines)} |\n|---|{'---|' * len(engines)}")
    for name in args.workloads:
        workload, rates = miniature(WORKLOADS[name]) if INTERPRETED else WORKLOADS[name], defaultdict(list)
        for _ in range(1 + args.rounds):  # The first compiles kernels and captures graphs.
            prompts = [[token % vocab_size for token in prompt] for prompt in workload.prompts()]
            for label, engine in engines.items():
                rates[label].append(workload.units / seconds_for(engine, workload, prompts))
        print(f"| `{name}` | {' | '.join(f'{median(own[1:]):,.0f}' for own in rates.values())} |", flush=True)
    errors = [np.abs(engine.logprobs(ids) - exact).max() for engine in engines.values()]
    print(f"| Largest logprob error | {' | '.join(f'{error:.1e}' for error in errors)} |\n", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES)
    parser.add_argument("--engines", nargs="+", choices=ENGINES)
    parser.add_argument("--workloads", nargs="+", choices=Transformers.workloads, default=Transformers.workloads)
    parser.add_argument("--rounds", type=int)
    parser.set_defaults(**DEFAULTS)
    args = parser.parse_args()
    if not INTERPRETED and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU. Set TRITON_INTERPRET=1 to try the steps on the CPU.")
    device = "Triton's interpreter, so the rates say nothing of speed" if INTERPRETED else torch.cuda.get_device_name()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for shape in args.shapes:
        print(f"{shape}, torch {torch.__version__}, Triton {triton.__version__}, on {device}\n")
        with tempfile.TemporaryDirectory() as folder, interpreted() if INTERPRETED else contextlib.nullcontext():
            write_random(folder, *SHAPES[shape])
            race(folder, SHAPES[shape][-1]["vocab_size"], args)
        release()
