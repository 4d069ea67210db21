"""The native kernels that carry a state, sinks and clamped gates, on every build that this CPU runs."""

import itertools

import numpy as np
import pytest
from eager import Eager
from reference import ACTIVATIONS, plain_attention, plain_convolution, plain_delta_rule

from oddsmith.backends.interface import AttentionShape, Batch, ConvolutionShape, DeltaShape, Span
from oddsmith.backends.native.kernels import supported_isas
from oddsmith.backends.paging import State

pytestmark = pytest.mark.parametrize("isa", supported_isas())


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def run_every_way(ops, op, state, *inputs):
    """Gives the result for one span, having checked it against pieces that start from saved states."""
    length, pages = len(inputs[0]), 4 * len(state.pieces)
    first, second, third, spare = (own.tolist() for own in np.split(np.random.default_rng(0).permutation(pages), 4))
    cache = ops.executor((state,), pages)
    cache._region.memory[:] = 0xFF

    def run(*spans):
        rows = np.concatenate([np.arange(start, saves[-1][0]) for start, _, saves in spans])
        spans = [Span(start, saves[-1][0] - start, [0] * 9, (), source, saves) for start, source, saves in spans]
        return ops.run(lambda *x: op(*x, None), *(x[rows] for x in inputs), step=cache.step(Batch([], [], spans)))

    whole = run((0, spare, [(3, spare)]), (0, first, [(1, second), (40, third), (length, first)]))[3:]
    np.testing.assert_array_equal(run((40, third, [(length, first)])), whole[40:])
    cuts = itertools.pairwise([1, 2, 3, 37, 70, length])
    pieces = [run((start, second, [(end, second)])) for start, end in cuts]
    np.testing.assert_array_equal(np.vstack(pieces), whole[1:])
    return whole


@pytest.mark.parametrize(("channels", "taps"), [(1, 1), (21, 3), (1030, 7)])
def test_convolution(isa, channels, taps):
    ops, shape = Eager(isa), ConvolutionShape(channels, taps, "silu")
    weight, bias, x = normal(taps, channels), normal(channels), normal(75, channels, seed=1)
    result = run_every_way(ops, ops.backend.convolution(shape, 0, weight, bias), shape.state, x)
    np.testing.assert_allclose(result, ACTIVATIONS["silu"](plain_convolution(weight, bias, x)), atol=1e-5)


@pytest.mark.parametrize("shape", [DeltaShape(1, 1, 1, 1), DeltaShape(2, 6, 9, 83), DeltaShape(2, 4, 128, 128, True)])
def test_delta_rule(isa, shape):
    ops, heads = Eager(isa), shape.value_heads
    rates, biases = -np.geomspace(1e-3, 16, heads, dtype=np.float32), normal(heads)
    qkv, gates = normal(75, shape.qkv_width), normal(75, 2 * heads, seed=1) * 4
    qkv[5], gates[7], gates[8] = 0, 200, -200
    result = run_every_way(ops, ops.backend.delta_rule(shape, 0, rates, biases), shape.state, qkv, gates)
    np.testing.assert_allclose(result, plain_delta_rule(shape, rates, biases, qkv, gates), atol=2e-6)


def test_sinks(isa):
    ops, shape = Eager(isa), AttentionShape(4, 2, 8, 0.4)
    sinks, qkv = np.float32([-200, 0.5, 4, 200]), normal(300, 64)
    result = ops.attend(ops.backend.attention(shape, 0, sinks), ops.cache(shape, 19), qkv, Span(0, 300, [*range(19)]))
    np.testing.assert_allclose(result, plain_attention(shape, qkv, sinks=np.float64(sinks)), atol=1e-5)


@pytest.mark.parametrize("value_type", [np.float32, np.float16])
def test_clamped_swiglu(isa, value_type):
    ops, x = Eager(isa), np.linspace(-30, 30, 41, dtype=np.float32)[:, None]
    gates, values = normal(21, 1), normal(21, 1, seed=1).astype(value_type)
    gate, value = np.minimum(np.float64(x) @ gates.T, 7), np.clip(np.float64(x) @ values.T, -7, 7)
    result = ops.run(ops.linear([gates, values], None, "clamped_swiglu", True), x)
    np.testing.assert_allclose(result, (value + 1) * gate * ACTIVATIONS["sigmoid"](1.702 * gate), atol=1e-5)


def test_bindings_refuse_a_state_that_is_not_there(isa):
    ops, shape = Eager(isa), DeltaShape(1, 2, 4, 4)
    rule = ops.backend.delta_rule(shape, 0, normal(2), normal(2))

    def run(span, state=shape.state):
        step = ops.executor((state,), 4).step(Batch([], [], [span]))
        ops.run(lambda *x: rule(*x, None), normal(2, 16), normal(2, 4), step=step)

    for call, message in [
        (lambda: run(Span(0, 2, [0])), "no state"),
        (lambda: run(Span(0, 2, [0], (), [1, 2])), "not saved"),
        (lambda: run(Span(0, 2, [0], (), [1, 2], [(3, [1, 2])])), "out of order"),
        (lambda: run(Span(0, 2, [0], (), [1, 2], [(2, [1])])), "differ"),
        (lambda: run(Span(0, 2, [0], (), [1, 2], [(2, [1, 4])])), "outside"),
        (lambda: run(Span(0, 2, [0], (), [1, 2], [(2, [1, 2])]), State((64,))), "too few pieces"),
        (lambda: run(Span(0, 2, [0], (), [1, 2], [(2, [1, 2])]), State((16, 16))), "wrong shape"),
        (lambda: ops.backend.delta_rule(shape, 0, normal(3), normal(2)), "wrong length"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
