"""Quantised safetensors, tensor by tensor: each weight has the bits that the format's library gives it."""

import pickle

import numpy as np
import pytest
import torch
from quantizers import Awq, Compressed, Fp8, Gptq, save_tensors
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from oddsmith import ModelLoadError
from oddsmith.backends.weights import GroupedWeight
from oddsmith.checkpoints.quantized import read_scheme
from oddsmith.checkpoints.tensors import Tensors

SHAPE = (72, 256)
CHANNEL = {"strategy": "channel", "group_size": None}
TENSOR = {"strategy": "tensor", "group_size": None}
FORMATS = [
    (Compressed("W4A16"), "compressed-tensors-uint4-g128"),
    (Compressed("W4A16_ASYM", group_size=32), "compressed-tensors-uint4-g32"),
    (Compressed("W4A16_ASYM", **CHANNEL), "compressed-tensors-uint4-channel"),
    (Compressed("W4A16_ASYM", **TENSOR), "compressed-tensors-uint4-tensor"),
    (Compressed("W4A16", "int-quantized", actorder="weight"), "compressed-tensors-uint4-g128"),
    (Compressed("W4A16", group_size=8), "compressed-tensors-uint4-g8"),
    (Compressed("W8A16", **CHANNEL), "compressed-tensors-uint8-channel"),
    (Compressed("W8A16", symmetric=False, strategy="group", group_size=64), "compressed-tensors-uint8-g64"),
    (Compressed("W8A8"), "compressed-tensors-uint8-channel"),
    (Compressed("W8A8", symmetric=False), "compressed-tensors-uint8-channel"),
    (Compressed("FP8"), "compressed-tensors-e4m3-tensor"),
    (Compressed("FP8_DYNAMIC"), "compressed-tensors-e4m3-channel"),
    (Compressed("FP8_BLOCK", block_structure=[32, 96]), "compressed-tensors-e4m3-block32x96"),
    (Compressed("MXFP8"), "compressed-tensors-e4m3-g32"),
    (Compressed("MXFP4A16"), "compressed-tensors-e2m1-g32"),
    (Compressed("NVFP4A16"), "compressed-tensors-e2m1-g16"),
    (Fp8(weight_block_size=(24, 128)), "fp8-e4m3-block24x128"),
    (Fp8(weight_block_size=(8, 32), scale_fmt="ue8m0"), "fp8-e4m3-block8x32"),
    (Fp8(weight_block_size=None), "fp8-e4m3-tensor"),
    (Awq(128), "awq-uint4-g128"),
    (Awq(-1), "awq-uint4-channel"),
    (Gptq(), "gptq-uint4-g32"),
    (Gptq(sym=False), "gptq-uint4-g32"),
    (Gptq(sym=False, checkpoint_format="gptq_v2"), "gptq-uint4-g32"),
    (Gptq(8, -1, sym=False, desc_act=True), "gptq-uint8-channel"),
    (Gptq(8, 64), "gptq-uint8-g64"),
    (Gptq(sym=False, desc_act=True), "gptq-uint4-g32-actorder"),
]


def matrix(shape=SHAPE):
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    weight[3] = weight[3].abs()  # Its zeros are 0, which GPTQ's first version stores as -1.
    return weight.bfloat16()


def scheme_of(config):
    return read_scheme({"quantization_config": config})


def opened(folder, config, parts):
    save_tensors(folder, {f"model.x.{part}": tensor for part, tensor in parts.items() if tensor is not None})
    return Tensors([folder / "model.safetensors"], ["model."], scheme_of(config))


def read(folder, config, parts, shape=SHAPE):
    tensors = opened(folder, config, parts)
    weight = tensors.take("x.weight", *shape)
    tensors.require_all_taken(())
    return weight


def assert_stands_for(weight, values):
    np.testing.assert_array_equal(weight.widened(), values.float().numpy())


@pytest.mark.parametrize(("quantizer", "label"), FORMATS, ids=[label for _, label in FORMATS])
def test_format(tmp_path, quantizer, label):
    parts, values = quantizer(matrix())
    weight, scheme = read(tmp_path, quantizer.config, parts), scheme_of(quantizer.config)
    assert_stands_for(weight, values)
    assert (values - matrix()).std() < 0.25
    assert scheme.formats == [label]
    assert scheme.least_bits == (4 if "uint4" in label or "e2m1" in label else 8)
    assert pickle.loads(pickle.dumps(scheme)) == scheme
    assert bool(scheme.widened_formats) == label.endswith(("g8", "g16", "actorder"))
    assert bool(scheme.widened_formats) == ("widened to float32" in (scheme.quantization().note_on_widening or ""))
    if not scheme.widened_formats:
        assert isinstance(weight, GroupedWeight)
        assert weight.scales.shape == (SHAPE[0], len(range(0, SHAPE[1], weight.group_size)))
        arrays = [weight.data, weight.scales.data, weight.zeros]
        assert all(array.flags.c_contiguous for array in arrays if array is not None)


@pytest.mark.parametrize("quantizer", [Compressed("W4A16_ASYM", **CHANNEL), Gptq(8, -1, sym=False), Gptq(4, -1)])
def test_rows_that_end_within_a_word(tmp_path, quantizer):
    parts, values = quantizer(matrix((13, 35)))
    assert_stands_for(read(tmp_path, quantizer.config, parts, (13, 35)), values)


def test_scales_keep_their_type(tmp_path):
    for quantizer, format in [(Awq(), "float16"), (Compressed("W4A16"), "bfloat16")]:
        assert read(tmp_path, quantizer.config, quantizer(matrix())[0]).scales.format == format


def test_act_order_of_compressed_tensors(tmp_path):
    """Its releases no longer write this."""
    quantizer, order = Compressed("W8A8", strategy="group", group_size=32), matrix()[0].argsort()
    parts, values = quantizer(matrix())
    quantizer.config["config_groups"]["a"]["weights"]["actorder"] = "group"
    parts |= {"weight": parts["weight"][:, order], "weight_g_idx": (order // 32).int()}
    assert_stands_for(read(tmp_path, quantizer.config, parts), values[:, order])


def test_a_quantised_conv1d_is_not_transposed(tmp_path):
    parts, values = Gptq()(matrix((64, 64)))
    assert_stands_for(opened(tmp_path, Gptq().config, parts).take_transposed("x.weight", 64, 64), values)
    assert_stands_for(opened(tmp_path, None, {"weight": matrix().T}).take_transposed("x.weight", *SHAPE), matrix())


def test_mxfp4_experts(tmp_path):
    torch.manual_seed(0)
    blocks = torch.randint(256, (3, 10, 2, 16), dtype=torch.uint8)
    scales = torch.randint(253, (3, 10, 2), dtype=torch.uint8)
    scales[0, 0, 0] = 0
    stacks = {"experts.down_proj_blocks": blocks, "experts.down_proj_scales": scales}
    tensors = opened(tmp_path, {"quant_method": "mxfp4"}, stacks)
    with pytest.raises(ModelLoadError, match=r"calls for \[11, 2, 16\]"):
        tensors.take("x.experts.0.down_proj.weight", 11, 64)
    for number, values in enumerate(convert_moe_packed_tensors(blocks, scales, dtype=torch.float64)):
        assert_stands_for(tensors.take(f"x.experts.{number}.down_proj.weight", 10, 64), values.T)
    tensors.require_all_taken(())


@pytest.mark.parametrize("quantizer", [quantizer for quantizer, _ in FORMATS])
def test_each_part_is_checked(tmp_path, quantizer):
    parts, _ = quantizer(matrix())
    for name, part in parts.items():
        for damaged in (torch.cat([part, part]), torch.zeros(part.shape, dtype=torch.int16)):
            with pytest.raises(ModelLoadError, match=rf"x\.{name} (has shape|is stored as I16)"):
                read(tmp_path, quantizer.config, parts | {name: damaged})
        if name != "g_idx":
            with pytest.raises(ModelLoadError, match=r"lack x\."):
                read(tmp_path, quantizer.config, parts | {name: None})


@pytest.mark.parametrize(
    ("quantizer", "name", "value", "message"),
    [
        (Compressed("FP8"), "weight", torch.nan, "holds a NaN"),
        (Compressed("FP8"), "weight", -torch.nan, "holds a NaN"),
        (Compressed("FP8"), "weight_scale", torch.inf, "infinite or NaN"),
        (Compressed("MXFP4"), "weight_scale", 255, "infinite or NaN"),
        (Compressed("NVFP4"), "weight_scale", torch.nan, "holds a NaN"),
        (Compressed("NVFP4"), "weight_global_scale", 0, "too near zero"),
        (Compressed("W4A16"), "weight_shape", 1, r"is \[1, 256\]"),
        (Compressed("W4A16", "int-quantized"), "weight", -9, "does not fit in 4 bits"),
        (Awq(), "scales", torch.nan, "infinite or NaN"),
        (Gptq(), "g_idx", 8, "group that has no scale"),
        (Gptq(), "g_idx", -1, "group that has no scale"),
        (Gptq(), "qzeros", 0, "sym or checkpoint_format"),
    ],
)
def test_damaged_values(tmp_path, quantizer, name, value, message):
    parts, _ = quantizer(matrix())
    parts[name][0] = value
    with pytest.raises(ModelLoadError, match=rf"x\.{name} .*{message}"):
        read(tmp_path, quantizer.config, parts)


def test_act_order_needs_its_index(tmp_path):
    plain, reordered = Gptq(), Gptq(desc_act=True)
    parts, values = plain(matrix())
    assert_stands_for(read(tmp_path, plain.config, parts | {"g_idx": None}), values)
    with pytest.raises(ModelLoadError, match=r"lack x\.g_idx"):
        read(tmp_path, reordered.config, parts | {"g_idx": None})


def test_what_may_be_left_over(tmp_path):
    for quantizer, harmless, harmful in [
        (Gptq(), {"bias": torch.zeros(72)}, {"bias": torch.ones(72)}),
        (Compressed("FP8"), {"input_scale": torch.ones(1), "k_scale": torch.ones(1)}, {"act.scales": torch.ones(1)}),
        (Compressed("W4A16"), {}, {"weight_zero_point": torch.ones(9, 2, dtype=torch.int32)}),
    ]:
        parts, values = quantizer(matrix())
        assert_stands_for(read(tmp_path, quantizer.config, parts | harmless), values)
        with pytest.raises(ModelLoadError, match=f"{next(iter(harmful))}.*no place"):
            read(tmp_path, quantizer.config, parts | harmful)


def test_the_config_and_the_weights_must_agree(tmp_path):
    parts, _ = Awq()(matrix())
    with pytest.raises(ModelLoadError, match="no quantization_config"):
        read(tmp_path, None, parts)
    with pytest.raises(ModelLoadError, match="qweight has shape"):
        read(tmp_path, Gptq().config, parts)
    with pytest.raises(ModelLoadError, match="quantised with awq, but no weight is"):
        read(tmp_path, Awq().config, {"weight": matrix()})
    with pytest.raises(ModelLoadError, match="more than one of awq-uint4-g32, awq-uint4-g33"):
        read(tmp_path, Awq().config | {"dynamic": {"y": {"group_size": 33}}}, parts)


def compressed(weights=None, **changes):
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 128} | (weights or {})}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": {"a": group}} | changes


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("awq", "quantization_config = 'awq'"),
        ({"bits": 4}, "quant_method = None"),
        ({"quant_method": "bitsandbytes"}, "quant_method = 'bitsandbytes'.*awq, compressed-tensors"),
        (Awq().config | {"version": "gemv"}, "version = 'gemv'"),
        (Awq().config | {"backend": "llm-awq"}, "backend"),
        (Awq().config | {"bits": 8}, "bits = 8"),
        (Gptq(bits=3).config, "bits = 3.*4 or 8"),
        (Gptq(bits=[4]).config, "bits"),
        (Gptq(group_size=0).config, "group_size = 0"),
        (Gptq(group_size=10**30).config, "group_size"),
        (Gptq(sym="yes").config, "sym"),
        (Gptq(checkpoint_format="marlin").config, "marlin"),
        (Gptq().config | {"is_marlin_format": True}, "is_marlin_format"),
        (Gptq().config | {"rotation": "hadamard"}, "rotation"),
        (Gptq().config | {"pack_dtype": "int16"}, "pack_dtype"),
        (Gptq().config | {"dynamic": {"+:.*mlp": {"bits": 2}}}, r"dynamic\.'\+:\.\*mlp'\.bits = 2"),
        (Gptq().config | {"dynamic": {str(size): {"group_size": size} for size in range(1, 99)}}, "98 formats"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, "weight_block_size"),
        ({"quant_method": "fp8", "weight_scale_semantics": "inverse"}, "weight_scale_semantics"),
        (compressed(format="marlin-24"), "marlin-24"),
        (compressed(format="dense"), "format = 'dense'"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparsity_config.format"),
        (compressed(transform_config={"config_groups": {"u": {"type": "hadamard"}}}), "transform_config"),
        (compressed(config_groups=[]), "config_groups"),
        (compressed({"num_bits": 3}), r"config_groups\.a\.weights\.num_bits = 3"),
        (compressed({"type": "codebook"}), "codebook"),
        (compressed({"strategy": "block"}), "block_structure"),
        (compressed({"dynamic": True}), "dynamic"),
        (compressed({"type": "float", "symmetric": False}, format="float-quantized"), "symmetric"),
    ],
)
def test_configs_that_are_refused(config, message):
    with pytest.raises(ModelLoadError, match=message):
        scheme_of(config)


def test_other_spellings_of_a_config():
    assert read_scheme({"quantization_config": None}) is None
    assert read_scheme({"compression_config": compressed()}) == scheme_of(compressed())
    assert read_scheme({"text_config": {"quantization_config": compressed()}}) == scheme_of(compressed())
    assert scheme_of(compressed(sparsity_config={"format": "dense"}, transform_config={})) == scheme_of(compressed())
    assert scheme_of({"quant_method": "awq", "w_bit": 4, "q_group_size": 32}) == scheme_of(Awq().config)
    assert scheme_of(Gptq(desc_act=True).config | {"static_groups": True}).formats == ["gptq-uint4-g32"]


def test_a_checkpoint_may_ask_for_rounded_activations_or_a_rounded_cache():
    cache = {"kv_cache_scheme": {"num_bits": 8, "type": "float"}}
    assert not scheme_of(compressed()).quantization().rounds_activations
    for config in (Compressed("W8A8").config | cache, compressed(config_groups={}, **cache), Fp8().config):
        assert scheme_of(config).quantization().rounds_activations
