"""Exponentials and logarithms with the same bits on every machine.

Those of `math` and NumPy, and `**` on floats, vary in their last bit with the C library and the CPU. Single numbers go
through `decimal`, which rounds correctly. Arrays need only sums and products, which IEEE 754 fixes.
"""

import decimal
import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy.typing as npt

    from oddsmith.base.arrays import Doubles

# With no traps, what is out of range becomes 0, an infinity or NaN.
_DIGITS = decimal.Context(prec=28, rounding=decimal.ROUND_HALF_EVEN, Emin=-400, Emax=400, traps=[])
# The first part is short enough for its product with an exponent to be exact.
_LN_2 = float.fromhex("0x1.62e42fee00000p-1"), float.fromhex("0x1.a39ef35793c76p-33")
_BEYOND_FLOATS = 750
# For |r| <= ln(2) / 2, Taylor's series of e^r to this power is off by less than 1e-17.
_EXP_TERMS = [1 / math.factorial(power) for power in range(13, -1, -1)]


def _decimal(x: float) -> decimal.Decimal:
    return _DIGITS.create_decimal_from_float(float(x))


def exp(x: float) -> float:
    return float(_DIGITS.exp(_decimal(x)))


def log(x: float) -> float:
    return float(_DIGITS.ln(_decimal(x)))


@functools.lru_cache(maxsize=4096)
def power(base: float, exponent: float) -> float:
    """For a positive base."""
    return float(_DIGITS.exp(_DIGITS.multiply(_DIGITS.ln(_decimal(base)), _decimal(exponent))))


def log_sum_exp(values: Sequence[float]) -> float:
    peak = max(values)
    if math.isinf(peak):
        return peak
    return peak + log(math.fsum(exp_each([float(value) - float(peak) for value in values])))


def exp_each(values: "npt.ArrayLike") -> "Doubles":
    """Within two ulps of float64."""
    import numpy as np  # The command line starts without it.

    x = np.clip(np.asarray(values, np.float64), -_BEYOND_FLOATS, _BEYOND_FLOATS)
    twos = np.rint(x / _LN_2[0])
    r = x - twos * _LN_2[0] - twos * _LN_2[1]
    series = np.zeros_like(r)
    for term in _EXP_TERMS:
        series *= r
        series += term
    with np.errstate(all="ignore"):
        result: Doubles = np.ldexp(series, twos.astype(np.int32))
    return result
