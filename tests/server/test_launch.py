"""One server, started by a line that was written for vLLM."""

import json
import ssl
import subprocess

import httpx
import openai
import pytest
from serving import HELLO, launched

KEYS = ["first-s3cret", "second-s3cret"]


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-keyout", "key.pem", "-out", "cert.pem"], cwd=folder, check=True)
    return folder / "cert.pem", folder / "key.pem"


@pytest.fixture(scope="module")
def pasted(tiny, certificate, tmp_path_factory):
    certfile, keyfile = certificate
    config = tmp_path_factory.mktemp("config") / "vllm.yaml"
    config.write_text(
        "port: 0\nmax-model-len: 100\nchat_template: '{{ mood }} {{ messages[0].content }}'\n"
        "default-chat-template-kwargs:\n  mood: calm\n"
    )
    line = f"""--model {tiny} --config {config} -tp 1 --max_model_len 0.4k --kv-cache-memory-bytes=1G
        --served-model-name org/a b --api-key {" ".join(KEYS)} --root-path /llm --uvicorn-log-level warning
        --ssl-certfile {certfile} --ssl-keyfile {keyfile} --ssl-ca-certs {certfile} --ssl-cert-reqs 2
        --hf-token hf_s3cret --load-format auto --swap-space 4 --disable-log-requests --enable-log-requests
        --max-tokenize-tokens 50"""
    context = ssl.create_default_context(cafile=certfile)
    context.load_cert_chain(certfile, keyfile)
    with launched("oddsmith.entrypoints.openai.api_server", *line.split(), verify=context) as server:
        server.http.headers["Authorization"] = f"Bearer {KEYS[1]}"
        yield server


def test_each_served_name_has_a_card(pasted):
    cards = pasted.http.get("/v1/models").json()["data"]
    assert [(card["id"], card["max_model_len"]) for card in cards] == [("org/a", 400), ("b", 400)]
    assert [pasted.http.get(f"/v1/models/{name}").json() for name in ("org/a", "b")] == cards


def test_the_openai_client_retrieves_a_model(server):
    assert server.openai.models.retrieve("m").id == "m"
    with pytest.raises(openai.NotFoundError, match="'other' is not served"):
        server.openai.models.retrieve("other")


def test_tokenizer_class(server, tiny):
    expected = json.loads((tiny / "tokenizer_config.json").read_text())["tokenizer_class"]
    assert server.http.get("/tokenizer_info").json()["tokenizer_class"] == expected


@pytest.mark.parametrize("prefix", ["", "/llm"])
def test_a_proxy_may_strip_the_root_path_or_not(pasted, prefix):
    paths = [prefix + path for path in ("/health", "/", "/v1/models", "/v1/models/health")]
    assert [pasted.http.get(path, headers={"Authorization": ""}).status_code for path in paths] == [200, 200, 401, 401]
    assert pasted.http.get(f"{prefix}/v1/models").status_code == 200
    assert pasted.http.get(f"{prefix}/openapi.json").json()["servers"] == [{"url": "/llm"}]


def test_a_client_needs_its_certificate(pasted, certificate):
    with pytest.raises(httpx.TransportError):
        httpx.get(f"{pasted.url}/health", verify=ssl.create_default_context(cafile=certificate[0]), trust_env=False)


@pytest.mark.parametrize(("variables", "expected"), [(None, "calm Hello"), ({"mood": "wild"}, "wild Hello")])
def test_a_request_outranks_the_default_template_variables(pasted, variables, expected):
    fields = {"messages": HELLO, "chat_template_kwargs": variables}
    tokens = pasted.post("/tokenize", **fields)["tokens"]
    assert pasted.post("/detokenize", tokens=tokens)["prompt"] == expected
    reply = pasted.post("/v1/chat/completions", max_tokens=1, return_token_ids=True, **fields)
    assert reply["prompt_token_ids"] == tokens


def test_max_tokenize_tokens(pasted):
    assert pasted.post("/tokenize", prompt="1" * 50)["count"] == 50
    assert "--max-tokenize-tokens" in pasted.post("/tokenize", 400, prompt="1" * 51)["error"]["message"]


def test_the_log(pasted):
    pasted.post("/v1/completions")
    log = pasted.log.read_text()
    assert "swap_space has no effect" in log
    assert "The cat" in log
    assert "HTTP/1.1" not in log  # uvicorn's lines are below its level.
    assert "s3cret" not in log
