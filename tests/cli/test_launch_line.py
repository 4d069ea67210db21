"""vLLM's options, on a command line and as keywords."""

import random
import shlex

import pytest
import typer.main
from helpers import cli, first

from oddsmith import LLM, AsyncEngineArgs, EngineArgs, InvalidRequestError
from oddsmith.base import vllm_options
from oddsmith.base.options import changed, declared
from oddsmith.cli import app
from oddsmith.data import EngineProcessorConfig
from oddsmith.server import run

COMMAND = typer.main.get_command(app)


@pytest.fixture
def parsed(monkeypatch, tmp_path):
    """Gives the model, and the options that a line for `oddsmith serve` sets."""
    monkeypatch.chdir(tmp_path)

    def parse(line, config=""):
        served = []
        (tmp_path / "c.yaml").write_text(config)
        monkeypatch.setattr(run, "serve", lambda *given: served.extend(given))
        COMMAND.main(["serve", *shlex.split(line)], standalone_mode=False)
        args, settings = served
        return args.model, {name: value for name, value in (changed(args) | changed(settings)).items() if value != []}

    return parse


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--model M", {}),
        ("M -tp 1 -pp=1 -dp 1 -O3 -cc.mode 0 --cudagraph-capture-sizes 1 2 --hf-token", {}),
        ("--disable-log-requests M --no-enable-lora --task generate --speculative-config null", {}),
        ("M --swap-space 4 --cpu-offload-gb 0 --enable-chunked-prefill --tokenizer-mode auto", {}),
        ("M --enable-auto-tool-choice --tool-call-parser hermes", {"tool_call_parser": "hermes"}),
        ("M --max-model-len auto", {}),
        ("M --max-model-len -1", {}),
        ("M --max_model_len=4k --max-num-batched-tokens 4K", {"max_model_len": 4000, "max_num_batched_tokens": 4096}),
        ("M --max-model-len 32.3k --max-body-bytes 1G", {"max_model_len": 32300, "max_body_bytes": 2**30}),
        ("M --gpu-memory-util 0.5 -q int8", {"gpu_memory_utilization": 0.5, "quantization": "int8"}),
        ("M --served-model-name a_1 b --seed -1", {"served_model_name": ["a_1", "b"], "seed": -1}),
        ("--served-model-name a M", {"served_model_name": ["a"]}),
        ("M --enforce-eager --no-enforce-eager --enforce_eager", {"enforce_eager": True}),
        ("M --chat-template '--a_b {{ c }}'", {"chat_template": "--a_b {{ c }}"}),
        ("M --hf-overrides.a_b.c 2 --hf_overrides.d=e", {"hf_overrides": {"a_b": {"c": 2}, "d": "e"}}),
    ],
)
def test_lines(parsed, line, expected):
    assert parsed(line) == ("M", expected)


def test_the_line_outranks_its_config_file(parsed):
    config = "model: F\nport: 1\nserved_model_name: [a, b]\nenable-prefix-caching: false\nenable-lora: false\n"
    from_file = {"port": 1, "served_model_name": ["a", "b"], "enable_prefix_caching": False}
    assert parsed("--config c.yaml", config) == ("F", from_file)
    line = "M --port 2 --served-model-name c --enable-prefix-caching --config c.yaml"
    assert parsed(line, config) == ("M", {"port": 2, "served_model_name": ["c"]})


@pytest.mark.parametrize("seed", range(20))
def test_spelling_order_and_place_change_nothing(parsed, seed):
    rng, expected = random.Random(seed), {"port": 5, "max_num_seqs": 2048, "root_path": "/a_b", "enforce_eager": True}
    given = {**expected, "max_num_seqs": rng.choice([2048, "2K"]), "load_format": "auto", "async_scheduling": True}
    words, config = [rng.choice(["M", "--model M", "--model=M"]), "--config c.yaml"], ""
    for name, value in given.items():
        name = name.replace("_", rng.choice("_-"))
        if rng.random() < 0.3:
            config += f"{name}: {value}\n"
        else:
            words.append(f"--{name}" if value is True else f"--{name}{rng.choice(' =')}{value}")
    rng.shuffle(words)
    assert parsed(" ".join(words), config) == ("M", expected)


@pytest.mark.parametrize(
    ("line", "config", "message"),
    [
        ("--lora-modules sql", "", "NAME=PATH"),
        ("-dp 2", "", "--data-parallel-size is not supported, except as 1. Run one engine"),
        ("--speculative-model s3cret", "", "Set speculative_config"),
        ("--tool-call-parser none_such", "", "tool_call_parser must be one of gemma4, "),
        ("--max-num-seqs auto", "", "max_num_seqs must be an integer"),
        ("--ssl-keyfile k.pem", "", "needs --ssl-certfile"),
        ("--api-key 's3cret\n'", "", "api_key must be"),
        ("--config none.yaml", "", "Could not read none.yaml"),
        ("--config c.yaml", "port: 1\napi-key: s3cret: x", r"not valid YAML \(see line 2\)"),
        ("--config c.yaml", "prot: 1", "'prot', which is not an option"),
        ("--config c.yaml", "enforce-eager: 3", "must be true or false"),
        ("--config c.yaml", "- a", "an option on each line"),
    ],
)
def test_refused_lines(parsed, line, config, message):
    with pytest.raises(InvalidRequestError, match=message) as caught:
        parsed(f"M {line}", config)
    assert "s3cret" not in str(caught.value)


def test_a_missing_certificate_is_refused_before_the_model_is_read():
    assert "Could not set up HTTPS" in cli("serve", "./none", "--ssl-certfile", "none.pem", status=1)


def test_other_commands_read_flags_in_the_same_way(tiny):
    assert cli("generate", "--model", tiny, "--load_format", "auto", "The", "--choice", " cat") == "The cat\n"


def test_keywords_that_change_nothing(tiny, llm):
    harmless = {"load_format": "auto", "speculative_config": None, "enable_lora": False, "max_model_len": -1}
    other = LLM(tiny, compilation_config={"mode": 3}, **harmless)
    assert first(other, "The", seed=1) == first(llm, "The", seed=1)
    assert AsyncEngineArgs(model="M", **harmless) == EngineArgs("M")
    assert EngineProcessorConfig(model_source="M", engine_kwargs=harmless).engine_kwargs == {}


def test_a_misspelt_keyword():
    with pytest.raises(InvalidRequestError, match=r"'max_model_length'. Did you mean max_model_len\?"):
        LLM("M", max_model_length=5)


def test_no_option_in_the_table_is_passed_over_in_silence(parsed, caplog):
    assert all(option.no_effect == (name in vllm_options.table()) for name, option in declared(EngineArgs).items())
    for name, option in vllm_options.table().items():
        caplog.clear()
        assert EngineArgs("M", **{name: None}) == EngineArgs("M")
        if option.accepts is None:
            assert EngineArgs("M", **{name: 7}) == EngineArgs("M")
            assert [message.split()[0] for message in caplog.messages] == [name]
        else:
            with pytest.raises(InvalidRequestError, match=name):
                EngineArgs("M", **{name: 7})
