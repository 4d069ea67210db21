"""Start-up, memory, a busy neighbour, and a model too large for any cache."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import ceiling
import numpy as np
from timing import rate_of
from workloads import UNAIDED, WORKLOADS

from oddsmith import LLM
from oddsmith.models.config import ModelConfig
from oddsmith.models.families import describe

# Llama 3.2's 3B, with 3.2 billion weights.
LARGE = {"vocab_size": 128256, "hidden_size": 3072, "intermediate_size": 8192, "num_hidden_layers": 28}
LARGE |= {"model_type": "llama", "num_attention_heads": 24, "num_key_value_heads": 8, "tie_word_embeddings": True}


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


def _write_random(folder, model, tokenizer):
    hidden = model.hidden_size
    shapes = {"embed_tokens": (model.vocab_size, hidden), "norm": (hidden,)}
    for layer in model.layers:
        shapes |= dict.fromkeys((layer.mixer_norm, layer.feed_forward_norm), (hidden,))
        for projection in (layer.mixer.qkv, layer.mixer.out, layer.feed_forward.inner, layer.feed_forward.out):
            shapes |= {name: (size, projection.inputs) for name, size in projection.modules.items()}
    header, end = {}, 0
    for name, shape in shapes.items():
        header[f"{name}.weight"] = {
            "dtype": "BF16",
            "shape": shape,
            "data_offsets": [end, end := end + 2 * int(np.prod(shape))],
        }
    text, rng = json.dumps(header).encode(), np.random.default_rng(0)
    with (folder / "model.safetensors").open("wb") as file:  # By hand, since the library wants it all in memory.
        file.write(len(text).to_bytes(8, "little") + text)
        for shape in shapes.values():
            file.write(rng.integers(0, 2**16, shape, np.uint16) & 0x80FF | 0x3C00)  # Either sign, about 0.02.
    (folder / "config.json").write_text(json.dumps(LARGE))
    (folder / "tokenizer.json").write_text(tokenizer.to_json())
    return end


def large(config, args):
    model, workload, shares = describe(ModelConfig(LARGE)), WORKLOADS["single"], []
    with tempfile.TemporaryDirectory() as folder, ceiling.probe(config.backend.num_threads) as measure:
        size = _write_random(Path(folder), model, args.tokenizer)
        os.sync()
        peak, llm = _footprint(folder, 0)["peak"], LLM(folder, **UNAIDED)
        for _ in range(args.rounds):
            before, rate = measure(), rate_of(llm, workload)
            shares.append(
                ceiling.least_seconds(workload.passes, model, size, *np.maximum(before, measure()))
                * rate
                / workload.units
            )
    print(f"- {model.size.weights / 1e9:.1f} billion random weights: peak memory {peak / size:.2f} times the file.")
    print(f"- `single` on them: {rate:.1f} tokens/s, {median(shares):.2f} of the ceiling.")
