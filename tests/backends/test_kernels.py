"""The model's kernels against NumPy in float64, on each instruction set that this CPU has."""

import functools
import itertools
import math
import operator
import os
import threading

import numpy as np
import pytest
from eager import Eager
from reference import ACTIVATIONS, ATTENTION_SHAPES, log_softmax, plain_attention

from oddsmith.backends.interface import AttentionShape, Batch, Routing, Span
from oddsmith.backends.native.kernels import Kernels, supported_isas
from oddsmith.backends.paging import KVPages


@pytest.fixture(scope="module", params=supported_isas())
def isa(request):
    return request.param


@pytest.fixture(scope="module")
def ops(isa):
    return Eager(isa)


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
    layer = ops.linear([weight[:3], np.asfortranarray(weight[3:])], bias)
    together = ops.run(layer, x)
    # Rounding errors in a sum grow about as the root of its length, times its size.
    bound = 2**-23 * math.sqrt(inputs + 1) * (np.abs(x) @ np.abs(exact).T + np.abs(bias))
    assert (np.abs(together - (x @ exact.T + bias)) <= bound).all()
    for rows in range(14):
        np.testing.assert_array_equal(ops.run(layer, x[5 : 5 + rows]), together[5 : 5 + rows])
    total = normal(70, outputs, seed=2)
    np.testing.assert_array_equal(ops.run(layer.add_to, total, x), total + together)
    np.testing.assert_array_equal(ops.backend.embed(layer, [outputs - 1, 0]), exact[[-1, 0]])


def test_long_sums_keep_small_terms(ops):
    x = np.full((1, 4096), 2**-25, np.float32)
    x[0, 0] = 1  # Added to this one by one, each of the others would round away.
    (total,) = ops.run(ops.linear([np.ones_like(x)], None), x)[0]
    assert total == pytest.approx(1 + 2**-13, abs=2**-18)


def test_every_float16_widens_exactly(ops):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16).reshape(256, 256)
    np.testing.assert_array_equal(ops.backend.embed(ops.linear([halves], None), list(range(256))), halves)


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(ops, name, gated):
    x = np.concatenate([np.linspace(-12, 12, 97), [-1e4, -100, 100, 1e4]]).astype(np.float32)[:, None]
    weight, bias = normal(42, 1), normal(42)
    inner = (x.astype(np.float64) @ weight.T + bias).astype(np.float32).astype(np.float64)
    expected = ACTIVATIONS[name](inner[:, :21]) * inner[:, 21:] if gated else ACTIVATIONS[name](inner)
    actual = ops.run(ops.linear([weight], bias, name, gated), x)
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("centered", [False, True])
@pytest.mark.parametrize("width", [1, 5, 16, 37, 1001])
def test_norm(ops, width, centered):
    x, weight, bias = normal(21, width) + 3, normal(width), normal(width, seed=1) if centered else None
    deviation = x - x.mean(1, np.float64, keepdims=True) * centered
    expected = deviation / np.sqrt((deviation**2).mean(1, keepdims=True) + 1e-5) * weight + (bias if centered else 0)
    np.testing.assert_allclose(ops.run(ops.backend.norm(weight, bias, 1e-5, centered), x), expected, atol=1e-5)


def test_head_norms_and_soft_cap(ops):
    x, weights = normal(9, 7 * 10), normal(2, 10)
    heads = x.reshape(9, 7, 10).astype(np.float64)
    heads[:, :5] *= weights[[0, 0, 0, 1, 1]] / np.sqrt((heads[:, :5] ** 2).mean(2, keepdims=True) + 1e-5)
    norms = [ops.backend.norm(weight, None, 1e-5, False) for weight in weights]
    normed = ops.run(lambda qkv: norms[1].on_heads(norms[0].on_heads(qkv, 0, 3), 3, 2), x)
    np.testing.assert_allclose(normed, heads.reshape(9, -1), atol=1e-5)
    capped = ops.run(lambda logits: ops.backend.soft_cap(logits, 30), x**7)
    np.testing.assert_allclose(capped, 30 * np.tanh(x.astype(np.float64) ** 7 / 30), atol=1e-5)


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
    ops, plain = Eager(isa, 3, "int8", "float32", "int8"), Eager(isa, 1, "int8", "float32", "int8", byte_dot=False)
    weight, exact = stored_as(dtype, normal(outputs, inputs))
    bias, x = normal(outputs), normal(70, inputs, seed=1)
    x[0], x[1], x[2, 0] = 0, 1, np.nan
    layer = ops.linear([weight[:3], np.asfortranarray(weight[3:])], bias)
    together, rounded = ops.run(layer, x), in_groups(exact, stored_scale=True)
    assert np.isnan(together[2]).all()
    np.testing.assert_allclose(together, in_groups(x, stored_scale=False) @ rounded.T + bias, atol=1e-4)
    np.testing.assert_array_equal(plain.run(plain.linear([weight], bias), x), together)
    for rows in range(14):
        np.testing.assert_array_equal(ops.run(layer, x[5 : 5 + rows]), together[5 : 5 + rows])
    np.testing.assert_array_equal(ops.backend.embed(layer, [outputs - 1, 0]), rounded[[-1, 0]])


@pytest.mark.parametrize("cache_dtype", ["float32", "float16"])
@pytest.mark.parametrize("shape", ATTENTION_SHAPES)
def test_attention(isa, shape, cache_dtype):
    ops = Eager(isa, 3, None, cache_dtype)
    width = (shape.query_heads + 2 * shape.kv_heads) * shape.head_dim
    long, short = normal(539, width), normal(5, width)
    spare, *blocks = np.random.default_rng(0).permutation(35).tolist()

    attend = functools.partial(ops.attend, ops.backend.attention(shape, 1))

    whole = attend(ops.cache(shape, 35), np.vstack([short, long]), Span(0, 5, [spare]), Span(0, 539, blocks))
    # A key on the edge between two float16 values can round either way.
    tolerance = 1e-5 if cache_dtype == "float32" else 1e-3
    np.testing.assert_allclose(whole[:5], plain_attention(shape, short, cache_dtype), atol=tolerance)
    np.testing.assert_allclose(whole[5:], plain_attention(shape, long, cache_dtype), atol=tolerance)

    # In pieces, over what a failed request left behind, and with a last token that is NaN.
    cache = ops.cache(shape, 35)
    cache._region.memory[:], long[-1] = 0xFF, np.nan
    cuts = itertools.pairwise([0, 1, 16, 17, 20, 131, 253, 258, 259, 511, 512, 513, 532, 539])
    pieces = [attend(cache, long[start:end], Span(start, end - start, blocks)) for start, end in cuts]
    np.testing.assert_array_equal(np.vstack(pieces)[:-1], whole[5:-1])


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize("shape", ATTENTION_SHAPES)
def test_a_shared_prefix_changes_no_bits(isa, shape, threads):
    """Spans branch off one text at various blocks, and go on for various lengths."""
    ops, rng = Eager(isa, threads), np.random.default_rng(threads)
    attend = functools.partial(ops.attend, ops.backend.attention(shape, 1), ops.cache(shape, 400))
    width, free = (shape.query_heads + 2 * shape.kv_heads) * shape.head_dim, itertools.count(34)
    attend(normal(544, width), Span(0, 544, list(range(34))))
    spans, rows = [], []
    for seed, shared in enumerate(rng.choice([0, 2, 15, 16, 16, 33, 33, 33, 34], 24).tolist()):
        own, count = int(rng.choice([0, 0, 7, 40, 130])), int(rng.choice([1, 1, 1, 4]))
        blocks = [*range(shared), *itertools.islice(free, (own + count + 15) // 16)]
        attend(normal(own, width, seed=seed), Span(16 * shared, own, blocks))
        spans.append(Span(16 * shared + own, count, blocks))
        rows.append(normal(count, width, seed=seed))
    together = attend(np.vstack(rows), *spans)
    np.testing.assert_array_equal(together, np.vstack(list(map(attend, rows, spans))))


def test_the_cache_rounds_to_float16_as_numpy_does(isa):
    ops, shape = Eager(isa, 1, None, "float16"), AttentionShape(1, 1, 4096, 1.0)
    halves = np.arange(0x7BFF, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (halves[:-1] + halves[1:]) / 2
    values = np.concatenate([halves, -ties, np.nextafter(ties, 1e9), [65519, 65520, 1e9, np.nan]], dtype=np.float32)
    values = np.resize(values, (24, 4096))
    attention, spans = ops.backend.attention(shape, 0), [Span(0, 1, [block]) for block in range(24)]
    seen = ops.attend(attention, ops.cache(shape, 24, layers=1), np.pad(values, [(0, 0), (8192, 0)]), *spans)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(seen, values.astype(np.float16))


def test_bindings_refuse_what_would_read_out_of_bounds(isa):
    ops, shape = Eager(isa, 1), AttentionShape(2, 1, 4, 1.0, ())
    backend, pool, module = ops.backend, ops.kernels.pool, ops.kernels.module
    layer, row, attention = ops.linear([normal(4, 3)], None), normal(9), backend.attention(shape, 0)
    cache, qkv, traced = ops.cache(shape, 2, layers=1), normal(1, 16), []

    def matrix(allocate):
        return module.Matrix(
            module.Layout.of_floats(module.FloatType.float32), module.Arithmetic.float, 4, 3, False, allocate
        )

    def attend(span, attention=attention, cache=cache, qkv=qkv):
        ops.attend(attention, cache, qkv, span)

    packed, program = (
        matrix(lambda size: np.zeros(size, np.uint8)),
        module.Program(lambda x: traced.append(x) or x, [3]),
    )
    square, sliding = ops.linear([normal(3, 3)], None), ops.executor((KVPages(1, 4, 5),), 2, slides=True)
    wider = AttentionShape(2, 2, 4, 1.0)
    for call, message in [
        (lambda: ops.run(layer, normal(1, 4)), "wrong width"),
        (lambda: ops.linear([normal(4, 3)], normal(3)), "wrong length"),
        (lambda: ops.run(layer.add_to, normal(2, 4), normal(1, 3)), "wrong shape"),
        (lambda: ops.run(layer.add_to, normal(1, 3), normal(1, 3)), "wrong shape"),
        (lambda: backend.embed(layer, [4]), "outside"),
        (lambda: backend.embed(layer, [-1]), "outside"),
        (lambda: pool.pack_floats(packed, 2, module.FloatType.float32, normal(3, 3)), "outside"),
        (lambda: pool.pack_floats(packed, 0, module.FloatType.float32, normal(4, 3).astype(np.float16)), "item size"),
        (lambda: matrix(lambda size: np.zeros(9, np.uint8)), "too small"),
        (lambda: ops.run(backend.norm(normal(3), None, 1e-5, False), normal(1, 4)), "wrong length"),
        (
            lambda: ops.run(lambda x: backend.norm(normal(4), None, 1e-5, False).on_heads(x, 1, 2), normal(1, 8)),
            "outside",
        ),
        (lambda: module.Program(lambda x: x.__iadd__(traced[0]), [3]), "different programs"),
        (lambda: module.Program(lambda x: traced[0], [3]), "another program"),
        (lambda: layer(traced[0]), "finished"),
        (lambda: program.run(pool, [normal(1, 4)], None), "wrong shape"),
        (lambda: program.run(pool, [], None), "number of inputs"),
        (
            lambda: ops.run(backend.experts([(square, square)] * 2, Routing(1, True)), *[normal(1, 3)] * 2),
            "wrong shape",
        ),
        (lambda: backend.experts([(square, square)], Routing(1, True, bias=normal(2))), "wrong length"),
        (lambda: backend.experts([(layer, layer)] * 4, Routing(5, True)), "out of range"),
        (lambda: backend.experts([(layer, layer)] * 4, Routing(1, True)), "wrong shape"),
        (lambda: ops.run(operator.imul, normal(1, 3), normal(1, 2)), "wrong shape"),
        (lambda: ops.run(lambda x: backend.columns(x, 2, 2), normal(1, 3)), "outside"),
        (lambda: ops.run(lambda x: attention(x, None), qkv), "no step"),
        (lambda: backend.attention(shape, 0, normal(3)), "wrong length"),
        (lambda: attend(Span(0, 1, [0]), cache=sliding), "too few windows"),
        (lambda: attend(Span(16, 1, [0, 1], [[1]]), cache=sliding), "too few windows"),
        (lambda: attend(Span(0, 1, [0], [[2]]), cache=sliding), "outside"),
        (lambda: attend(Span(0, 1, [0]), Eager(isa).backend.attention(wider, 0), qkv=normal(1, 24)), "wrong heads"),
        (lambda: attend(Span(16, 1, [0])), "too few blocks"),
        (lambda: attend(Span(-1, 1, [0])), "out of range"),
        (lambda: attend(Span(0, 1, [2])), "outside"),
        (lambda: attend(Span(0, 1, [-1])), "negative"),
        (lambda: attend(Span(0, 2, [0])), "wrong shape"),
        (lambda: attend(Span(0, 1, [0]), backend.attention(shape, 1)), "outside"),
        (
            lambda: attend(Span(0, 1, [0]), backend.attention(wider, 0), ops.cache(shape, 2, 1), normal(1, 24)),
            "wrong shape",
        ),
        (lambda: backend.attention(AttentionShape(2, 1, 4, 1.0, (1.0,) * 3), 0), "frequencies"),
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
    ops = Eager(isa, threads)
    layer, x = ops.linear([normal(300, 40)], None), normal(20, 40)
    return lambda: ops.run(layer, x).tobytes()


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


def test_a_compiled_layer_gives_the_bits_of_its_ops(isa):
    ops, shape = Eager(isa), AttentionShape(2, 1, 10, 0.3, (1.0, 0.1))
    norm, head_norm = (ops.backend.norm(normal(size), None, 1e-5, False) for size in (21, 10))
    qkv, out = ops.linear([normal(40, 21)], normal(40)), ops.linear([normal(21, 20)], None)
    attention, cache = ops.backend.attention(shape, 1), ops.cache(shape, 3)

    def layer(x, call):
        heads = call(lambda y: head_norm.on_heads(y, 0, 3), call(qkv, call(norm, x)))
        attended = call(lambda y: attention(y, None), heads)
        return call(operator.iadd, call(out.add_to, x, attended), call(norm, call(out, attended)))

    compiled = ops.backend.compile(lambda x, step: layer(x, operator.call), 21)
    for rows in (1, 37):
        step = cache.step(Batch([], [], [Span(0, rows, [2, 0, 1])]))
        one_by_one = layer(normal(rows, 21), functools.partial(ops.run, step=step))
        np.testing.assert_array_equal(compiled(normal(rows, 21), step), one_by_one)


@pytest.mark.parametrize("sigmoid", [False, True])
@pytest.mark.parametrize("normalized", [False, True])
def test_experts(ops, normalized, sigmoid):
    router, inners, outs = normal(7, 21), normal(7, 2 * 33, 21) / 4, normal(7, 21, 33) / 4
    pairs = [(ops.linear([a], None, "silu", True), ops.linear([b], None)) for a, b in zip(inners, outs, strict=True)]
    bias, scales = normal(7, seed=2) * sigmoid, normal(7, seed=3)
    experts, route = (
        ops.backend.experts(pairs, Routing(3, normalized, sigmoid, bias, scales)),
        ops.linear([router], None),
    )
    total, x = normal(40, 21, seed=1), normal(40, 21)
    x[0] = np.nan

    expected = total.astype(np.float64)
    for row, given in zip(expected[1:], x[1:].astype(np.float64), strict=True):
        weights = ACTIVATIONS["sigmoid"](router @ given) if sigmoid else np.exp(log_softmax(router @ given))
        chosen = np.argsort(-weights - bias)[:3]
        for number in chosen:
            gates, values = np.split(inners[number] @ given, 2)
            share = scales[number] * weights[number] / (weights[chosen].sum() + 1e-6 * sigmoid if normalized else 1)
            row += share * (outs[number] @ (ACTIVATIONS["silu"](gates) * values))

    def add_to(total, x):
        return experts.add_to(total, x, route(x))

    together = ops.run(add_to, total, x)
    assert np.isnan(together[0]).all()
    np.testing.assert_allclose(together[1:], expected[1:], atol=2e-5)
    for rows in range(1, 5):
        np.testing.assert_array_equal(ops.run(add_to, total[5 : 5 + rows], x[5 : 5 + rows]), together[5 : 5 + rows])
