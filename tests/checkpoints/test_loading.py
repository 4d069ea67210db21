import json
import logging
import shutil
import subprocess
import sys

import huggingface_hub
import pytest
from helpers import first, ids, with_blocks

import oddsmith
from oddsmith import LLM, InvalidRequestError, ModelLoadError
from oddsmith.base import machine


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def assert_refused(model, message, **options):
    with pytest.raises((ModelLoadError, InvalidRequestError), match=message) as caught:
        LLM(model, **options)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": None}, "model_type = None.*gpt2, .*llama"),
        ({"model_type": "unheard_of"}, "Neither Oddsmith nor Transformers"),
        ({"model_type": "mamba"}, "does not support Transformers' attention interface"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "architectures"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_scaling"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "short_factor"),
        ({"rope_parameters": {"rope_type": "linear"}}, "factor = None"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"sliding_window": 8}, "sliding_window"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"hidden_act": "mish"}, "hidden_act"),
        ({"hidden_size": "60"}, "hidden_size"),
        ({"num_key_value_heads": 4}, "divisors"),
        ({"intermediate_size": 71}, r"shape \[70, 60\], but config.json calls for \[71, 60\]"),
        ({"num_hidden_layers": 3}, "lack layers.2"),
        ({"num_hidden_layers": 1}, "layers.1.*no place"),
        ({"hidden_size": 600_000, "intermediate_size": 10_000_000}, "TiB of memory.*smaller model"),
    ],
)
def test_configs_that_cannot_be_honoured(folder, change, message):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    assert_refused(folder, message)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
@pytest.mark.parametrize("share", [None, 0, 0.001, 0.99])
def test_missing_or_truncated_files(folder, name, share):
    content = (folder / name).read_bytes()
    (folder / name).unlink()
    if share is not None:
        (folder / name).write_bytes(content[: int(len(content) * share)])
    assert_refused(folder, name)


@pytest.mark.parametrize(("shard", "message"), [("part-2.safetensors", "part-2.* missing"), ("../x", "beside it")])
def test_bad_shard_index(folder, shard, message):
    (folder / "model.safetensors").rename(folder / "part-1.safetensors")
    index = {"weight_map": {"a": "part-1.safetensors", "b": shard}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert_refused(folder, message)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_by_an_editor(llm, folder, encoding):
    for file in [*folder.glob("*.json"), folder / "chat_template.jinja"]:
        file.write_text(file.read_text(), encoding=encoding, newline="\r\n")
    edited, messages = LLM(folder), [{"role": "user", "content": "Hi"}]
    assert first(edited, "Hello", seed=0) == first(llm, "Hello", seed=0)
    assert edited.get_tokenizer().apply_chat_template(messages) == llm.get_tokenizer().apply_chat_template(messages)


def test_unknown_models(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert_refused(tmp_path / "nothing", "is not a folder")
    assert_refused("nobody/nothing", "Could not fetch the model 'nobody/nothing'.*Check the name")
    assert_refused("not a name", "Could not fetch")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_model_len": 513}, "at most the model's 512"),
        ({"max_model_len": 512, "kv_cache_memory_bytes": 100_000}, "Raise kv_cache_memory_bytes"),
        ({"kv_cache_memory_bytes": 2**60}, "left beside the weights"),
        ({"num_threads": 0}, "num_threads"),
        ({"max_num_seqs": 1.5}, "max_num_seqs"),
        ({"quantization": "awq"}, "quantization"),
        ({"quantization": "int8", "backend": "torch"}, "for the native kernels"),
        ({"device": "cuda:99"}, "PyTorch can use here"),
        ({"device": "cuda", "backend": "native"}, "device must be cpu"),
        ({"model_impl": "transformers", "backend": "native"}, "backend must be torch"),
        ({"kv_cache_dtype": "fp8"}, "kv_cache_dtype"),
        ({"revision": "v1"}, "is a folder"),
        ({"chat_template": "missing.jinja"}, "chat_template"),
        ({"chat_template": "{% if %}"}, "not valid Jinja"),
        ({"generation_config": "nowhere"}, "generation_config"),
        ({"override_generation_config": {"temperature": -1}}, "temperature"),
        ({"logits_processors": ["no_such_module:Plugin"]}, "no_such_module"),
    ],
)
def test_bad_options(tiny, options, message):
    assert_refused(tiny, message, **options)


def test_options_of_vllm_are_logged_and_unknown_ones_refused(tiny, caplog):
    with caplog.at_level(logging.WARNING, "oddsmith"):
        LLM(tiny, swap_space=4, gpu_memory_utilization=0.9, dtype="bfloat16")
    assert sorted(line.split()[0] for line in caplog.messages) == ["dtype", "gpu_memory_utilization", "swap_space"]
    with pytest.raises(TypeError, match="max_model_length"):
        LLM(tiny, max_model_length=5)


def test_a_small_cache_shortens_the_context_and_says_so(llm, caplog):
    small = with_blocks(llm, 3)
    assert "max_model_len is 48" in caplog.text
    cut = first(small, ids(40), max_tokens=None, ignore_eos=True)
    assert (cut.finish_reason, "max_model_len=48" in cut.stop_reason) == ("error", True)
    assert first(small, ids(40), max_tokens=None, forced_token_ids=[5, 1]).finish_reason == "stop"


def test_generation_config(folder, tiny):
    extra_eos = first(LLM(folder), "Hello", temperature=0).token_ids[3]
    values = {"temperature": 0, "max_new_tokens": 9, "eos_token_id": [1, extra_eos]}
    (folder / "generation_config.json").write_text(json.dumps(values))
    output = LLM(folder).generate("Hello", use_tqdm=False)[0].outputs[0]
    assert (len(output.token_ids), output.finish_reason, output.stop_reason) == (4, "stop", extra_eos)
    assert LLM(folder, generation_config="vllm").get_default_sampling_params() == oddsmith.SamplingParams()
    borrowed = LLM(tiny, generation_config=folder, override_generation_config={"top_k": 3})
    assert borrowed.get_default_sampling_params() == oddsmith.SamplingParams(temperature=0, max_tokens=9, top_k=3)


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/a/b",
            {
                "a/cpu.max": "50000 100000",
                "a/b/cpu.max": "max 100000",
                "a/memory.max": "5000",
                "a/memory.stat": "anon 1000",
            },
        ),
        (
            "3:cpu,cpuacct:/a\n2:memory:/",
            {
                "cpu,cpuacct/a/cpu.cfs_quota_us": "100000",
                "cpu,cpuacct/a/cpu.cfs_period_us": "100000",
                "memory/memory.limit_in_bytes": "5000",
                "memory/memory.stat": "cache 7\ntotal_rss 1000",
            },
        ),
    ],
)
def test_container_limits(tmp_path, monkeypatch, membership, files):
    for name, content in {"self": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    monkeypatch.setattr(machine, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(machine, "_CGROUP_MEMBERSHIP", tmp_path / "self")
    assert (machine.usable_cores(), machine.available_memory()) == (1, 4000)


def test_public_names():
    assert {*oddsmith.sampling_params.__all__, *oddsmith.outputs.__all__} < set(oddsmith.__all__)
    assert all(getattr(oddsmith, name) for name in oddsmith.__all__)


def test_imports_stay_light(tiny):
    script = f"""
import sys, oddsmith, oddsmith.cli
assert "numpy" not in sys.modules
oddsmith.LLM({str(tiny)!r}).generate("Hello")
print(sorted({{"torch", "transformers", "llguidance", "jinja2", "huggingface_hub"}} & sys.modules.keys()))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
