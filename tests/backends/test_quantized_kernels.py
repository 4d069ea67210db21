"""Products with quantised weights, against the `gguf` package and NumPy in float64, on each instruction set."""

import gguf
import numpy as np
import pytest
from eager import Eager

from oddsmith.backends.native.kernels import supported_isas
from oddsmith.backends.weights import NATIVE_BLOCK_FORMATS, BlockWeight, FloatWeight, GroupedWeight

GROUPED = [
    ("uint4", 32, "float16", True),
    ("uint4", 128, "bfloat16", False),
    ("uint4", 96, "float16", True),
    ("uint8", 64, "float16", True),
    ("uint8", 10**6, "float32", False),
    ("e2m1", 32, "bfloat16", False),
    ("e4m3", 128, "float32", False),
]
FORMATS = [*NATIVE_BLOCK_FORMATS, *GROUPED]


@pytest.fixture(scope="module", params=supported_isas())
def isa(request):
    return request.param


def random_blocks(rng, name, outputs, inputs, extreme):
    """Random bytes, less the blocks that stand for absurd values."""
    kind = gguf.GGMLQuantizationType[name]
    size, size_in_bytes = gguf.GGML_QUANT_SIZES[kind]
    inputs, kept = -(-inputs // size) * size, []
    while sum(map(len, kept)) < outputs * inputs // size:
        blocks = rng.integers(0, 256, (2000, size_in_bytes), np.uint8)
        if extreme:
            blocks = np.where(rng.random(blocks.shape) < 0.1, blocks, rng.choice(np.uint8([0, 255]), (2000, 1)))
        with np.errstate(all="ignore"):
            values = gguf.dequantize(blocks, kind)
            kept.append(blocks[(np.ptp(values, axis=1) > 1e-4) & (np.abs(values).max(1) < 100)])
    return BlockWeight(name, np.vstack(kept)[: outputs * inputs // size].reshape(outputs, -1), inputs)


def random_weight(format, outputs, inputs, extreme=False):
    """An extreme one has mostly the lowest and highest codes, which give the largest sums."""
    rng = np.random.default_rng([outputs, inputs])
    if isinstance(format, str):
        return random_blocks(rng, format, outputs, inputs, extreme)
    codes, group, scale_type, has_zeros = format
    limit, groups = 16 if codes in ("uint4", "e2m1") else 256, -(-inputs // group)
    data = rng.integers(0, limit, (outputs, inputs), np.uint8)
    if codes == "e4m3":
        data[data & 0x7F == 0x7F] = 1
    values = rng.standard_normal((outputs, groups), np.float32) / limit
    stored = (values.view(np.uint32) >> 16).astype(np.uint16) if scale_type == "bfloat16" else values.astype(scale_type)
    zeros = rng.integers(0, limit, (outputs, groups), np.uint8) if has_zeros else None
    return GroupedWeight(codes, data, group, FloatWeight(scale_type, stored), zeros)


def inputs_for(weight, rows=141):
    return np.random.default_rng(1).standard_normal((rows, weight.shape[1]), np.float32)


def rounded(x):
    groups = np.pad(x, [(0, 0), (0, -x.shape[1] % 32)]).reshape(len(x), -1, 32)
    scales = np.abs(groups).max(2, keepdims=True) / np.float32(127)
    values = np.rint(groups * (1 / np.maximum(scales, 1e-30))) * scales.astype(np.float64)
    return values.reshape(len(x), -1)[:, : x.shape[1]]


@pytest.mark.parametrize("format", FORMATS, ids=str)
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 3), (37, 190), (70, 600)])
def test_float32_gives_the_bits_of_the_dequantised_weights(isa, format, outputs, inputs):
    ops, weight = Eager(isa), random_weight(format, outputs, inputs)
    x, exact, bias = inputs_for(weight), weight.widened(), np.linspace(-1, 1, outputs, dtype=np.float32)
    layer, expected = ops.linear([weight], bias), ops.run(ops.linear([exact], bias), x)
    np.testing.assert_array_equal(ops.backend.embed(layer, list(range(outputs))), exact)
    for rows in [*range(14), len(x)]:
        np.testing.assert_array_equal(ops.run(layer, x[:rows]), expected[:rows])


@pytest.mark.parametrize("format", FORMATS[:-1], ids=str)
@pytest.mark.parametrize(("outputs", "inputs", "extreme"), [(1, 3, False), (37, 190, True), (70, 600, False)])
def test_int8_rounds_only_the_inputs(isa, format, outputs, inputs, extreme):
    ops, plain = Eager(isa, 3, None, "float32", "int8"), Eager(isa, 1, None, "float32", "int8", byte_dot=False)
    weight = random_weight(format, outputs, inputs, extreme)
    x, exact = inputs_for(weight), weight.widened().astype(np.float64)
    x[0], x[1], x[2], x[3, 0] = 1, -1, 0, np.nan
    layer, plain_layer = ops.linear([weight], None), plain.linear([weight], None)
    together = ops.run(layer, x)
    assert np.isnan(together[3]).all()
    bound = 2**-21 * np.abs(x).sum(1, keepdims=True) * np.abs(exact).max(1)
    assert not (np.abs(together - rounded(x) @ exact.T) > bound).any()
    assert np.isfinite(np.delete(together, 3, 0)).all()
    for rows in [*range(14), len(x)]:
        np.testing.assert_array_equal(ops.run(layer, x[:rows]), together[:rows])
        np.testing.assert_array_equal(plain.run(plain_layer, x[:rows]), together[:rows])


@pytest.mark.parametrize("activations", ["float32", "int8"])
@pytest.mark.parametrize("formats", [("Q4_K", "Q4_K"), ("Q4_K", "Q6_K"), ("Q8_0", "Q2_K"), ("IQ4_XS", GROUPED[-1])])
def test_a_fused_matrix_may_mix_formats(isa, formats, activations):
    ops = Eager(isa, 3, None, "float32", activations)
    parts, bias = [random_weight(format, 21, 512) for format in formats], np.linspace(-1, 1, 42, dtype=np.float32)
    x = inputs_for(parts[0], 9) / 100
    gates, values = ops.run(ops.linear(parts[:1], bias[:21], "silu"), x), ops.run(ops.linear(parts[1:], bias[21:]), x)
    np.testing.assert_array_equal(ops.run(ops.linear(parts, bias, "silu", True), x), gates * values)
    total = np.ones((9, 42), np.float32)
    apart = np.hstack([ops.run(ops.linear([part], None), x) for part in parts])
    np.testing.assert_array_equal(ops.run(ops.linear(parts, None).add_to, total, x), total + apart)


@pytest.mark.parametrize("format", NATIVE_BLOCK_FORMATS)
def test_weights_stay_quantised(isa, format):
    ops, weight = Eager(isa), random_weight(format, 64, 512)
    ops.linear([weight], None)
    assert ops.backend._packer._used <= 1.06 * weight.data.nbytes


def test_bindings_refuse_what_would_read_out_of_bounds(isa):
    ops = Eager(isa, 1)
    module, pool = ops.kernels.module, ops.kernels.pool
    blocks, groups = random_weight("Q4_K", 4, 256), random_weight(GROUPED[0], 4, 256)
    scales, layouts = groups.scales.data, module.Layout
    grouped_layout = layouts.of_groups(module.Codes.uint4, module.FloatType.float16, 32, True)

    def matrix(layout, inputs=256, gated=False, arithmetic=module.Arithmetic.float):
        return module.Matrix(layout, arithmetic, 4, inputs, gated, lambda size: np.zeros(size, np.uint8))

    def layer(*matrices, gated=False):
        return module.Linear(matrices, gated, None, module.Activation.none)

    of_blocks, of_groups = matrix(layouts.of_blocks("Q4_K")), matrix(grouped_layout)
    for call, message in [
        (lambda: layouts.of_blocks("Q2_K"), "no kernel"),
        (lambda: layouts.of_groups(module.Codes.uint4, module.FloatType.float16, 96, False), "a block has"),
        (lambda: matrix(layouts.of_floats(module.FloatType.float16), arithmetic=module.Arithmetic.int8), "integer"),
        (lambda: pool.pack_blocks(of_blocks, 1, "Q4_K", blocks.data), "outside"),
        (lambda: pool.pack_blocks(of_blocks, 0, "Q4_0", blocks.data), "another layout"),
        (lambda: pool.pack_blocks(of_blocks, 0, "Q4_K", blocks.data[:, 1:]), "wrong width"),
        (lambda: pool.pack_blocks(matrix(layouts.of_blocks("Q4_K"), 288), 0, "Q4_K", blocks.data), "wrong width"),
        (lambda: pool.pack_floats(of_blocks, 0, module.FloatType.float32, blocks.widened()), "another layout"),
        (lambda: pool.pack_groups(of_blocks, 0, groups.data, scales, None), "another layout"),
        (lambda: pool.pack_groups(of_groups, 0, groups.data, scales, None), "another layout"),
        (lambda: pool.pack_groups(of_groups, 0, groups.data[:, 1:], scales, groups.zeros), "wrong width"),
        (lambda: pool.pack_groups(of_groups, 0, groups.data, scales[1:], groups.zeros), "wrong shape"),
        (lambda: pool.pack_groups(of_groups, 0, groups.data, scales, groups.zeros[1:]), "wrong shape"),
        (lambda: pool.pack_groups(of_groups, 0, groups.data, groups.zeros, groups.zeros), "item size"),
        (lambda: layer(), "needs a matrix"),
        (lambda: layer(of_blocks, matrix(grouped_layout, 32)), "different widths"),
        (lambda: layer(of_blocks, matrix(grouped_layout, gated=True)), "sole matrix"),
        (lambda: layer(of_blocks, of_groups, of_blocks, gated=True), "both gates and values"),
        (lambda: ops.backend.embed(layer(of_blocks, of_groups), [7]), "one layout"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
