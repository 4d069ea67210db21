import json
import signal
import subprocess

import pytest
from helpers import COMMAND, cli, first

import oddsmith


def test_version():
    assert cli("--version") == f"oddsmith {oddsmith.__version__}\n"


def test_generate_prints_the_text_then_its_logprobs(llm, tiny):
    constraint = oddsmith.StructuredOutputsParams(regex="[a-z]+")
    expected = first(llm, "The", seed=1, max_tokens=4, logprobs=2, structured_outputs=constraint)
    flags = ["--seed", 1, "--max-tokens", 4, "--logprobs", 2, "--regex", "[a-z]+"]
    text, _, header, *rows = cli("generate", tiny, "The", *flags).splitlines()
    assert (text, header.split()[:2]) == ("The" + expected.text, ["token", "logprob"])
    assert [row.split()[1] for row in rows] == [f"{value:.4f}" for value in expected.logprobs.arrays.chosen]


def test_json_is_strict_and_exact(llm, tiny):
    options = {"top_k": 1, "logprobs": 4, "prompt_logprobs": 0, "logprobs_mode": "processed_logprobs", "max_tokens": 3}
    line = cli("generate", tiny, "--json", "--params", json.dumps(options), stdin=b"The cat\n")
    result, expected = json.loads(line, parse_constant=pytest.fail), first(llm, "The cat", **options)
    (output,) = result["outputs"]
    assert (result["prompt"], result["prompt_logprobs"][0]) == ("The cat", None)
    assert (output["text"], output["token_ids"]) == (expected.text, expected.token_ids)
    assert [entry["logprob"] for entry in output["logprobs"][0].values()] == [0, -9999, -9999, -9999]


def test_chat_remembers_the_conversation(tiny):
    lines = cli("chat", tiny, "--json", "--system", "Be brief", "--choice", "ok", stdin=b"one\ntwo\n/clear\nthree\n")
    prompts = [json.loads(line)["prompt"] for line in lines.splitlines()]
    assert prompts[1] == prompts[0] + "ok</s>\n[user] two</s>\n[assistant] "
    assert prompts[2] == prompts[0].replace("one", "three")
    assert cli("chat", tiny, "Hi", "--choice", "ok") == "ok\n"


def test_score(llm, tiny, tmp_path):
    (tmp_path / "saved.txt").write_text("The cat\nsat", encoding="utf-16", newline="\r\n")
    typed, saved = map(
        json.loads, cli("score", tiny, "The cat\nsat", "--file", tmp_path / "saved.txt", "--json").splitlines()
    )
    assert typed["perplexity"] == saved["perplexity"] == llm.perplexity("The cat\nsat")[0].perplexity
    (expected,) = llm.loglikelihood([("The", " cat")])
    assert cli("score", tiny, " cat", "--context", "The").splitlines()[1].split()[0] == f"{expected.logprob:.4f}"


@pytest.mark.parametrize("form", [["--logprobs", 20], ["--json"], ["--n", 2]])
def test_control_codes_never_reach_the_terminal(tiny, form):
    printed = cli("generate", tiny, "\x1b[2J", "--choice", "\x1b]0;[bold]\x9b\r", *form)
    assert "[bold]" in printed
    assert not set(printed) & set("\x1b\x9b\r")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([""], "The prompt is empty"),
        (["word " * 600], "max_model_len=512"),
        (["Hi", "--temperature", "nan"], "temperature must be"),
        (["Hi", "--logprobs", 21], "max_logprobs"),
        (["Hi", "--params", '{"tempo": 1}'], "tempo"),
        (["Hi", "--json-schema", "missing.json"], "Could not read missing.json"),
    ],
)
def test_errors_are_one_line(tiny, arguments, message):
    (line,) = cli("generate", tiny, *arguments, status=1).splitlines()
    assert line.startswith("error: ")
    assert message in line


@pytest.mark.parametrize("ending", ["Ctrl-C", "closed pipe"])
def test_an_early_end_prints_no_traceback(tiny, ending):
    arguments = ["generate", str(tiny), *["Hi"] * 5000, "--ignore-eos"]
    with subprocess.Popen([*COMMAND, *arguments], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.read(1)
        if ending == "Ctrl-C":
            process.send_signal(signal.SIGINT)
        else:
            process.stdout.close()
        errors = process.stderr.read()
    assert process.returncode == (130 if ending == "Ctrl-C" else 1)
    assert all(line.startswith(b"[") for line in errors.split(b"\n") if line)
