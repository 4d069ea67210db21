"""A real `oddsmith serve` on a free loopback port."""

import json
import re
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

HELLO = [{"role": "user", "content": "Hello"}]
ROUTES = {"/v1/completions": {"prompt": "The cat"}, "/v1/chat/completions": {"messages": HELLO}}
SLOW = {"vllm_xargs": {"fault": "slow"}, "ignore_eos": True}


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return result


def strict_json(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


def events(lines):
    *chunks, done = [line.removeprefix("data: ") for line in lines if line]
    assert done == "[DONE]"
    return list(map(strict_json, chunks))


def named_events(lines):
    """Those of /v1/responses, where each has a line with its type, and nothing marks the end."""
    lines = list(filter(None, lines))
    found = [strict_json(line.removeprefix("data: ")) for line in lines[1::2]]
    assert lines[::2] == [f"event: {event['type']}" for event in found]
    assert [event["sequence_number"] for event in found] == list(range(len(found)))
    return found


class Server:
    def __init__(self, process, log, verify=True):
        self.process, self.log = process, log

        def address():
            assert process.poll() is None, log.read_text()
            return re.search(r"Serving .* at (https?://127\.0\.0\.1:(\d+))", log.read_text())

        self.url, port = wait_for(address).groups()
        self.port = int(port)
        self.http = httpx.Client(
            base_url=self.url,
            timeout=120,
            trust_env=False,
            verify=verify,
            limits=httpx.Limits(max_keepalive_connections=0),
        )
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)

    def post(self, route, status=200, **fields):
        body = json.dumps({**ROUTES.get(route, {}), **fields})
        response = self.http.post(route, content=body, headers={"Content-Type": "application/json"})
        assert response.status_code == status, response.text
        if fields.get("stream") and status == 200:
            return (named_events if route == "/v1/responses" else events)(response.text.split("\n"))
        return strict_json(response.text)

    def stream(self, route="/v1/completions", **fields):
        return self.http.stream("POST", route, json={**ROUTES.get(route, {}), "stream": True, **fields})

    def unread(self, route="/v1/completions", receive_buffer=None, **fields):
        """The socket of a request whose response no one reads."""
        client, body = socket.socket(), json.dumps({**ROUTES.get(route, {}), **fields}).encode()
        if receive_buffer:
            client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
        client.connect(("127.0.0.1", self.port))
        head = f"POST {route} HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer none\r\n"
        head += f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
        client.sendall(head.encode() + body)
        return client

    def metric(self, name):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        values = [sample.value for family in families for sample in family.samples if sample.name == f"oddsmith:{name}"]
        return sum(values) if values else None

    def is_idle(self):
        return not any(map(self.metric, ["num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"]))

    def engine(self):
        (child,) = psutil.Process(self.process.pid).children()
        return child


@contextmanager
def launched(*arguments, **client_options):
    """Takes what follows `python -m`."""
    with tempfile.TemporaryDirectory() as folder, (log := Path(folder, "log")).open("w") as output:
        command = [sys.executable, "-m", *map(str, arguments)]
        process = subprocess.Popen(command, stdout=output, stderr=output, cwd=Path(__file__).parent)
        try:
            yield Server(process, log, **client_options)
        finally:
            process.kill()
            process.wait()


def serving(model, *flags):
    usual = ["--port", 0, "--logits-processors", "faults:Faults", "--served-model-name", "m"]
    return launched("oddsmith", "serve", model, *usual, *flags)
