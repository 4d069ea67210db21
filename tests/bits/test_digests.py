"""Every build of the kernels, from any compiler and on any CPU, gives the bits that digests.json records."""

import hashlib
import json
from pathlib import Path

import fixed_models
import numpy as np
import pytest
from fixed_models import floats, noise

from oddsmith import LLM, SamplingParams
from oddsmith.analysis.compare_tally import kl_divergence
from oddsmith.backends.choice import ARITHMETIC_VERSION
from oddsmith.backends.native.kernels import Kernels, supported_isas
from oddsmith.backends.native.sampler import NativeSampler
from oddsmith.backends.sampler import Draw
from oddsmith.base import portable_math
from oddsmith.models.families import model_types

FILE = Path(__file__).with_name("digests.json")
SAMPLED = {"seed": 1, "ignore_eos": True, "entropy": True}
SMALL = {"max_logprobs": -1, "kv_cache_memory_bytes": 1 << 26}


@pytest.fixture(params=supported_isas(), autouse=True)
def isa(request, monkeypatch):
    monkeypatch.setenv("ODDSMITH_ISA", request.param)


@pytest.fixture
def assert_recorded(request):
    def check(case, *arrays):
        assert all(np.isfinite(array).all() for array in arrays)
        digest = hashlib.sha256(b"".join(np.asarray(array, "<f8").tobytes() for array in arrays)).hexdigest()[:32]
        recorded = json.loads(FILE.read_text())
        if request.config.getoption("--write-digests"):
            recorded["digests"].setdefault(case, digest)
            FILE.write_text(json.dumps(recorded, indent=2, sort_keys=True) + "\n")
        assert digest == recorded["digests"][case]

    return check


def prompt_of(length):
    return (2 + noise("prompt", (length,), np.uint16) % 900).tolist()


def results(llm, prompt, new=3):
    params = SamplingParams(max_tokens=new, logprobs=-1, prompt_logprobs=-1, top_p=0.9, **SAMPLED)
    (output,) = llm.generate([prompt], params, use_tqdm=False)
    given, made = output.prompt_logprobs.arrays, output.outputs[0].logprobs.arrays
    return given.full[1:], given.entropy[1:], made.token_ids, made.full, made.entropy


def test_the_digests_are_of_this_arithmetic():
    assert json.loads(FILE.read_text())["arithmetic"] == ARITHMETIC_VERSION


def test_every_family_has_a_case():
    covered = {model_types()[case.split()[0]].__module__ for case in fixed_models.FAMILIES}
    assert covered | {"oddsmith.models.wrappers"} == {describe.__module__ for describe in model_types().values()}


@pytest.mark.parametrize("family", fixed_models.FAMILIES)
def test_family(tmp_path, assert_recorded, family):
    assert_recorded(family, *results(LLM(fixed_models.save(tmp_path, family), **SMALL), prompt_of(40)))


@pytest.mark.parametrize(
    ("case", "length", "options"),
    [
        ("two segments of attention", 270, {}),
        ("float16 cache", 30, {"kv_cache_dtype": "float16"}),
        ("rounded at load", 30, {"quantization": "int8"}),
    ],
)
def test_options(tmp_path, assert_recorded, case, length, options):
    assert_recorded(case, *results(LLM(fixed_models.save(tmp_path, "llama"), **SMALL, **options), prompt_of(length)))


ARITHMETICS = [("float32", "1"), ("int8", "1"), ("int8", "0")]
QUANTISED = [(method, *each) for method in ("awq", "gptq", "mxfp4", "gguf") for each in ARITHMETICS]


@pytest.mark.parametrize(("method", "activations", "dot_product"), [*QUANTISED, ("fp8", "float32", "1")])
def test_quantised(tmp_path, monkeypatch, assert_recorded, method, activations, dot_product):
    monkeypatch.setenv("ODDSMITH_DOT_PRODUCT", dot_product)
    if method == "gguf":
        model = fixed_models.save_gguf(tmp_path / "m.gguf")
    else:
        model = fixed_models.save(tmp_path, "llama", method)
    llm = LLM(model, activation_dtype=activations, **SMALL)
    assert_recorded(f"{method}, {activations}", *results(llm, prompt_of(9)))


def test_an_adapter(tmp_path, assert_recorded):
    llm = LLM(fixed_models.save(tmp_path, "llama"), lora=fixed_models.save_adapter(tmp_path), **SMALL)
    assert_recorded("adapter", *results(llm, prompt_of(30)))


def test_controls_and_derived_numbers(tmp_path, assert_recorded):
    options = {"logprobs_mode": "processed_logprobs", "logits_processors": ["oddsmith.plugins:DryPenalty"]}
    llm, prompt = LLM(fixed_models.save(tmp_path, "llama"), **SMALL, **options), prompt_of(6) * 3
    controls = {"repetition_penalty": 1.3, "frequency_penalty": 0.1, "logit_bias": {5: 0.7}, "logprobs": 2, **SAMPLED}
    controls |= {"max_tokens": 5, "n": 3, "extra_args": {"dry_multiplier": 0.8, "dry_base": 1.1}}
    params = [
        SamplingParams(temperature=0.7, min_p=0.001, top_k=300, top_p=0.97, **controls),
        SamplingParams(use_beam_search=True, length_penalty=0.7, **controls),
    ]
    samples, beams = (output.outputs for output in llm.generate([prompt] * 2, params, use_tqdm=False))
    tables = [each.logprobs.arrays for each in samples + beams]
    (text,) = llm.perplexity(["the sea was calm that night"], use_tqdm=False)
    p, q = (np.float64(floats(name, (1000,), 4)) - 8 for name in "pq")
    derived = [text.perplexity, kl_divergence(p, q), portable_math.log_sum_exp(p.tolist())]
    arrays = [array for table in tables for array in (table.token_ids, table.chosen)]
    assert_recorded("controls", *arrays, [beam.score for beam in beams], derived, portable_math.exp_each(100 * (p + 8)))


def test_where_a_draw_changes(assert_recorded):
    """Any one draw would hardly ever notice the last bits of its sums. Its thresholds do."""
    sampler, logits = NativeSampler(Kernels(1)), floats("logits", (1500,), 4) + floats("more", (1500,), 2**-6)

    def threshold(draw_at):
        low, high = 0.5, 0.9
        token = sampler.draw([logits], [draw_at(low)])
        for _ in range(50):
            middle = (low + high) / 2
            low, high = (middle, high) if sampler.draw([logits], [draw_at(middle)]) == token else (low, middle)
        return low

    by_uniform = threshold(lambda uniform: Draw(0.9, 0.01, 0, 1, uniform, False))
    by_top_p = threshold(lambda top_p: Draw(0.9, 0, 0, top_p, 0.7, False))
    assert_recorded("thresholds", [by_uniform, by_top_p])


@pytest.mark.real
def test_smollm2(assert_recorded):
    llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct", max_model_len=64, **SMALL)
    assert_recorded("SmolLM2-135M-Instruct", *results(llm, "The capital of France is", new=2))
