"""GGUF files: finding them, what they say about generating, and refusing those that are damaged or not understood."""

import hashlib
import json
import logging
import os
import pickle
import random
import shutil
import struct
import subprocess
import sys

import gguf
import numpy as np
import pytest
import serving
from helpers import cli, essence, first, ids, run
from tiny_gguf import Type, convert
from tiny_models import EOS, save_family, save_gpt2, save_tokenizer

from oddsmith import LLM, EngineArgs, InvalidRequestError, ModelLoadError, SamplingParams
from oddsmith.checkpoints.finding import find_model
from oddsmith.checkpoints.gguf import model as gguf_model
from oddsmith.checkpoints.gguf import tensor_types
from oddsmith.checkpoints.gguf.choice import choose_gguf
from oddsmith.data import read_provenance
from oddsmith.engine.startup import configure

HELLO = [{"role": "user", "content": "Hi"}]
SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save_family(tmp_path_factory.mktemp("original"), "llama", **SMALL)


@pytest.fixture(scope="module")
def stored(original):
    return convert(original, lambda name: Type.Q8_0 if "attn" in name else Type.Q4_0)


@pytest.fixture(scope="module")
def file(stored, tmp_path_factory):
    return stored.write(tmp_path_factory.mktemp("gguf") / "tiny-Q4_0.gguf")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


def result(model, **options):
    return essence(run(LLM(model, num_threads=1, **options), "The cat", seed=0, logprobs=2))


def assert_refused(model, message, **options):
    with pytest.raises((ModelLoadError, InvalidRequestError), match=message) as caught:
        LLM(model, num_threads=1, **options)
    assert "\n" not in str(caught.value)


def test_ways_to_name_a_file(file, stored, tmp_path):
    expected = result(file)
    assert result(file.parent) == result(f"{file.parent}:q4_0") == expected
    assert result(shutil.copy(file, tmp_path / "sha256-1234")) == expected
    (tmp_path / "Q4_0").mkdir()
    stored.write(tmp_path / "Q4_0/tiny-Q4_0.gguf", split_max_tensors=8, small_first_shard=True)
    shards = sorted(tmp_path.glob("*/*.gguf"))
    assert len(shards) == 4
    assert result(shards[0]) == result(shards[2]) == result(f"{tmp_path}:Q4_0") == expected


def test_a_folder_prefers_its_safetensors(original, file, tmp_path):
    folder = shutil.copytree(original, tmp_path / "both")
    shutil.copy(file, folder)
    assert not find_model(str(folder)).is_gguf
    assert find_model(f"{folder}:Q4_0").is_gguf
    (folder / "model.safetensors").unlink()
    assert find_model(str(folder)).is_gguf


def test_names_that_lead_nowhere(file, original):
    assert_refused("absent.gguf", "There is no file 'absent.gguf'")
    assert_refused(file.with_name("absent.gguf"), "There is no file")
    assert_refused(f"{original}:Q4_0", "has no GGUF files")
    assert_refused(original / "model.safetensors", "not a GGUF file")
    assert_refused(file, "is a file", revision="main")
    assert_refused(file, "auto or native for a GGUF file", model_impl="transformers")


NAMES = [f"Tiny-1.5B-{tag}.gguf" for tag in ("Q4_K_M", "UD-Q4_K_M", "UD-Q2_K", "Q2_K_L", "BF16", "IQ1_S-a", "IQ1_S-b")]
SHARDS = tuple(f"Q8_0/Tiny-1.5B-Q8_0-0000{number}-of-00002.gguf" for number in (1, 2))
REPOSITORY = [*NAMES, *SHARDS, "mmproj-F16.gguf", "Tiny-1.5B.imatrix.gguf", "README.md"]


@pytest.mark.parametrize(
    ("tag", "chosen"),
    [("q4_k_m", NAMES[:1]), ("UD-Q4_K_M", NAMES[1:2]), ("Q2_K", NAMES[2:3]), (NAMES[4], NAMES[4:5]), ("Q8_0", SHARDS)],
)
def test_a_tag_picks_one_model(tag, chosen):
    assert choose_gguf("org/tiny", REPOSITORY, tag) == tuple(chosen)


@pytest.mark.parametrize(
    ("tag", "message"),
    [
        (None, "several GGUF models. .*: Q8_0, BF16, IQ1_S-a, IQ1_S-b, Q2_K_L, Q4_K_M, UD-Q2_K, UD-Q4_K_M.$"),
        ("F16", "no GGUF model with the tag 'F16'.*Q8_0, BF16"),
        ("IQ1_S", "several .*: IQ1_S-a, IQ1_S-b.$"),
    ],
)
def test_other_tags_list_what_there_is(tag, message):
    with pytest.raises(ModelLoadError, match=message):
        choose_gguf("org/tiny", REPOSITORY, tag)


def test_shards_that_do_not_belong_together(stored, path):
    stored.write(path, split_max_tensors=8)
    one, two, three = sorted(path.parent.iterdir())
    assert_refused(shutil.copy(one, path), "split.count = 3.*shard 1 of 1")
    shutil.copy(two, three)
    assert_refused(one, "split.no = 1.*shard 3 of 3")
    three.unlink()
    assert_refused(one, "00003-of-00003.gguf is missing")


def test_the_tokenizer_and_its_templates(stored, original, file, path, tmp_path):
    def rendered(model, tools=None, **options):
        _, tokenizer = configure(EngineArgs(model, **options))
        return tokenizer.apply_chat_template(HELLO, tools=tools, tokenize=False)

    assert rendered(file) == rendered(original) == "<s>[user] Hi</s>\n"
    assert rendered(file, chat_template="{{ messages[0].content }}!") == "Hi!"
    stored.changed({"tokenizer.chat_template.tool_use": "{{ tools }} {{ messages[0].content }}"}).write(path)
    assert rendered(path) == rendered(file)
    assert rendered(original, [{"type": "function", "function": {"name": "f"}}], tokenizer=path).endswith("}] Hi")

    stored.changed({"tokenizer.ggml.pre": "unheard-of"}).write(path)
    assert_refused(path, "unheard-of")
    assert rendered(path, hf_overrides={"tokenizer.ggml.pre": "gpt-2"}) == rendered(file)
    save_tokenizer(tmp_path, template="Other {{ messages[0].content }}")
    assert rendered(path, tokenizer=tmp_path) == "Other Hi"


@pytest.mark.parametrize(("others", "stops"), [(["<|a|>", "<|b|>"], (400,)), (["<|return|>", "<|call|>"], (401, 402))])
def test_gpt_oss_goes_on_after_the_end_of_a_message(stored, path, others, stops):
    tokens = [*stored.keys["tokenizer.ggml.tokens"], "<|end|>", *others]
    types = [*stored.keys["tokenizer.ggml.token_type"], 3, 3, 3]
    stored.changed({"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.token_type": types}).write(path)
    assert LLM(path, num_threads=1)._engine.config.eos_ids == (EOS, *stops)


def test_stop_tokens(stored, path):
    tokens = [*stored.keys["tokenizer.ggml.tokens"], "<|im_end|>", "[EOS]", "<eos>"]
    types = [*stored.keys["tokenizer.ggml.token_type"], 4, 4, 3]
    keys = {"tokens": tokens, "token_type": types, "eot_token_id": 7, "eom_token_id": 9}
    stored.changed({f"tokenizer.ggml.{key}": value for key, value in keys.items()}).write(path)
    llm = LLM(path, num_threads=1)
    assert llm._engine.config.eos_ids == (EOS, 7, 9, 400, 402)
    assert first(llm, ids(3), allowed_token_ids=[9]).finish_reason == "stop"


def test_sampling_defaults(stored, path, caplog):
    sampling = {"temp": 0.6, "top_k": 20, "top_p": 0.95, "penalty_repeat": 1.1, "mirostat": 2, "xtc_probability": 0.0}
    stored.changed({f"general.sampling.{key}": value for key, value in sampling.items()}).write(path)
    with caplog.at_level(logging.WARNING, "oddsmith"):
        defaults = LLM(path).get_default_sampling_params()
    assert defaults == SamplingParams(temperature=0.6, top_k=20, top_p=0.95, repetition_penalty=1.1)
    assert [("mirostat" in line, "xtc" in line) for line in caplog.messages] == [(True, False)]
    assert LLM(path, generation_config="vllm").get_default_sampling_params() == SamplingParams()


ONES = np.ones(4, np.float32)


@pytest.mark.parametrize(
    ("keys", "tensors", "message"),
    [
        ({"general.architecture": "mamba"}, {}, "'mamba'.*gemma2"),
        ({"general.architecture": "clip"}, {}, "mmproj"),
        ({"general.type": "adapter"}, {}, "LoRA adapter"),
        ({"general.type": "imatrix"}, {}, "importance matrix"),
        ({"llama.expert_count": 8}, {}, "llama.expert_used_count = None"),
        ({"llama.attention.causal": False}, {}, "llama.attention.causal"),
        ({"llama.attention.temperature_scale": 0.1}, {}, "llama.attention.temperature_scale"),
        ({"prism.hadamard.version": 1}, {}, "prism.hadamard.version"),
        ({"llama.attention.value_length": 4}, {}, "llama.attention.value_length = 4"),
        ({"llama.rope.dimension_count": 4}, {}, "partial_rotary_factor"),
        ({"llama.rope.scaling.type": "dynamic"}, {}, "rope.scaling.type = 'dynamic'"),
        ({"llama.rope.scaling.factor": 2.0}, {"rope_freqs.weight": ONES}, "rope.scaling.factor"),
        ({"llama.block_count": "2"}, {}, "model.gguf has llama.block_count = '2'"),
        ({"llama.block_count": 3}, {}, "blk.2.attn_norm.weight is missing"),
        ({"llama.block_count": 1}, {}, "holds the tensor 'blk.1"),
        ({"llama.embedding_length": None}, {}, "llama.embedding_length = None"),
        ({"llama.feed_forward_length": 1 << 24}, {}, r"ffn_gate.weight has the shape \[32, 32\]"),
        ({"tokenizer.chat_template": 3}, {}, "must be text"),
        ({"tokenizer.ggml.eot_token_id": "7"}, {}, "eot_token_id must be"),
        ({}, {"token_embd.weight": None}, "no token_embd.weight"),
        ({}, {"rope_freqs.weight": 0 * ONES}, "positive number for each frequency"),
        ({}, {"blk.0.attn_sinks.weight": ONES}, "blk.0.attn_sinks.weight"),
        ({}, {"output.weight": (np.zeros((1, 292), np.uint8), Type.Q8_K)}, "'output.weight' in the type Q8_K"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(stored, path, keys, tensors, message):
    assert_refused(stored.changed(keys, tensors).write(path), message)


def test_keys_that_change_nothing_are_accepted(stored, file, path):
    keys = {"llama.expert_count": 0, "llama.attention.causal": True, "quantize.imatrix.file": "x", "a.b": ["c"]}
    assert result(stored.changed(keys).write(path)) == result(file)
    stored.changed({"llama.pooling_type": 3}).write(path)
    assert result(path, hf_overrides={"llama.pooling_type": None}) == result(file)
    assert_refused(file, "hf_overrides.*lama.block_count", hf_overrides={"lama.block_count": 1})


def test_the_types_agree_with_the_package():
    for kind, sizes in gguf.GGML_QUANT_SIZES.items():
        is_readable = kind in (Type.F32, Type.F16, *gguf.quants._type_traits)
        assert tensor_types.readable_type(kind.value) == ((kind.name, *sizes) if is_readable else None)


def patched(data, after, skip, code, value):
    """Overwrites the number that lies `skip` bytes beyond a text."""
    at = data.index(after) + len(after) + skip
    return data[:at] + struct.pack(f"<{code}", value) + data[at + struct.calcsize(code) :]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "only 0 bytes"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda data: b"<!DOCTYPE html>", "not a GGUF file"),
        (lambda data: b"tjgg" + data[4:], "GGML's format"),
        (lambda data: data[:3000], "'tokenizer.ggml.tokens' runs past the end"),
        (lambda data: data[:-40], "ends at byte"),
        (lambda data: patched(data, b"GGUF", 0, "I", 1), "version 1"),
        (lambda data: patched(data, b"GGUF", 4, "Q", 1 << 60), "claims .* tensors"),
        (lambda data: patched(data, b"GGUF", 20, "Q", 1 << 63), "name of a key runs past"),
        (lambda data: patched(data, b"block_count", 0, "I", 13), "unknown type 13"),
        (lambda data: patched(data, b"ggml.tokens", 8, "Q", 1 << 40), "claims .* items"),
        (lambda data: patched(data, b"ggml.tokens", 16, "Q", (1 << 64) - 1), "runs past"),
        (lambda data: patched(data, b"ggml.tokens", 24, "B", 0xFF), "not UTF-8"),
        (lambda data: patched(data, b"token_embd.weight", 0, "I", 9), "9 dimensions"),
        (lambda data: patched(data, b"token_embd.weight", 4, "Q", 33), "not whole blocks of Q4_0"),
        (lambda data: patched(data, b"token_embd.weight", 12, "Q", 1 << 62), "ends at byte"),
        (lambda data: patched(data, b"token_embd.weight", 20, "I", 31), "type Q4_0_4_4"),
        (lambda data: patched(data, b"token_embd.weight", 20, "I", 144), "type number 144"),
        (lambda data: patched(data, b"token_embd.weight", 24, "Q", 32), "overlap"),
        (lambda data: patched(data, b"token_embd.weight", 24, "Q", 1), "not aligned"),
        (lambda data: data.replace(b"blk.1.attn_q", b"blk.0.attn_q"), "comes twice"),
        (lambda data: data.replace(b"llama.block_count", b"general.alignment"), "general.alignment is 2"),
    ],
)
def test_damaged_files(file, path, damage, message):
    path.write_bytes(damage(file.read_bytes()))
    assert_refused(path, message)


def test_a_big_endian_file(stored, path):
    assert_refused(stored.write(path, endianess=gguf.GGUFEndian.BIG), "big-endian")


ODD_VALUES = [
    None,
    0,
    1,
    -1,
    3,
    64,
    4096,
    1 << 24,
    (1 << 31) - 1,
    0.5,
    1e38,
    float("nan"),
    True,
    "",
    "yarn",
    [1, 0],
    ["a"],
]
OPTIONAL_KEYS = [
    *("vocab_size", "attention.key_length", "attention.sliding_window", "attention.sliding_window_pattern"),
    *("rope.scaling.type", "rope.scaling.factor", "rope.scaling.original_context_length", "rope.scaling.attn_factor"),
    *("rope.scaling.yarn_beta_fast", "rope.scale_linear", "attention.rope_pattern"),
]
GENERAL_KEYS = ["general.type", "split.count", "split.no", "split.tensors.count", "general.sampling.top_k"]


def mutate(stored, path, rng):
    """Either some keys and tensors get odd values, or some bytes of the header do."""
    if rng.random() < 0.5:
        architecture = stored.keys["general.architecture"]
        names = [*stored.keys, *GENERAL_KEYS, *(f"{architecture}.{key}" for key in OPTIONAL_KEYS)][1:]
        keys = {name: rng.choice(ODD_VALUES) for name in rng.sample(names, rng.randint(0, 2))}
        shape = rng.choices([1, 2, 4, 32], k=rng.randint(1, 4))
        tensors = {} if keys else {rng.choice([*stored.tensors, "rope_freqs.weight"]): np.ones(shape, np.float32)}
        return stored.changed(keys, tensors).write(path)
    data = bytearray(stored.write(path).read_bytes())
    tensor_entries = data.index(b"add_generation_prompt")
    for _ in range(rng.randint(1, 3)):
        at = rng.choice([rng.randrange(1000), tensor_entries + rng.randrange(-400, 1500)])
        odd = rng.choice([rng.randbytes(1), bytes([rng.randrange(16)]), b"\xff" * 8, bytes(4), b""])
        data[at : at + max(1, len(odd))] = odd
    path.write_bytes(data)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # Bytes read as another type hold infinities.
def test_a_mutated_file_loads_or_is_refused(stored, path, tmp_path, request):
    experts = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
    yarn = {"rope_type": "yarn", "factor": 2.0, "rope_theta": 100.0, "original_max_position_embeddings": 256}
    longrope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0] * 4}
    families = {
        "qwen3_moe": experts | {"rope_parameters": yarn},
        "gemma3_text": {"head_dim": 8},
        "phi3": {"rope_parameters": longrope, "original_max_position_embeddings": 256},
    }
    models = [stored, convert(save_gpt2(tmp_path / "gpt2"))]
    models += [convert(save_family(tmp_path / name, name, **SMALL, **more)) for name, more in families.items()]
    count, refused = 5 * request.config.getoption("--fuzz-examples"), 0
    for seed in range(count):
        rng = random.Random(seed)
        path.unlink(missing_ok=True)
        mutate(rng.choice(models), path, rng)
        try:
            run(LLM(path, num_threads=1, kv_cache_memory_bytes=1 << 20), [5], max_tokens=1)
        except (ModelLoadError, InvalidRequestError):
            refused += 1
    assert count / 2 < refused < count


def test_starting_is_cheap(stored, path, monkeypatch):
    reads, read_header = [], gguf_model.read_header
    monkeypatch.setattr(gguf_model, "read_header", lambda file: reads.append(file) or read_header(file))
    llm = LLM(stored.write(path))
    assert reads == [path]
    assert len(pickle.dumps(llm._engine.config.model.checkpoint)) < 1000
    script = "import sys, oddsmith; oddsmith.LLM(sys.argv[1]); print({'torch', 'huggingface_hub'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script, path], text=True) == "set()\n"


def test_a_job_records_the_file(file, path, tmp_path):
    (tmp_path / "in.txt").write_text("The cat\n")
    cli("batch", shutil.copy(file, path), tmp_path / "in.txt", tmp_path / "out.jsonl")
    source = read_provenance(tmp_path / "out.jsonl")
    assert source["weight_formats"] == ["Q4_0", "Q8_0"]
    assert source["gguf_sha256"] == {"model.gguf": hashlib.sha256(file.read_bytes()).hexdigest()}
    before = find_model(str(path)).stamp()
    (tmp_path / "config.json").write_text("Another model's.")
    assert find_model(str(path)).stamp() == before
    os.utime(path, (0, 0))
    assert find_model(str(path)).stamp() != before


def test_comparing_with_the_weights_that_it_stands_for(original, file):
    figures = json.loads(cli("compare", original, file, "--input", "-", "--json", stdin=b"The cat sat on the mat."))
    assert figures["top1_agreement"] == 1
    assert figures["max_logprob_diff_any_token"] < 1e-3


def test_an_engine_process(file):
    expected = LLM(file).chat(HELLO, SamplingParams(temperature=0, max_tokens=5), use_tqdm=False)[0].outputs[0].text
    with serving.serving(file) as server:
        reply = server.openai.chat.completions.create(model="m", messages=HELLO, temperature=0, max_tokens=5)
    assert reply.choices[0].message.content == expected
