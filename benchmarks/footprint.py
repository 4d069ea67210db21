"""Start-up time and peak memory, which need a process of their own. Prints them as JSON."""

import json
import sys
import time
from pathlib import Path


def main(model, prompts, prompt_logprobs):
    start = time.perf_counter()
    from workloads import tokens

    from oddsmith import LLM, EngineArgs, SamplingParams
    from oddsmith.engine.startup import configure

    llm = LLM(model)
    llm.generate(tokens(8), SamplingParams(max_tokens=1), use_tqdm=False)
    seconds = time.perf_counter() - start

    params = SamplingParams(max_tokens=1, prompt_logprobs=json.loads(prompt_logprobs))
    llm.generate([tokens(1000) for _ in range(int(prompts))], params, use_tqdm=False)
    peak = 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    config, _ = configure(EngineArgs(model))
    cache = llm.llm_engine.get_stats().num_touched_blocks * config.block_bytes
    weights = sum(file.stat().st_size for file in config.model.checkpoint.files.weight_files())
    print(json.dumps({"start": seconds, "peak": peak, "overhead": (peak - weights - cache) / 1e6}))


main(*sys.argv[1:])
