"""The arithmetic that stands in for libm's: that it is accurate, and that nothing goes around it."""

import ast
import math
import re
import subprocess
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from eager import Eager
from reference import ACTIVATIONS

import oddsmith
from oddsmith.backends.native.kernels import Kernels, supported_isas
from oddsmith.base import portable_math

VARYING = r"(a|arc)?(sin|cos|tan)h?|sincos|exp(2|10|m1)?|log(2|10|1p|addexp)?|erfc?|pow|(float_)?power|hypot|cbrt"
rng = np.random.default_rng(0)


def test_against_libm():
    xs = np.concatenate([rng.uniform(-700, 700, 200), rng.normal(size=200)])
    np.testing.assert_array_max_ulp(portable_math.exp_each(xs), np.exp(xs), 2)
    np.testing.assert_array_max_ulp(np.array(list(map(portable_math.exp, xs))), np.exp(xs), 1)
    np.testing.assert_array_max_ulp(np.array(list(map(portable_math.log, abs(xs)))), np.log(abs(xs)), 1)
    assert portable_math.log_sum_exp(xs.tolist()) == pytest.approx(np.logaddexp.reduce(xs), rel=1e-15)
    assert [portable_math.power(7, exponent) for exponent in (0, 1, 2, -1, 0.5)] == [1, 7, 49, 1 / 7, math.sqrt(7)]


@pytest.mark.filterwarnings("error")
def test_the_ends_of_the_range():
    ends, expected = (
        [-math.inf, -1e300, -800, 0, 800, 1e300, math.inf, math.nan],
        [0, 0, 0, 1, *[math.inf] * 3, math.nan],
    )
    np.testing.assert_array_equal(portable_math.exp_each(ends), expected)
    np.testing.assert_array_equal(list(map(portable_math.exp, ends)), expected)
    assert portable_math.log(0) == portable_math.log_sum_exp([-math.inf] * 2) == -math.inf


def nearest_float32(exact):
    guess = np.float32(float(exact))
    neighbours = [np.nextafter(guess, np.float32(end)) for end in (-np.inf, np.inf)]
    return min([guess, *neighbours], key=lambda each: (abs(Fraction(float(each)) - exact), each.view(np.uint32) % 2))


@pytest.mark.parametrize("isa", supported_isas())
@pytest.mark.parametrize("scale", [1, 2**-140])
def test_a_multiply_add_rounds_once(isa, scale):
    """Each product lies halfway between two floats. What is added breaks the tie, though float64 would lose it."""
    ops, odd = Eager(isa), 2 * rng.integers(2048, 2896, 24) + 1
    factors = np.float32(odd * rng.choice([-1, 1], 24) * scale)
    addends = np.float32(rng.choice([-1, 0, 1], 24) * max(scale * 2**-40, 2**-149))
    # One sum takes 1 * addend, and then factor * odd.
    weight, x = np.stack([np.ones(24), odd], 1).astype(np.float32), np.stack([addends, factors], 1)
    expected = [[nearest_float32(Fraction(c) + Fraction(a) * int(b)) for b in odd] for c, a in x.tolist()]
    np.testing.assert_array_equal(ops.run(ops.linear([weight], None), x), np.float32(expected))


def test_gelu_keeps_its_relative_accuracy_in_the_tail():
    ops, x = Eager(supported_isas()[0]), np.linspace(-5, 8, 2001, dtype=np.float32)[:, None]
    actual = ops.run(ops.linear([np.ones((1, 1), np.float32)], None, "gelu"), x)
    np.testing.assert_allclose(actual, ACTIVATIONS["gelu"](x.astype(np.float64)), rtol=1e-6)


@pytest.mark.parametrize("isa", supported_isas())
def test_the_kernels_link_to_nothing_that_varies(isa):
    listing = subprocess.run(["readelf", "--wide", "--dyn-syms", Kernels(1, isa).module.__file__], capture_output=True)
    imported = re.findall(r" UND (\w+)", listing.stdout.decode())
    assert "memcpy" in imported
    assert not [name for name in imported if re.fullmatch(f"({VARYING})[fl]?", name)]


def _varies(node):
    if isinstance(node, ast.Attribute):
        return ast.unparse(node.value) in ("math", "np") and re.fullmatch(VARYING, node.attr)
    is_power = isinstance(node, ast.BinOp) and isinstance(node.op, ast.Pow)
    return is_power and ast.unparse(node.left) not in ("2", "2.0", "10", "1000", "1024")


def test_the_package_calls_nothing_that_varies():
    package = Path(oddsmith.__file__).parent
    exempt = {*package.glob("backends/torch/**/*.py"), package / "server/metrics.py"}  # They promise no bits.
    files = set(package.rglob("*.py")) - exempt
    nodes = ((file, node) for file in files for node in ast.walk(ast.parse(file.read_text())))
    assert not [f"{file}:{node.lineno}" for file, node in nodes if _varies(node)]
