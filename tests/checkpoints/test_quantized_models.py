"""Quantised models, against Transformers in float64 on the weights that the format's library dequantises."""

import shutil

import pytest
import torch
import transformers
from helpers import assert_exact, ids
from quantizers import Awq, Compressed, Fp8, Gptq, edit_config, quantize_folder, save_tensors
from recent_models import save_recent
from reference import Oracle
from safetensors.torch import load_file
from tiny_models import VOCAB_SIZE, _save, save_family, save_gpt2
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from oddsmith import LLM, ModelLoadError

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "head_dim": 16}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


def assert_matches_its_twin(original, parent, config, quantizer_of, backends=("native",)):
    quantized, twin = quantize_folder(original, parent, config, quantizer_of)
    oracle = Oracle(twin, attn_implementation="eager", experts_implementation="eager")
    for backend in backends:
        assert_exact(LLM(quantized, max_logprobs=-1, backend=backend), oracle, ids(40))


def projections(quantizer):
    return lambda name: quantizer if "_proj" in name else None


@pytest.mark.parametrize(
    ("family", "options", "quantizer"),
    [
        ("llama", {}, Compressed("W8A8")),
        ("llama", {}, Gptq(sym=False, desc_act=True)),
        ("mistral", {}, Compressed("NVFP4")),
        ("qwen2", {}, Awq()),
        ("qwen3", {}, Fp8(weight_block_size=(16, 32))),
        ("qwen3_moe", EXPERTS, Gptq()),
        ("qwen3_moe", EXPERTS, Compressed("FP8")),
        ("gemma2", {}, Compressed("MXFP4")),
        ("phi3", {}, Compressed("W4A16_ASYM", group_size=32)),
        ("smollm3", {}, Gptq(8, -1)),
    ],
)
def test_family(tmp_path, family, options, quantizer):
    original = save_family(tmp_path / "original", family, **SIZES, **options)
    assert_matches_its_twin(original, tmp_path, quantizer.config, projections(quantizer), ("native", "torch"))


@pytest.mark.parametrize(
    ("name", "options", "quantizer"),
    [
        ("qwen3_5", {"linear_value_head_dim": 16}, Compressed("W4A16_ASYM", group_size=32)),
        ("lfm2", {"block_multiple_of": 32}, Awq()),
        ("gpt_neox", {"num_key_value_heads": 4}, Compressed("FP8")),
    ],
)
def test_families_whose_rows_are_regrouped(tmp_path, name, options, quantizer):
    original = save_recent(tmp_path / "original", name, wrapped=False, **SIZES, **options)
    assert_matches_its_twin(original, tmp_path, quantizer.config, lambda name: ".layers." in name and quantizer)


def test_ministral3_as_published(tmp_path):
    original, quantizer = save_recent(tmp_path / "original", "ministral3"), Fp8(weight_block_size=None)

    def with_scalars(weight):
        parts, values = quantizer(weight)
        scalars = {"weight_scale_inv": parts["weight_scale_inv"].reshape(()), "activation_scale": torch.tensor(0.1)}
        return parts | scalars, values

    config = quantizer.config | {"activation_scheme": "static"}
    assert_matches_its_twin(
        original, tmp_path, config, lambda name: "language_model.model.layers" in name and with_scalars
    )


def test_gpt_oss_as_published(tmp_path):
    twin = save_recent(tmp_path / "twin", "gpt_oss")
    quantized, exact = shutil.copytree(twin, tmp_path / "quantized"), load_file(twin / "model.safetensors")
    stored = dict(exact)
    for name in [name for name in exact if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = stored.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(121, 125, blocks.shape[:3], dtype=torch.uint8)
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        exact[name] = convert_moe_packed_tensors(blocks, scales)
    save_tensors(twin, exact)
    save_tensors(quantized, stored)
    edit_config(quantized, quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]})
    oracle = Oracle(twin, attn_implementation="eager", experts_implementation="eager")
    for backend in ("native", "torch"):
        assert_exact(LLM(quantized, max_logprobs=-1, backend=backend), oracle, ids(60))


def test_gpt2_whose_floats_are_stored_transposed(tmp_path):
    original, quantizer = save_gpt2(tmp_path / "original", n_embd=64, n_head=4), Compressed("W4A16", group_size=32)

    def turned(weight):
        parts, values = quantizer(weight.T.contiguous())
        return parts, values.T.contiguous()

    assert_matches_its_twin(original, tmp_path, quantizer.config, lambda name: ".c_" in name and turned)


def test_gemma3_with_a_vision_tower(tmp_path):
    sizes, quantizer = SIZES | {"num_hidden_layers": 2}, Compressed("FP8_DYNAMIC")
    text = sizes | {"vocab_size": VOCAB_SIZE, "max_position_embeddings": 512}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=sizes | {"image_size": 32}, mm_tokens_per_image=4
    )
    original = _save(tmp_path / "original", config, torch.bfloat16)
    assert_matches_its_twin(original, tmp_path, quantizer.config, lambda name: "_proj." in name and quantizer)


@pytest.mark.parametrize("tied", [False, True])
def test_a_quantised_vocabulary(tmp_path, tied):
    original = save_family(tmp_path / "original", "llama", tie_word_embeddings=tied, **SIZES)
    quantizer = Compressed("W4A16_ASYM", group_size=32)
    assert_matches_its_twin(original, tmp_path, quantizer.config, lambda name: quantizer)


def test_formats_that_differ_within_a_fused_projection(tmp_path):
    original = save_family(tmp_path / "original", "llama", **SIZES)
    by_module = {
        "q_proj": Compressed("W4A16", group_size=32),
        "k_proj": Compressed("W4A16_ASYM", group_size=32),
        "gate_proj": Compressed("FP8_DYNAMIC"),
        "up_proj": Compressed("W8A16", strategy="group", group_size=32),
        "lm_head": Compressed("MXFP4"),
    }
    groups = {
        module: quantizer.config["config_groups"]["a"]
        | {"targets": [f"re:.*{module}"]}
        | {"format": quantizer.config["format"]}
        for module, quantizer in by_module.items()
    }
    config = {"quant_method": "compressed-tensors", "format": "mixed-precision", "config_groups": groups}
    assert_matches_its_twin(original, tmp_path, config, lambda name: by_module.get(name.split(".")[-2]))


def test_gptq_with_settings_for_some_modules(tmp_path):
    original = save_family(tmp_path / "original", "llama", **SIZES)
    by_module = {"q_proj": Gptq(8, -1, sym=False), "k_proj": None, "embed_tokens": None}
    dynamic = {"+:.*q_proj": {"bits": 8, "group_size": -1, "sym": False}, "-:.*k_proj": {}}
    config = Gptq().config | {"dynamic": dynamic, "lm_head": True}
    assert_matches_its_twin(original, tmp_path, config, lambda name: by_module.get(name.split(".")[-2], Gptq()))


def test_only_native_families_may_be_quantised(tmp_path):
    edit_config(save_family(tmp_path, "llama"), quantization_config=Awq().config)
    with pytest.raises(ModelLoadError, match=r"model_impl.*awq checkpoints run only on native"):
        LLM(tmp_path, model_impl="transformers")
    edit_config(tmp_path, model_type="starcoder2")
    with pytest.raises(ModelLoadError, match=r"starcoder2.*awq checkpoints run only on native"):
        LLM(tmp_path)
