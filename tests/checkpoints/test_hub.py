"""Tokens, revisions and gated models, against a stand-in for the Hub on loopback."""

import hashlib
import http.server
import json
import os
import pickle
import shutil
import subprocess
import sys
import threading

import pytest
import tiny_gguf
import tiny_models
from helpers import cli
from peft_adapters import save_adapter

from oddsmith import LLM, EngineArgs, InvalidRequestError
from oddsmith.data import EngineProcessorConfig

TOKEN = "hf_s3cret"
ADVICE = "Your request to access model org/gated is awaiting a review from the repo authors."
COMMITS = {"main": "a" * 40, "other": "b" * 40, "gguf": "c" * 40, "both": "d" * 40, "step1": "e" * 40}
COMMITS["adapter"] = "f" * 40  # Any part of a path chooses the commit, so this one is the repository org/adapter.


@pytest.fixture(scope="module")
def hub(tiny, tmp_path_factory):
    """As on the Hub, anyone may list a gated model's files, and reading them needs the token."""
    other = tmp_path_factory.mktemp("other")
    tiny_models.save_tokenizer(other, template="the other revision {{ messages[0].content }}")
    quantised = tmp_path_factory.mktemp("quantised")
    stored = tiny_gguf.convert(shutil.copytree(tiny, tmp_path_factory.mktemp("copy") / "tiny"))
    stored.write(quantised / "tiny-F32.gguf", split_max_tensors=12)
    stored.write(quantised / "tiny-Q4_K_M.gguf")
    stored.write(quantised / "tiny-Q8_0.gguf")
    shutil.copy(tiny / "config.json", quantised)
    folders = {COMMITS["main"]: tiny, COMMITS["other"]: other, COMMITS["gguf"]: quantised}
    folders[COMMITS["adapter"]] = save_adapter(tiny, tmp_path_factory.mktemp("adapter")).lora_path
    for revision in ("both", "step1"):
        copy = shutil.copytree(tiny, tmp_path_factory.mktemp(revision) / "tiny")
        folders[COMMITS[revision]] = tiny_models.add_pytorch_weights(copy, shards=2)
    (folders[COMMITS["step1"]] / "model.safetensors").unlink()

    class Handler(http.server.BaseHTTPRequestHandler):
        def answer(self):
            parts = self.path.partition("?")[0].split("/")
            commit = next((COMMITS.get(part, part) for part in parts if part in {*COMMITS, *folders}), COMMITS["main"])
            files = {file.name: file.read_bytes() for file in folders[commit].iterdir()}
            digests = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
            if "tree" in parts:
                tree = [{"type": "file", "path": n, "size": len(files[n]), "oid": digests[n]} for n in files]
                return 200, {}, json.dumps(tree).encode()
            if "api" in parts:
                about = {"id": "org/gated", "sha": commit, "siblings": [{"rfilename": name} for name in files]}
                return 200, {}, json.dumps(about).encode()
            if self.headers["Authorization"] != f"Bearer {TOKEN}":
                return 403, {"X-Error-Code": "GatedRepo", "X-Error-Message": ADVICE}, b""
            return 200, {"X-Repo-Commit": commit, "ETag": digests[parts[-1]]}, files[parts[-1]]

        def do_GET(self):
            status, headers, body = self.answer()
            self.send_response(status)
            for name, value in {**headers, "Content-Length": len(body)}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def on_the_hub(hub, tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING"))]:
        monkeypatch.delenv(name)
    for name, value in {"HF_ENDPOINT": hub, "HF_HOME": tmp_path / "cache", "HF_HUB_DISABLE_TELEMETRY": 1}.items():
        monkeypatch.setenv(name, str(value))


@pytest.mark.usefixtures("on_the_hub")
def test_a_gated_model_keeps_the_hubs_advice():
    (line,) = cli("generate", "org/gated", "Hi", status=1).splitlines()
    assert ADVICE in line
    assert "hf_token" in line


@pytest.mark.usefixtures("on_the_hub")
def test_a_token_a_tokenizer_revision_and_an_adapter():
    script = f"""
import oddsmith
llm = oddsmith.LLM("org/gated", hf_token={TOKEN!r}, tokenizer_revision="other", lora="org/adapter")
print(llm.chat([{{"role": "user", "content": "Hi"}}])[0].prompt, llm._engine.config, llm.fingerprint)
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed.startswith("the other revision")
    assert "-lora" in printed.split()[-1]
    assert TOKEN not in printed


@pytest.mark.usefixtures("on_the_hub")
def test_only_the_chosen_gguf_is_fetched(tmp_path, monkeypatch):
    def load(*names):
        script = f"""
import sys, oddsmith
for name in sys.argv[1:]:
    try:
        print(oddsmith.LLM(name, revision="gguf", hf_token={TOKEN!r})._engine.config.model_name)
    except oddsmith.ModelLoadError as error:
        print(error)
"""
        return subprocess.check_output([sys.executable, "-c", script, *names], text=True).splitlines()

    chosen = ["org/gated:f32", "org/gated/tiny-Q8_0.gguf"]
    *loaded, unknown, untagged = load(*chosen, "org/gated:Q2_K", "org/gated")
    assert loaded == chosen
    assert unknown.endswith("F32, Q4_K_M, Q8_0.")
    assert untagged.startswith("org/gated has several")
    fetched = sorted(file.name for file in tmp_path.rglob("*.gguf"))
    assert fetched == ["tiny-F32-00001-of-00002.gguf", "tiny-F32-00002-of-00002.gguf", "tiny-Q8_0.gguf"]
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    *loaded, absent = load(*chosen, "org/gated:Q4_K_M")
    assert loaded == chosen
    assert absent.startswith("Could not fetch tiny-Q4_K_M.gguf")


@pytest.mark.usefixtures("on_the_hub")
@pytest.mark.parametrize(("revision", "expected"), [("both", [".safetensors"]), ("step1", [".bin", ".bin"])])
def test_only_one_kind_of_weights_is_fetched(tmp_path, monkeypatch, revision, expected):
    line = ["generate", "org/gated", "The", "--choice", " cat", "--revision", revision, "--hf-token", TOKEN]
    assert cli(*line) == "The cat\n"
    assert [file.suffix for file in tmp_path.rglob("*") if file.suffix in (".safetensors", ".bin")] == expected
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert cli(*line) == "The cat\n"


def test_workers_get_the_token_and_nothing_shows_it():
    config = EngineProcessorConfig(model_source="M", engine_kwargs={"hf_token": TOKEN})
    args = EngineArgs("M", **pickle.loads(pickle.dumps(config)).engine_kwargs)
    assert args.hf_token.revealed == TOKEN
    assert TOKEN not in f"{config!r} {config.model_dump()} {args!r} {vars(args)}"
    with pytest.raises(InvalidRequestError, match="hf_token") as caught:
        LLM("M", hf_token=f"{TOKEN}\n")
    assert TOKEN not in str(caught.value)


def test_a_job_writes_the_token_nowhere(tiny, tmp_path, monkeypatch):
    from oddsmith.cli import app
    from oddsmith.data.journal import Journal

    def interrupt(*arguments):
        raise KeyboardInterrupt

    def written():
        return {file.name: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}

    (tmp_path / "in.txt").write_text("The cat\n")
    line = ["batch", str(tiny), str(tmp_path / "in.txt"), str(tmp_path / "out.jsonl"), "--hf-token"]
    with monkeypatch.context() as patch:
        patch.setattr(Journal, "publish", interrupt)
        app([*line, TOKEN], standalone_mode=False)
    stopped = written()
    app([*line, f"{TOKEN}2"], standalone_mode=False)  # It resumes with another token.
    assert "job.json" in stopped
    assert "out.jsonl.meta.json" in written()
    assert not any(TOKEN.encode() in content for content in [*stopped.values(), *written().values()])
