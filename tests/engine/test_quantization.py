"""`activation_dtype` and `quantization`, on quantised and float checkpoints."""

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from helpers import assert_repeats, essence, ids, run
from quantizers import Awq, Compressed, Fp8, quantize_folder
from tiny_gguf import convert
from tiny_models import save_family

from oddsmith import LLM, InvalidRequestError

SIZES = {"hidden_size": 256, "intermediate_size": 96, "num_attention_heads": 4}
TYPES = {"attn_q": Type.Q4_0, "attn_k": Type.Q5_1, "ffn_gate": Type.MXFP4, "ffn_up": Type.Q4_1}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save_family(tmp_path_factory.mktemp("original"), "llama", torch.float32, **SIZES)


@pytest.fixture(scope="module")
def file(original, tmp_path_factory):
    path = tmp_path_factory.mktemp("gguf") / "tiny.gguf"
    convert(original, lambda name: TYPES.get(name.split(".")[-2], Type.Q8_0)).write(path)
    return path


def logprobs(model, **options):
    llm = LLM(model, max_logprobs=-1, **options)
    return run(llm, ids(40), max_tokens=0, prompt_logprobs=-1).prompt_logprobs.arrays.full[1:]


def mean_kl(exact, other):
    return (np.exp(exact) * (exact - other)).sum(1).mean()


@pytest.mark.parametrize("activation_dtype", ["float32", "int8"])
def test_both_kinds_of_arithmetic_repeat(file, activation_dtype):
    assert_repeats(file, activation_dtype=activation_dtype)


def test_int8_is_opt_in_and_close(file):
    exact = logprobs(file)
    np.testing.assert_array_equal(logprobs(file, activation_dtype="float32", quantization="gguf"), exact)
    assert 0 < mean_kl(exact, logprobs(file, activation_dtype="int8")) < 0.05


def test_the_dot_product_changes_no_bit(file, monkeypatch):
    before = essence(run(LLM(file, activation_dtype="int8"), ids(30), seed=0, logprobs=5))
    monkeypatch.setenv("ODDSMITH_DOT_PRODUCT", "0")
    assert essence(run(LLM(file, activation_dtype="int8"), ids(30), seed=0, logprobs=5)) == before


def test_rounded_weights_take_either_arithmetic(original):
    exact, both = logprobs(original), logprobs(original, quantization="int8")
    np.testing.assert_array_equal(logprobs(original, quantization="int8", activation_dtype="int8"), both)
    weights_only = logprobs(original, quantization="int8", activation_dtype="float32")
    assert 0 < mean_kl(exact, weights_only) < mean_kl(exact, both)


def test_each_arithmetic_has_its_own_fingerprint(original, file):
    engines = [
        LLM(file),
        LLM(file, activation_dtype="int8"),
        LLM(original, quantization="int8"),
        LLM(original, quantization="int8", activation_dtype="float32"),
    ]
    assert len({llm.fingerprint for llm in engines}) == len(engines)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantization": "int8"}, "has MXFP4, Q4_0, Q4_1, Q5_1, Q8_0.*activation_dtype"),
        ({"quantization": "awq"}, "this checkpoint is gguf"),
        ({"activation_dtype": "int8", "backend": "torch"}, "activation_dtype.*for the native kernels"),
        ({"activation_dtype": "bfloat16"}, "activation_dtype"),
    ],
)
def test_options_that_do_not_fit_the_file_are_refused(file, options, message):
    with pytest.raises(InvalidRequestError, match=message):
        LLM(file, **options)


def test_int8_activations_need_integer_weights(original, tmp_path):
    quantizer = Fp8(weight_block_size=(16, 32))
    fp8, _ = quantize_folder(original, tmp_path, quantizer.config, lambda name: "_proj" in name and quantizer)
    for model, formats in [(original, "floats"), (fp8, "fp8-e4m3")]:
        with pytest.raises(InvalidRequestError, match=rf"no kernel for these weights \({formats}"):
            LLM(model, activation_dtype="int8")


def test_vllms_name_for_the_method_is_taken(original, tmp_path):
    awq, _ = quantize_folder(original, tmp_path, Awq().config, lambda name: "_proj" in name and Awq())
    np.testing.assert_array_equal(logprobs(awq, quantization="awq_marlin"), logprobs(awq))
    assert_repeats(awq, activation_dtype="int8")


def test_what_is_not_applied_is_logged(original, tmp_path, caplog):
    quantizer = Compressed("W8A8")
    w8a8, _ = quantize_folder(original, tmp_path, quantizer.config, lambda name: "_proj" in name and quantizer)
    LLM(w8a8, backend="torch", device="cpu")
    assert "differ from vLLM's" in caplog.text
    assert "widened to float32" in caplog.text
    types = {"ffn_up": Type.Q2_K, "attn_q": Type.Q4_K}
    convert(original, lambda name: types.get(name.split(".")[-2])).write(tmp_path / "mixed.gguf")
    LLM(tmp_path / "mixed.gguf", activation_dtype="int8")
    assert "does not apply to the Q2_K weights" in caplog.text
