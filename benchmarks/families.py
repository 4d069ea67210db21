"""Hybrid, expert and sliding models, with random weights in real shapes."""

import tempfile
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import ceiling
import random_weights
from timing import timed
from workloads import UNAIDED, WORKLOADS, tokens

from oddsmith import LLM, EngineArgs, SamplingParams
from oddsmith.engine.startup import configure

OPTIONS = {"max_model_len": 16384, **UNAIDED}
SHAPES = {
    "Qwen3.5-0.8B": random_weights.QWEN3_5,
    "LFM2-8B-A1B, 12 of 24 layers": random_weights.LFM2_8B,
    "Qwen3.5-35B-A3B, 4 of 40 layers": random_weights.QWEN3_5_35B,
}


@contextmanager
def _engine(shape, args):
    with tempfile.TemporaryDirectory() as folder:
        model = random_weights.write(Path(folder), shape, args.tokenizer)
        yield LLM(folder, **OPTIONS), model


def speed(config, args):
    print("| Shape | File | `single` | Of the ceiling | `prefill` | Of the ceiling |\n" + "|---" * 6 + "|")
    for name, shape in SHAPES.items():
        with _engine(shape, args) as (llm, model), ceiling.probe(config.backend) as measure:
            results = [
                ceiling.share_of(llm, model, WORKLOADS[kind], measure, args.rounds) for kind in ("single", "prefill")
            ]
        cells = " | ".join(f"{rate:.1f} | {share:.2f}" for rate, share in results)
        print(f"| {name} | {2 * model.size.weights / 1e9:.1f} GB | {cells} |", flush=True)
        del llm


def choices(config, args):
    def seconds_for(count):
        context = tokens(1000)
        return timed(llm.loglikelihood, [(context, tokens(8)) for _ in range(count)], use_tqdm=False)[0]

    with _engine(random_weights.QWEN3_5, args) as (llm, _):
        ratio = median(seconds_for(4) / seconds_for(1) for _ in range(args.rounds))
    print(f"- Qwen3.5-0.8B: four choices of 8 tokens after a context of 1,000 take {ratio:.2f} times as long as one.")


def window_cache(config, args):
    with tempfile.TemporaryDirectory() as folder:
        model, llm = (
            random_weights.write(Path(folder), random_weights.GEMMA3_1B, args.tokenizer),
            LLM(folder, **OPTIONS),
        )
        llm.generate([tokens(16000)], SamplingParams(max_tokens=1), use_tqdm=False)
        own, _ = configure(EngineArgs(folder, **OPTIONS))
    used = llm.llm_engine.get_stats().num_touched_blocks * own.paging.page_bytes
    whole = own.footprint.blocks_for(16000) * own.backend.paging(model.size.cache, slides=False).page_bytes
    print(f"- Gemma 3 1B at 16,000 tokens: {used / 1e6:.0f} MB of cache, {used / whole:.2f} of keeping every position.")
