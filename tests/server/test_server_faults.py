"""Bad requests, bad clients and crashes. All traffic is on loopback, and bounded."""

import json
import math
import random
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from helpers import first, ids
from serving import ROUTES, SLOW, events, serving, wait_for

from oddsmith.protocol import responses

COMPLETIONS, CHAT = ROUTES
JSON = {"Content-Type": "application/json"}


@pytest.fixture(scope="module")
def guarded(tiny):
    limits = [
        "--max-open-requests",
        2,
        "--max-body-bytes",
        5000,
        "--client-timeout",
        1,
        "--max-open-result-bytes",
        50_000,
    ]
    with serving(tiny, "--api-key", "secret", "--allowed-origins", '["http://app.test"]', *limits) as running:
        running.http.headers["Authorization"] = "Bearer secret"
        yield running


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    "fields",
    [
        {"logit_bias": {"AI": -100}},
        {"logit_bias": {"9000000": 3}},
        {"temperature": math.nan},
        {"temperature": "hot"},
        {"top_k": 10**30},
        {"seed": 2**64},
        {"max_tokens": 513},
        {"max_tokens": 0},
        {"n": 2000},
        {"priority": 2**40},
        {"stop": ["a", 1]},
        {"stop": "\ud800"},
        {"bad_words": ["  "]},
        {"allowed_token_ids": [402]},
        {"guided_regex": "([0-9"},
        {"guided_grammar": 'start: "a"\nstart: "b"'},
        {"guided_json": json.loads('{"items":' * 200 + "{}" + "}" * 200)},
        {"structured_outputs": {"structural_tag": "x"}},
        {"guided_regex": "a", "guided_choice": ["a"]},
        {"response_format": {"type": "json_schema"}},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "array", "contains": {}}}}},
        {"vllm_xargs": {"dry_multiplier": -1}},
        {"logits_processors": ["os.system"]},
        {"suffix": "end"},
        {"thinking_token_budget": 0},
        {"web_search_options": {}},
    ],
    ids=lambda fields: ascii(fields)[:40],
)
def test_invalid_fields_get_a_400_that_names_them(server, route, stream, fields):
    error = responses.ErrorResponse(**server.post(route, 400, stream=stream, **fields)).error
    assert (error.param, error.code, error.type) == (next(iter(fields)), 400, "BadRequestError")
    assert server.post(route, max_tokens=1)["choices"]


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        *[
            (COMPLETIONS, {"prompt": prompt})
            for prompt in ["", [], [[]], [403], ["a", 1], None, ids(512), ["a"] * 1025]
        ],
        (COMPLETIONS, {"logprobs": True}),
        (COMPLETIONS, {"logprobs": -1, "n": 100, "max_tokens": 400}),
        (COMPLETIONS, {"stream_options": {"include_usage": True}}),
        *[(CHAT, {"messages": m}) for m in [[], [{"role": "user"}], [{"role": "user", "content": "word " * 600}]]],
        (CHAT, {"top_logprobs": 2}),
        (CHAT, {"max_completion_tokens": -1}),
        (CHAT, {"chat_template": "{{ 1 }}"}),
        (CHAT, {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}),
        (CHAT, {"tool_choice": "required"}),
        (CHAT, {"tool_choice": {"function": {"name": "b"}}, "tools": [{"function": {"name": "a"}}]}),
        (CHAT, {"tools": [{"function": {"name": "a", "parameters": {"not": {}}}}], "tool_choice": "required"}),
        ("/v1/loglikelihood", {"requests": [{"context": [403], "continuation": "a"}]}),
        ("/detokenize", {"tokens": [-1]}),
        ("/tokenize", {"prompt": None}),
    ],
)
def test_invalid_requests_on_one_route(server, route, fields):
    assert server.post(route, 400, **fields)["error"]["param"] == next(iter(fields))


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b"\xff\xfe\xfd", b'{"guided_json":' + b'{"a":' * 5000, b'{"n":' + b"9" * 9999 + b"}"],
    ids=len,
)
def test_bodies_that_are_not_requests(server, body):
    assert responses.ErrorResponse(**server.http.post(COMPLETIONS, content=body, headers=JSON).json()).error.code == 400


def test_unsupported_fields_that_ask_for_nothing(server):
    nothing = {"thinking_token_budget": -1, "suffix": "", "store": False, "functions": [], "web_search_options": None}
    assert server.post(CHAT, max_tokens=1, routed_experts_prompt_start=0, stream_interval=1, **nothing)["choices"]


def test_other_errors_have_the_same_shape(server):
    assert server.post(COMPLETIONS, 404, model="other")["error"]["param"] == "model"
    plain = server.http.post(COMPLETIONS, content='{"prompt": "a"}')
    for response, status in [(plain, 400), (server.http.get("/nowhere"), 404), (server.http.get(CHAT), 405)]:
        assert responses.ErrorResponse(**response.json()).error.code == response.status_code == status


def test_unknown_fields_are_named_and_prompts_are_not_logged(server):
    for _ in range(2):
        response = server.http.post(COMPLETIONS, json={"prompt": "my private words", "temprature": 0, "a\r\nb": 1})
        assert (response.status_code, response.headers["X-Oddsmith-Ignored-Fields"]) == (200, "temprature, a%0D%0Ab")
    assert (server.log.read_text().count("temprature"), server.log.read_text().count("private")) == (1, 0)


@pytest.mark.parametrize("route", ROUTES)
def test_a_failure_after_admission(server, route):
    fields = {"vllm_xargs": {"fault": "raise"}, "ignore_eos": True}
    assert "on purpose" in server.post(route, 400, **fields)["error"]["message"]
    assert server.post(route, stream=True, **fields)[-1]["error"]["code"] == 400


def test_requests_with_the_same_id_are_independent(server, llm):
    def send(seed):
        body = {"prompt": "The", "seed": seed, **SLOW}
        return server.http.post(COMPLETIONS, json=body, headers={"X-Request-Id": "same"}).json()

    with ThreadPoolExecutor(4) as pool:
        for seed, body in enumerate(pool.map(send, range(4))):
            assert (body["id"], body["choices"][0]["text"]) == (
                "cmpl-same",
                first(llm, "The", seed=seed, ignore_eos=True).text,
            )


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_hangs_up_frees_its_sequences(server, stream):
    with server.unread(max_tokens=500, n=8, stream=stream, **SLOW):  # Left alone, it would take 40 s.
        wait_for(lambda: server.metric("kv_cache_usage_perc"))
    wait_for(server.is_idle, 10)


def test_a_client_that_stops_reading_is_dropped(tiny):
    with serving(tiny, "--client-timeout", 1, "--max-logprobs", -1) as server:
        fields = {"logprobs": -1, "return_tokens_as_token_ids": True, "n": 8, "max_tokens": 500}
        with server.unread(receive_buffer=4096, stream=True, **fields, **SLOW):
            wait_for(lambda: server.metric("kv_cache_usage_perc"))
            wait_for(server.is_idle)
            assert server.metric("generation_tokens_total") < 8 * 300
            assert server.post(COMPLETIONS)["choices"]


def is_dropped(client, drip=b""):
    """Within 10 seconds, however much it goes on sending."""
    client.settimeout(0.2)
    for _ in range(50):
        try:
            client.sendall(drip)
            if not client.recv(1 << 16):
                return True
        except TimeoutError:
            pass
        except ConnectionError:
            return True
    return False


def test_a_client_that_never_finishes_its_headers_is_dropped(guarded):
    whole = b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n"
    refused = b"POST /tokenize HTTP/1.1\r\nHost: a\r\nContent-Length: 999\r\n\r\n"

    def dropped(start, drip):
        with socket.create_connection(("127.0.0.1", guarded.port)) as client:
            client.sendall(start)
            return is_dropped(client, drip)

    clients = [(b"", b""), (whole[:-4], b"a"), (whole + whole[:-4], b"a"), (whole, b"\r\n"), (refused, b"a")]
    with ThreadPoolExecutor(len(clients)) as pool:
        results = pool.map(dropped, *zip(*clients, strict=True))
        # The timeout is one second, and does not apply to a response that takes longer.
        assert guarded.post(COMPLETIONS, max_tokens=200, **SLOW)["usage"]["completion_tokens"] == 200
        assert list(results) == [True] * len(clients)


def test_endless_headers_are_dropped(server):
    with socket.create_connection(("127.0.0.1", server.port)) as client:
        client.sendall(b"GET /health HTTP/1.1\r\nHost: ")
        assert is_dropped(client, b"a" * 100_000)


def test_the_api_key_guards_all_but_health(guarded):
    paths = guarded.http.get("/openapi.json").json()["paths"]
    for key in ("", "Bearer secre", "Basic secret", "Bearer é".encode()):
        statuses = {
            path: guarded.http.request(method, path, headers={"Authorization": key}).status_code
            for path in paths
            for method in paths[path]
        }
        assert statuses == {path: 200 if path in ("/health", "/version") else 401 for path in paths}
    assert guarded.post(COMPLETIONS)["choices"]


def test_cors_is_opt_in(server, guarded):
    headers = {"Origin": "http://app.test", "Access-Control-Request-Method": "POST", "Authorization": ""}
    allowed = [
        s.http.options(CHAT, headers=headers).headers.get("Access-Control-Allow-Origin") for s in (server, guarded)
    ]
    assert allowed == [None, "http://app.test"]


def test_limits(guarded):
    assert "at most 20" in guarded.post(CHAT, 400, logprobs=True, top_logprobs=5_000_000)["error"]["message"]
    assert "--max-body-bytes" in guarded.post(COMPLETIONS, 413, prompt="a" * 5000)["error"]["message"]
    assert guarded.http.post(COMPLETIONS, content=iter([b" " * 3000] * 2), headers=JSON).status_code == 413
    with guarded.stream(max_tokens=500, **SLOW):
        assert "--max-open-result-bytes" in guarded.post(COMPLETIONS, 429, logprobs=20)["error"]["message"]
    wait_for(guarded.is_idle)  # A request keeps its place until just after its response.
    with guarded.stream(max_tokens=500, **SLOW) as one, guarded.stream(max_tokens=500, **SLOW) as other:
        full = guarded.http.post(COMPLETIONS, json={"prompt": "a"})
        assert (one.status_code, other.status_code, full.status_code) == (200, 200, 429)
        assert full.headers["Retry-After"] == "1"
    wait_for(guarded.is_idle)
    assert guarded.post(COMPLETIONS)["choices"]


def test_kill_9_of_the_engine(tiny, llm):
    with serving(tiny) as server, server.stream(seed=0, max_tokens=60, **SLOW) as response:
        lines = response.iter_lines()
        start = [next(lines) for _ in range(10)]
        server.engine().kill()
        wait_for(lambda: server.http.get("/health").status_code == 503)
        assert server.post(COMPLETIONS)["choices"]  # It waits for the new engine.
        text = "".join(chunk["choices"][0]["text"] for chunk in events([*start, *lines]))
        assert text == first(llm, "The cat", seed=0, max_tokens=60, ignore_eos=True).text
        assert (server.http.get("/health").status_code, server.metric("engine_restarts_total")) == (200, 1)
        crashing = server.post(COMPLETIONS, 400, vllm_xargs={"fault": "crash"}, ignore_eos=True)
        assert "crashed the engine" in crashing["error"]["message"]
        assert server.post(COMPLETIONS)["choices"]


def test_a_stopped_engine_is_replaced(tiny, llm):
    with serving(tiny) as server, server.stream(seed=0, max_tokens=60, **SLOW) as response:
        lines, engine = response.iter_lines(), server.engine()
        start = [next(lines) for _ in range(10)]
        engine.suspend()
        try:
            wait_for(lambda: server.http.get("/health").status_code == 503, 10)
            text = "".join(chunk["choices"][0]["text"] for chunk in events([*start, *lines]))
        finally:
            if engine.is_running():
                engine.kill()
        assert text == first(llm, "The cat", seed=0, max_tokens=60, ignore_eos=True).text
        assert (server.http.get("/health").status_code, server.metric("engine_restarts_total")) == (200, 1)


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_no_child_is_left_behind(tiny, ending):
    with serving(tiny) as server, server.stream(max_tokens=50, **SLOW) as response:
        engine = server.engine()
        server.process.send_signal(ending)
        if ending != signal.SIGKILL:
            assert events(response.iter_lines())[-1]["choices"][0]["finish_reason"] == "length"
            assert server.process.wait(30) == 0
        wait_for(lambda: not engine.is_running() or engine.status() == psutil.STATUS_ZOMBIE, 10)
        assert "Traceback" not in server.log.read_text()
        assert "nanobind" not in server.log.read_text()


def test_a_port_in_use(server, tiny):
    result = subprocess.run(
        [sys.executable, "-m", "oddsmith", "serve", tiny, "--port", str(server.port)], capture_output=True, text=True
    )
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "Choose another --host or --port" in result.stderr


def test_200_clients_good_bad_and_gone(tiny, llm):
    def client(number):
        rng = random.Random(number)
        prompt, kind = (
            ids(rng.randint(1, 90), number % 7),
            rng.choice(["good", "good", "stream", "bad", "failing", "gone"]),
        )
        params = {
            "seed": number,
            "max_tokens": 30,
            "logprobs": 2,
            "n": rng.choice([1, 2]),
            "use_beam_search": number % 9 == 0,
        }
        if kind == "gone":
            with server.unread(prompt=prompt, max_tokens=400, ignore_eos=True, stream=number % 2 == 0):
                time.sleep(rng.random() / 4)
        elif kind in ("bad", "failing"):
            fault = (
                {"logit_bias": {"AI": 1}} if kind == "bad" else {"vllm_xargs": {"fault": "raise"}, "ignore_eos": True}
            )
            server.post(COMPLETIONS, 400, prompt=prompt, **params, **fault)
        else:
            body = server.post(COMPLETIONS, prompt=prompt, stream=kind == "stream", **params)
            choices = [
                c for chunk in (body if kind == "stream" else [body]) for c in chunk["choices"] if c["index"] == 0
            ]
            return prompt, params, [value for choice in choices for value in choice["logprobs"]["token_logprobs"]]

    with serving(tiny, "--kv-cache-memory-bytes", 600_000) as server, ThreadPoolExecutor(200) as pool:
        memory = []
        for _ in range(3):
            results = list(filter(None, pool.map(client, range(200))))
            assert len(results) > 80
            for prompt, params, logprobs in results:
                assert logprobs == first(llm, prompt, **params).logprobs.arrays.chosen.tolist()
            wait_for(server.is_idle, 10)
            memory.append(sum(p.memory_info().rss for p in (psutil.Process(server.process.pid), server.engine())))
        print("resident MB after each run:", [round(size / 1e6, 1) for size in memory])
        assert memory[-1] < memory[0] * 1.05
        assert server.metric("engine_restarts_total") == 0
        assert server.metric("num_preemptions_total")


def test_schemathesis(server, tmp_path, request):
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json", "--checks", checks]
    command += [
        "--seed",
        "0",
        "--phases",
        "fuzzing",
        "--max-examples",
        str(request.config.getoption("--fuzz-examples")),
    ]
    result = subprocess.run([*command, "--suppress-health-check", "all"], cwd=tmp_path, capture_output=True, text=True)
    print(result.stdout[-6000:])
    assert result.returncode == 0
    assert server.metric("engine_restarts_total") == 0
    assert "Traceback" not in server.log.read_text()
