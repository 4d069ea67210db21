"""A workload streamed from `oddsmith serve` on loopback, with a request for each prompt."""

import asyncio
import itertools
import json
import re
import subprocess
import sys
import time
from contextlib import contextmanager


async def _stream(port, prompt, params):
    """The time at which each event came. A bare socket, since the client shares the server's cores."""
    fields = {name: getattr(params, name) for name in ("max_tokens", "temperature", "top_p", "ignore_eos")}
    body = json.dumps({"prompt": prompt, "stream": True, "stream_options": {"include_usage": True}, **fields})
    times = [time.perf_counter()]
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    head = f"Host: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    writer.write(f"POST /v1/completions HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
    while b'"usage"' not in (event := await reader.readuntil(b"\n\n")):
        times.append(time.perf_counter())
    assert json.loads(event.partition(b"data: ")[2])["usage"]["completion_tokens"] == params.max_tokens
    await reader.readuntil(b"0\r\n\r\n")
    writer.close()
    return times


@contextmanager
def server(model):
    """Gives a function that runs a workload, and returns the times to first token and between tokens."""
    command = [sys.executable, "-m", "oddsmith", "serve", model, "--port", "0", "--disable-uvicorn-access-log"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            port = next(match[1] for line in process.stderr if (match := re.search(r"Serving .*:(\d+)$", line)))

            async def run(prompts, params):
                streams = await asyncio.gather(*(_stream(port, prompt, params) for prompt in prompts))
                gaps = [[b - a for a, b in itertools.pairwise(times)] for times in streams]
                return [own[0] for own in gaps], [gap for own in gaps for gap in own[1:]]

            yield lambda prompts, params: asyncio.run(run(prompts, params))
        finally:
            process.terminate()
