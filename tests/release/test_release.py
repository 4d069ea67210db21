"""What each release offered and wrote still works. A folder beside this file holds each release's record."""

import dataclasses
import inspect
import json
import pkgutil
import re
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet
import pytest
import typer.main
from helpers import cli
from jobs import read_everywhere

from oddsmith.backends.choice import ARITHMETIC_VERSION
from oddsmith.cli import app
from oddsmith.data import read_provenance
from oddsmith.data.journal import Journal

RELEASE = Path(__file__).with_name("6abbc98")
SURFACE = (RELEASE / "surface.txt").read_text().splitlines()
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GENERATE = ["--seed", 1, "--max-tokens", 8, "--logprobs", 2]


def resolve(path):
    """A field of a dataclass counts even if it has no default, and so no class attribute."""
    owner, _, name = path.rpartition(".")
    parent = pkgutil.resolve_name(owner)
    if dataclasses.is_dataclass(parent) and name in {field.name for field in dataclasses.fields(parent)}:
        return name
    return getattr(parent, name)


def offers(line):
    path, argument, position = re.fullmatch(r"([\w.]+)(?:\((\w+)(?:=| at (\d+))\))?", line).groups()
    found = resolve(path)
    if argument is None:
        return True
    parameters = inspect.signature(found).parameters
    if position is None:
        return argument in parameters and parameters[argument].kind is not inspect.Parameter.POSITIONAL_ONLY
    positional = [name for name, parameter in parameters.items() if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD]
    return positional[int(position) : int(position) + 1] == [argument]


def test_names_and_arguments():
    # How an enum class is called is Python's own affair, and differs between its versions.
    lines = [line for line in SURFACE if line.startswith("oddsmith.") and "RequestOutputKind(" not in line]
    assert len(lines) > 600
    assert [line for line in lines if not offers(line)] == []


@pytest.mark.parametrize(
    "path",
    [
        "oddsmith.sampling_params:SamplingParams",
        "oddsmith.sampling_params:BeamSearchParams",
        "oddsmith.sampling_params:StructuredOutputsParams",
        "oddsmith.sampling_params:GuidedDecodingParams",
        "oddsmith.sampling_params:RequestOutputKind",
        "oddsmith.outputs:RequestOutput",
        "oddsmith.outputs:Logprob",
        "oddsmith.errors:InvalidRequestError",
        "oddsmith.config:EngineArgs",
        "oddsmith.llm:LLM",
        "oddsmith.async_llm:AsyncLLM",
        "oddsmith.plugins:DryPenalty",
        "oddsmith.evaluation:OddsmithLM",
    ],
)
def test_import_paths(path):
    assert pkgutil.resolve_name(path).__name__ == path.partition(":")[2]


def test_commands_and_flags():
    offered = set()
    for name, command in typer.main.get_command(app).commands.items():
        flags = [flag for parameter in command.params for flag in (*parameter.opts, *parameter.secondary_opts)]
        offered |= {f"oddsmith {name}", *(f"oddsmith {name} {flag}" for flag in flags)}
    assert {line for line in SURFACE if line.startswith("oddsmith ")} - offered == set()


def test_routes_and_fields(server):
    document, offered = server.http.get("/openapi.json").json(), set()
    for path, methods in document["paths"].items():
        for method, route in methods.items():
            offered.add(f"{method.upper()} {path}")
            if body := route.get("requestBody"):
                name = body["content"]["application/json"]["schema"]["$ref"].rpartition("/")[2]
                offered |= {f"POST {path} {field}" for field in document["components"]["schemas"][name]["properties"]}
    assert {line for line in SURFACE if line.startswith(("GET ", "POST "))} - offered == set()


def test_stored_outputs_open_whole():
    prompts = [json.loads(line)["prompt"] for line in (RELEASE / "rows.jsonl").read_text().splitlines()]
    generated = read_everywhere(RELEASE / "generated.parquet")
    scored = [json.loads(line) for line in (RELEASE / "scored.jsonl").read_text().splitlines()]
    assert [row["prompt"] for row in generated] == [row["prompt"] for row in scored] == prompts
    for file, task in [("generated.parquet", "generate"), ("scored.jsonl", "score")]:
        source = read_provenance(RELEASE / file)
        assert (source["schema_version"], source["task"], source["model"]) == (1, task, MODEL)


@pytest.mark.real
def test_the_stopped_job_resumes_and_keeps_its_rows(tmp_path):
    folder = shutil.copytree(RELEASE / "stopped.parquet.partial", tmp_path / "stopped.parquet.partial")
    with (folder / "blocks").open("a+b") as blocks:
        journal = Journal(folder, blocks, json.loads((folder / "job.json").read_text())["settings"], overwrite=False)
        held = [row for payload in journal.payloads() for row in pa.ipc.open_stream(payload).read_all().to_pylist()]
    cli("batch", MODEL, RELEASE / "rows.jsonl", tmp_path / "stopped.parquet", *GENERATE)

    resumed, released = (
        pyarrow.parquet.read_table(path) for path in (folder.with_suffix(""), RELEASE / "generated.parquet")
    )
    assert 0 < len(held) < len(resumed)
    assert resumed.to_pylist()[: len(held)] == held
    assert [resumed.schema.field(field.name) for field in released.schema] == list(released.schema)
    for column in ("id", "seed", "params", "generated_tokens"):
        assert resumed[column] == released[column]
    source = read_provenance(tmp_path / "stopped.parquet")
    (later,) = source["also_run_on"]
    assert (source["arithmetic_version"], later["arithmetic_version"]) == (1, ARITHMETIC_VERSION)
    assert later["first_request_id"] == len(held)
