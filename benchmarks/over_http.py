"""Workloads streamed from `oddsmith serve` on loopback, with a request for each prompt."""

import asyncio
import itertools
import json
import random
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from statistics import median, quantiles

from timing import rate_of, timed
from workloads import UNAIDED, WORKLOADS

from oddsmith import LLM

ARRIVALS, LOADS = 64, (0.5, 0.8)


async def _stream(port, prompt, params, delay):
    """The time at which each event came. A bare socket, since the client shares the server's cores."""
    await asyncio.sleep(delay)
    body = json.dumps({"prompt": prompt, "stream": True, "stream_options": {"include_usage": True}, **params})
    times = [time.perf_counter()]
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    head = f"Host: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    writer.write(f"POST /v1/completions HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
    while b'"usage"' not in (event := await reader.readuntil(b"\n\n")):
        times.append(time.perf_counter())
    assert json.loads(event.partition(b"data: ")[2])["usage"]["completion_tokens"] == params["max_tokens"]
    await reader.readuntil(b"0\r\n\r\n")
    writer.close()
    return times


@contextmanager
def server(model):
    """Gives a function that sends prompts after their delays, and returns the waits for first and later tokens."""
    command = [sys.executable, "-m", "oddsmith", "serve", model, "--port", "0", "--disable-uvicorn-access-log"]
    command += ["--num-speculative-tokens", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            port = next(match[1] for line in process.stderr if (match := re.search(r"Serving .*:(\d+)$", line)))

            async def run(prompts, params, delays):
                streams = (_stream(port, prompt, params, delay) for prompt, delay in zip(prompts, delays, strict=False))
                gaps = [[b - a for a, b in itertools.pairwise(times)] for times in await asyncio.gather(*streams)]
                return [own[0] for own in gaps], [gap for own in gaps for gap in own[1:]]

            yield lambda *arguments: asyncio.run(run(*arguments))
        finally:
            process.terminate()


def _row(name, rate, ratio, first, later):
    latencies = (
        f"{1000 * median(t):.0f} / {1000 * quantiles(t * 2, n=20, method='inclusive')[-1]:.0f}" for t in (first, later)
    )
    print(f"| {name} | {rate:.0f} | {ratio} | {' | '.join(latencies)} |")


def main(config, args):
    llm = LLM(args.model, **UNAIDED)
    print("| Load | Tokens/s | Of offline | First token, ms (median / p95) | Between tokens |\n|---|---|---|---|---|")
    with server(args.model) as stream:
        for name in ("single", "batch"):
            workload, rates, ratios, first, later = WORKLOADS[name], [], [], [], []
            for _ in range(args.rounds):
                seconds, times = timed(stream, workload.prompts(), workload.params, itertools.repeat(0))
                rates.append(workload.units / seconds)
                ratios.append(rates[-1] / rate_of(llm, workload))
                first, later = first + times[0], later + times[1]
            _row(f"`{name}`", median(rates), f"{median(ratios):.2f}", first, later)
        rng, new = random.Random(0), workload.params["max_tokens"]
        for load in LOADS:
            per_second = load * median(rates) / new
            prompts = [workload.prompts()[0] for _ in range(ARRIVALS)]
            delays = list(itertools.accumulate(rng.expovariate(per_second) for _ in prompts))
            seconds, times = timed(stream, prompts, workload.params, delays)
            _row(f"Poisson arrivals, {per_second:.1f}/s ({load:.0%} of `batch`)", ARRIVALS * new / seconds, "", *times)
