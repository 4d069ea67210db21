"""Adapters through the server, jobs and the command line, against the offline engine."""

import asyncio
import json
import shutil
from dataclasses import asdict

import pytest
from faults import Faults
from helpers import cli
from jobs import ERROR, run_job, write_jsonl
from peft_adapters import save_adapter
from serving import HELLO, serving, wait_for

from oddsmith import LLM, AsyncLLM, SamplingParams
from oddsmith.data import read_provenance

GREEDY = {"temperature": 0, "max_tokens": 4, "logprobs": 0}


@pytest.fixture(scope="module")
def folder(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    for seed, name in enumerate("abc"):
        save_adapter(tiny, folder / name, seed)
    return folder


@pytest.fixture(scope="module")
def expected(tiny, folder):
    llm = LLM(tiny, lora_modules={name: folder / name for name in "abc"})

    def logprobs(name):
        (output,) = llm.generate("The cat", SamplingParams(**GREEDY), lora_request=name, use_tqdm=False)
        return output.outputs[0].logprobs.arrays.chosen.tolist()

    return {name: logprobs(name) for name in (None, *"abc")}


@pytest.fixture(scope="module")
def fixed(tiny, folder):
    """Always under the adapter a. It has the server's plugin, which a fingerprint covers."""
    return LLM(tiny, lora=folder / "a", logits_processors=[Faults])


@pytest.fixture(scope="module")
def served(tiny, folder):
    modules = ["--lora-modules", f"a={folder}/a", json.dumps({"name": "b", "path": str(folder / "b")})]
    admin = ["--enable-admin-routes", "--admin-folder", folder, "--api-key", "none"]
    with serving(tiny, *modules, "--max-loras", 2, "--max-cpu-loras", 1, *admin) as server:
        server.http.headers["Authorization"] = "Bearer none"
        yield server


def logprobs_of(server, model):
    return server.openai.completions.create(model=model, prompt="The cat", **GREEDY).choices[0].logprobs.token_logprobs


def test_a_requests_model_names_its_adapter(served, expected, fixed):
    for name in ("a", "a", "b", "m", "a"):
        assert logprobs_of(served, name) == pytest.approx(expected.get(name, expected[None]), rel=1e-7)
    assert [(model.id, model.parent) for model in served.openai.models.list()] == [("m", None), ("a", "m"), ("b", "m")]
    assert served.post("/v1/completions", model="a")["system_fingerprint"] == fixed.fingerprint
    served.post("/v1/completions", 404, model="c")


def test_every_route_that_runs_the_model_runs_the_adapter(served):
    bodies = {
        "/v1/completions": {"prompt": "The cat", "seed": 0, **GREEDY},
        "/v1/chat/completions": {"messages": HELLO, **GREEDY, "logprobs": True},
        "/v1/responses": {"input": "Hello", "temperature": 0, "max_output_tokens": 4, "top_logprobs": 1},
        "/v1/decisions": {"input": "Hello", "questions": [{"type": "predicate", "instructions": "Is it?"}]},
        "/v1/loglikelihood": {"requests": [{"context": "The", "continuation": " cat"}]},
        "/v1/surprisal": {"texts": "The cat"},
        "/v1/embeddings": {"input": "The cat"},
    }
    paths = served.http.get("/openapi.json").json()["paths"]
    posted = {path for path in paths if path.startswith("/v1/") and "post" in paths[path]}
    assert bodies.keys() >= {path for path in posted if not path.endswith("_lora_adapter")}

    def numbers(response):
        return json.dumps(
            next(response[name] for name in ("choices", "logprobs", "answers", "data") if name in response)
        )

    for route, body in bodies.items():
        base, a, b, again = (served.post(route, model=name, **body) for name in "maba")
        assert len({numbers(base), numbers(a), numbers(b)}) == 3, route
        assert (numbers(again), a["model"]) == (numbers(a), "a")
        assert a["system_fingerprint"] == served.post("/v1/completions", model="a")["system_fingerprint"]
        served.post(route, 404, model="c", **body)


def test_loading_and_unloading(served, expected, folder):
    def post(route, status, **body):
        response = served.http.post(f"/v1/{route}_lora_adapter", json=body)
        assert response.status_code == status, response.text
        return response.text

    shutil.copytree(folder / "c", folder / "passing")
    assert post("load", 200, lora_name="new", lora_path="passing") == "Loaded the adapter 'new'."
    shutil.rmtree(folder / "passing")
    served.engine().kill()
    wait_for(lambda: served.metric("engine_restarts_total"))
    assert logprobs_of(served, "new") == pytest.approx(expected["c"], rel=1e-7)

    assert "load_inplace" in post("load", 400, lora_name="new", lora_path="a")
    assert "not an adapter" in post("load", 400, lora_name="new", lora_path=".", load_inplace=True)
    post("load", 400, lora_name="m", lora_path="a")
    post("load", 403, lora_name="other", lora_path="..")
    post("load", 200, lora_name="new", lora_path="a", load_inplace=True)
    assert logprobs_of(served, "new") == pytest.approx(expected["a"], rel=1e-7)
    post("unload", 200, lora_name="new")
    post("unload", 404, lora_name="new")
    served.post("/v1/completions", 404, model="new")


def test_a_rows_model_names_its_adapter(tiny, folder, expected, tmp_path):
    def run(models, **engine):
        source = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "The cat", "model": model} for model in models])
        return run_job(tiny, source, sampling=GREEDY, engine=engine)

    def totals(*names):
        return pytest.approx([sum(expected[name]) for name in names], rel=1e-6)

    *rows, unknown = run(["a", None, str(tiny), "b"], lora_modules={"a": folder / "a"})
    assert [row["cumulative_logprob"] for row in rows] == totals("a", None, None)
    assert "No adapter is named 'b'" in unknown[ERROR]
    assert list(read_provenance(tmp_path / "out.parquet")["adapters"]) == ["a"]
    assert [row["cumulative_logprob"] for row in run([str(folder / "b")], enable_lora=True)] == totals("b")
    assert [row["cumulative_logprob"] for row in run(["any text"])] == totals(None)


def test_words_and_labels_are_scored_under_the_named_adapter(served, fixed, tiny, folder, tmp_path):
    (words,), (labels,) = fixed.surprisal("The cat"), fixed.classify("The cat", [" sat", " ran"])
    response = served.post("/v1/surprisal", model="a", texts="The cat")
    assert response["data"][0]["units"] == list(map(asdict, words))
    assert response["system_fingerprint"] == fixed.fingerprint

    def row(task, **recipe):
        source = write_jsonl(tmp_path / "rows.jsonl", [{"text": "The cat", "model": "a"}])
        return run_job(tiny, source, task, engine={"lora_modules": {"a": folder / "a"}}, **recipe)[-1]

    assert row("surprisal")["logprob"] == words[-1].logprob
    assert row("classify", labels=[" sat", " ran"])["total_probability"] == labels.total_probability
    for recipe in ({}, {"column": "text"}, {"template": "{text}"}):
        assert row("score", **recipe)["cumulative_logprob"] == fixed.perplexity("The cat")[0].logprob


def test_embeddings_are_made_under_the_named_adapter(served, llm, fixed, tiny, folder, tmp_path):
    def embedding(llm):
        return llm.embed("The cat", use_tqdm=False)[0].outputs.embedding

    response = served.post("/v1/embeddings", model="a", input="The cat")
    assert response["data"][0]["embedding"] == embedding(fixed) != embedding(llm)
    assert response["system_fingerprint"] == fixed.fingerprint

    modules = {"lora_modules": {"a": folder / "a"}}
    source = write_jsonl(tmp_path / "rows.jsonl", [{"text": "The cat", "model": model} for model in ("a", None)])
    rows = run_job(tiny, source, "embed", engine=modules)
    assert [row["embeddings"] for row in rows] == [embedding(fixed), embedding(llm)]

    engine = AsyncLLM(tiny, **modules)
    try:
        assert asyncio.run(engine.embed("The cat", lora_request="a")).outputs.embedding == embedding(fixed)
    finally:
        engine.shutdown()


def test_compare_shows_what_an_adapter_changed(tiny, folder):
    def mean_kl(*flags):
        return json.loads(cli("compare", tiny, tiny, "--input", "-", "--json", *flags, stdin=b"The cat sat."))[
            "mean_kl"
        ]

    assert mean_kl("-b", f"lora={folder}/a") > 0.01
