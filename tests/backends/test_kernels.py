"""The model's kernels against NumPy in float64, on each instruction set that this CPU has."""

import itertools
import math
import os
import threading

import numpy as np
import pytest
from reference import ATTENTION_SHAPES, plain_attention

from oddsmith.backends.interface import AttentionShape, CacheShape, Span
from oddsmith.backends.native.backend import NativeOps
from oddsmith.backends.native.kernels import Kernels, supported_isas

ACTIVATIONS = {
    "none": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "silu": lambda x: x * (1 + np.tanh(x / 2)) / 2,
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
}


@pytest.fixture(scope="module", params=supported_isas())
def isa(request):
    return request.param


@pytest.fixture(scope="module")
def ops(isa):
    return NativeOps(Kernels(3, isa))


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def stored_as(dtype, values):
    """Weights as a checkpoint holds them, and their exact values."""
    if dtype == "bfloat16":
        bits = values.view(np.uint32) & 0xFFFF0000
        return (bits >> 16).astype(np.uint16), bits.view(np.float32).astype(np.float64)
    return values.astype(dtype), values.astype(dtype).astype(np.float64)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (7, 3), (17, 65), (33, 130), (150, 2500)])
def test_linear(ops, dtype, outputs, inputs):
    weight, exact = stored_as(dtype, normal(outputs, inputs))
    bias, x = normal(outputs), normal(70, inputs, seed=1)
    layer = ops.load_linear([weight[:3], np.asfortranarray(weight[3:])], bias)
    together = ops.linear(x, layer)
    # Rounding errors in a sum grow about as the root of its length, times its size.
    bound = 2**-23 * math.sqrt(inputs + 1) * (np.abs(x) @ np.abs(exact).T + np.abs(bias))
    assert (np.abs(together - (x @ exact.T + bias)) <= bound).all()
    for rows in range(14):
        np.testing.assert_array_equal(ops.linear(x[5 : 5 + rows], layer), together[5 : 5 + rows])
    total = normal(70, outputs, seed=2)
    np.testing.assert_array_equal(ops.add_linear(total.copy(), x, layer), total + together)
    np.testing.assert_array_equal(ops.embed(layer, [outputs - 1, 0]), exact[[-1, 0]])


def test_long_sums_keep_small_terms(ops):
    x = np.full((1, 4096), 2**-25, np.float32)
    x[0, 0] = 1  # Added to this one by one, each of the others would round away.
    (total,) = ops.linear(x, ops.load_linear([np.ones_like(x)], None))[0]
    assert total == pytest.approx(1 + 2**-13, abs=2**-18)


def test_every_float16_widens_exactly(ops):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16).reshape(256, 256)
    np.testing.assert_array_equal(ops.embed(ops.load_linear([halves], None), list(range(256))), halves)


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(ops, name, gated):
    x = np.concatenate([np.linspace(-12, 12, 97), [-1e4, -100, 100, 1e4]]).astype(np.float32)[:, None]
    weight, bias = normal(42, 1), normal(42)
    inner = (x.astype(np.float64) @ weight.T + bias).astype(np.float32).astype(np.float64)
    expected = ACTIVATIONS[name](inner[:, :21]) * inner[:, 21:] if gated else ACTIVATIONS[name](inner)
    actual = ops.linear(x, ops.load_linear([weight], bias, name, gated))
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("centered", [False, True])
@pytest.mark.parametrize("width", [1, 5, 16, 37, 1001])
def test_norm(ops, width, centered):
    x, weight, bias = normal(21, width) + 3, normal(width), normal(width, seed=1) if centered else None
    deviation = x - x.mean(1, np.float64, keepdims=True) * centered
    expected = deviation / np.sqrt((deviation**2).mean(1, keepdims=True) + 1e-5) * weight + (bias if centered else 0)
    np.testing.assert_allclose(ops.norm(x, ops.load_norm(weight, bias, 1e-5, centered)), expected, atol=1e-5)


def test_head_norms_and_soft_cap(ops):
    x, weights = normal(9, 7 * 10), normal(2, 10)
    heads = x.reshape(9, 7, 10).astype(np.float64)
    heads[:, :5] *= weights[[0, 0, 0, 1, 1]] / np.sqrt((heads[:, :5] ** 2).mean(2, keepdims=True) + 1e-5)
    norms = [ops.load_norm(weight, None, 1e-5, False) for weight in weights]
    np.testing.assert_allclose(
        ops.norm_heads(x.copy(), AttentionShape(3, 2, 10, 1), *norms), heads.reshape(9, -1), atol=1e-5
    )
    np.testing.assert_allclose(ops.soft_cap(x**7, 30), 30 * np.tanh(x.astype(np.float64) ** 7 / 30), atol=1e-5)


def in_groups(values, stored_scale):
    """Rounded to 8 bits in groups of 32: the integers and their scales."""
    groups = np.pad(values.astype(np.float32), [(0, 0), (0, -values.shape[1] % 32)]).reshape(len(values), -1, 32)
    scales = np.abs(groups).max(2, keepdims=True) / np.float32(127)
    if stored_scale:
        scales = ((scales.view(np.uint32) + 0xFFFF) & 0xFFFF0000).view(np.float32)
    rounded = np.rint(groups * (1 / np.maximum(scales, 1e-30))) * scales.astype(np.float64)
    return rounded.reshape(len(values), -1)[:, : values.shape[1]]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (7, 3), (17, 65), (150, 2500)])
def test_int8(isa, dtype, outputs, inputs):
    ops, plain = NativeOps(Kernels(3, isa), "int8"), NativeOps(Kernels(1, isa), "int8")
    plain._arithmetic = "int8"  # Without the CPU's dot product of bytes.
    weight, exact = stored_as(dtype, normal(outputs, inputs))
    bias, x = normal(outputs), normal(70, inputs, seed=1)
    x[0], x[1], x[2, 0] = 0, 1, np.nan
    layer = ops.load_linear([weight[:3], np.asfortranarray(weight[3:])], bias)
    together, rounded = ops.linear(x, layer), in_groups(exact, stored_scale=True)
    assert np.isnan(together[2]).all()
    np.testing.assert_allclose(together, in_groups(x, stored_scale=False) @ rounded.T + bias, atol=1e-4)
    np.testing.assert_array_equal(plain.linear(x, plain.load_linear([weight], bias)), together)
    for rows in range(14):
        np.testing.assert_array_equal(ops.linear(x[5 : 5 + rows], layer), together[5 : 5 + rows])
    np.testing.assert_array_equal(ops.embed(layer, [outputs - 1, 0]), rounded[[-1, 0]])


@pytest.mark.parametrize("cache_dtype", ["float32", "float16"])
@pytest.mark.parametrize("shape", ATTENTION_SHAPES)
def test_attention(isa, shape, cache_dtype):
    ops, cache_shape = NativeOps(Kernels(3, isa), None, cache_dtype), CacheShape(2, shape.kv_heads, shape.head_dim)
    width = (shape.query_heads + 2 * shape.kv_heads) * shape.head_dim
    long, short = normal(539, width), normal(5, width)
    spare, *blocks = np.random.default_rng(0).permutation(35).tolist()

    def attend(cache, qkv, *spans):
        return ops.attention(qkv, ops.plan_attention(shape, spans), cache, 1)

    whole = attend(ops.new_cache(cache_shape, 35), np.vstack([short, long]), Span(0, 5, [spare]), Span(0, 539, blocks))
    # A key on the edge between two float16 values can round either way.
    tolerance = 1e-5 if cache_dtype == "float32" else 1e-3
    np.testing.assert_allclose(whole[:5], plain_attention(shape, short, cache_dtype), atol=tolerance)
    np.testing.assert_allclose(whole[5:], plain_attention(shape, long, cache_dtype), atol=tolerance)

    # In pieces, over what a failed request left behind, and with a last token that is NaN.
    cache = ops.new_cache(cache_shape, 35)
    cache.region.memory[:], long[-1] = 0xFF, np.nan
    cuts = itertools.pairwise([0, 1, 16, 17, 20, 131, 253, 258, 259, 511, 512, 513, 532, 539])
    pieces = [attend(cache, long[start:end], Span(start, end - start, blocks)) for start, end in cuts]
    np.testing.assert_array_equal(np.vstack(pieces)[:-1], whole[5:-1])


def test_the_cache_rounds_to_float16_as_numpy_does(isa):
    ops, shape = NativeOps(Kernels(1, isa), None, "float16"), AttentionShape(1, 1, 4096, 1.0)
    halves = np.arange(0x7BFF, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (halves[:-1] + halves[1:]) / 2
    values = np.concatenate([halves, -ties, np.nextafter(ties, 1e9), [65519, 65520, 1e9, np.nan]], dtype=np.float32)
    values = np.resize(values, (24, 4096))
    plan = ops.plan_attention(shape, [Span(0, 1, [block]) for block in range(24)])
    seen = ops.attention(np.pad(values, [(0, 0), (8192, 0)]), plan, ops.new_cache(CacheShape(1, 1, 4096), 24), 0)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(seen, values.astype(np.float16))


def test_bindings_refuse_what_would_read_out_of_bounds(isa):
    kernels = Kernels(1, isa)
    ops, pool, module = NativeOps(kernels), kernels.pool, kernels.module
    layer, row = ops.load_linear([normal(4, 3)], None), normal(9)
    shape = AttentionShape(2, 1, 4, 1.0, ())
    cache, qkv = ops.new_cache(CacheShape(1, 1, 4), 2), normal(1, 16)

    def attend(span, qkv=qkv, cache=cache, layer=0):
        ops.attention(qkv, ops.plan_attention(shape, [span]), cache, layer)

    for call, message in [
        (lambda: ops.linear(normal(1, 4), layer), "wrong width"),
        (lambda: ops.linear(normal(1, 3), layer._replace(bias=normal(3))), "wrong length"),
        (lambda: ops.add_linear(normal(2, 4), normal(1, 3), layer), "wrong shape"),
        (lambda: ops.embed(layer, [4]), "outside"),
        (lambda: ops.embed(layer, [-1]), "outside"),
        (lambda: pool.pack(layer.matrix, 2, normal(3, 3)), "outside"),
        (lambda: pool.pack(layer.matrix, 0, normal(4, 3).astype(np.float16)), "item size"),
        (
            lambda: module.Matrix(
                module.WeightType.float32, module.Arithmetic.float, 9, 9, False, lambda _: np.zeros(9, np.uint8)
            ),
            "too small",
        ),
        (lambda: ops.norm(normal(1, 4), ops.load_norm(normal(3), None, 1e-5, False)), "wrong length"),
        (lambda: pool.norm_heads(normal(1, 8), 1, 2, normal(4), None, 1e-5, False), "outside"),
        (lambda: module.Program(3).add(0, 1), "no such tensor"),
        (lambda: module.Program(4).linear(0, *layer), "wrong width"),
        (lambda: module.Program(3).add_linear(0, 0, layer.matrix, None), "wrong shape"),
        (lambda: module.Program(16).run(pool, qkv, ops.plan_attention(shape, []), cache.blocks, 0), "wrong heads"),
        (lambda: attend(Span(16, 1, [0])), "too few blocks"),
        (lambda: attend(Span(-1, 1, [0])), "out of range"),
        (lambda: attend(Span(0, 1, [2])), "outside"),
        (lambda: attend(Span(0, 1, [-1])), "negative"),
        (lambda: attend(Span(0, 2, [0])), "wrong shape"),
        (lambda: attend(Span(0, 1, [0]), layer=1), "outside"),
        (lambda: attend(Span(0, 1, [0]), cache=ops.new_cache(CacheShape(1, 2, 4), 2)), "wrong shape"),
        (lambda: ops.plan_attention(AttentionShape(2, 1, 4, 1.0, (1.0,) * 3), []), "frequencies"),
        (lambda: pool.summarize([row], [9], 0), "outside"),
        (lambda: pool.summarize([row], [0], 10), "shorter"),
        (lambda: pool.summarize([row], [], 0), "one token"),
        (lambda: pool.draw([row[:0]], [(1, 0, 0, 1, 0.5, False)]), "empty"),
        (lambda: pool.draw([row], [(math.nan, 0, 0, 1, 0.5, False)]), "out of range"),
        (lambda: module.mask(row, b"\xff"), "too short"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def product_on(isa, threads):
    ops = NativeOps(Kernels(threads, isa))
    layer, x = ops.load_linear([normal(300, 40)], None), normal(20, 40)
    return lambda: ops.linear(x, layer).tobytes()


def test_any_number_of_threads_and_callers_give_the_same_bits(isa):
    results = [product_on(isa, 1)()]
    for threads in (2, 7):
        product = product_on(isa, threads)
        callers = [threading.Thread(target=lambda f=product: results.extend(f() for _ in range(100))) for _ in range(3)]
        for caller in callers:
            caller.start()
        for caller in callers:
            caller.join()
    assert len(results) == 601
    assert len(set(results)) == 1


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_pool_survives_fork(isa):
    product = product_on(isa, 2)
    expected = product()
    if (child := os.fork()) == 0:
        os._exit(0 if product() == expected else 1)
    assert os.waitpid(child, 0)[1] == 0
    assert product() == expected


def test_isa_override(monkeypatch):
    monkeypatch.setenv("ODDSMITH_ISA", supported_isas()[-1])
    assert Kernels().isa == supported_isas()[-1]
    monkeypatch.setenv("ODDSMITH_ISA", "mmx")
    with pytest.raises(ValueError, match=f"ODDSMITH_ISA must be one of {supported_isas()[0]}"):
        Kernels()


def test_a_fused_layer_gives_the_bits_of_its_ops(ops):
    shape = AttentionShape(2, 1, 10, 0.3, (1.0, 0.1))
    norm, head_norm = (ops.load_norm(normal(size), None, 1e-5, False) for size in (21, 10))
    qkv, out = ops.load_linear([normal(40, 21)], normal(40)), ops.load_linear([normal(21, 20)], None)

    def layer(ops, x, plan, cache):
        heads = ops.norm_heads(ops.linear(ops.norm(x, norm), qkv), shape, head_norm, head_norm)
        attended = ops.attention(heads, plan, cache, 1)
        return ops.add(ops.add_linear(x, attended, out), ops.norm(ops.linear(attended, out), norm))

    fused, cache = ops.fuse(layer, 21, shape), ops.new_cache(CacheShape(2, 1, 10), 3)
    for rows in (1, 37):
        plan = ops.plan_attention(shape, [Span(0, rows, [2, 0, 1])])
        np.testing.assert_array_equal(fused(normal(rows, 21), plan, cache), layer(ops, normal(rows, 21), plan, cache))
