"""A weight as a checkpoint stores it. A matrix is [outputs, inputs]."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np
import numpy.typing as npt

from oddsmith.base.arrays import Floats, Indexes

FloatFormat = Literal["bfloat16", "float16", "float32"]
CodeFormat = Literal["uint4", "uint8", "e2m1", "e4m3"]
Bytes = npt.NDArray[np.uint8]

# NumPy has no bfloat16, so such weights travel as their bits. (ml_dtypes takes a second to import.)
STORAGE_TYPES: dict[FloatFormat, type[np.generic]] = {
    "bfloat16": np.uint16,
    "float16": np.float16,
    "float32": np.float32,
}
NATIVE_BLOCK_FORMATS = ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS", "MXFP4")
"""The types of GGUF that the native kernels read as they are."""
NATIVE_GROUP_MULTIPLE = 32
"""They read a `GroupedWeight` as it is if its groups are a multiple of this, or whole rows."""


@dataclass(frozen=True, eq=False)
class FloatWeight:
    format: FloatFormat
    data: npt.NDArray[np.generic]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.data.shape

    def transposed(self) -> "FloatWeight":
        return FloatWeight(self.format, self.data.T)

    def widened(self) -> Floats:
        if self.format == "bfloat16":
            return (self.data.astype(np.uint32) << 16).view(np.float32)
        return self.data.astype(np.float32)


@dataclass(frozen=True, eq=False)
class BlockWeight:
    """A matrix in one of GGUF's quantised types. Each row of `data` has the blocks of one output."""

    format: str
    data: Bytes
    inputs: int

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.data), self.inputs

    def widened(self) -> Floats:
        import gguf

        return np.asarray(gguf.dequantize(self.data, gguf.GGMLQuantizationType[self.format]), np.float32)


@dataclass(frozen=True, eq=False)
class GroupedWeight:
    """A matrix with a code for each weight, and a scale for each group of inputs: (level - zero) * scale."""

    format: CodeFormat
    data: Bytes
    """A byte for each code. The level of an unsigned one is the code itself."""
    group_size: int
    scales: FloatWeight
    """[outputs, groups]. The last group may be short."""
    zeros: Bytes | None = None
    """[outputs, groups], for unsigned codes. None stands for the middle code, 8 or 128."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.data.shape

    def widened(self) -> Floats:
        groups = np.arange(self.shape[1]) // self.group_size
        if self.zeros is None:
            levels = _levels(self.format)[self.data]
        else:
            levels = self.data.astype(np.float32) - self.zeros[:, groups]
        return levels * self.scales.widened()[:, groups]


Weight = FloatWeight | BlockWeight | GroupedWeight


class LowRank(NamedTuple):
    """What an adapter adds to a matrix: up @ down. At rank 0 that is nothing."""

    up: Floats
    """[outputs, rank]"""
    down: Floats
    """[rank, inputs]"""


def _levels(format: CodeFormat) -> Floats:
    """What each code stands for."""
    if format == "uint4":
        return np.arange(-8, 8, dtype=np.float32)
    if format == "uint8":
        return np.arange(-128, 128, dtype=np.float32)
    exponent_bits, mantissa_bits = (2, 1) if format == "e2m1" else (4, 3)
    bias, steps = 2 ** (exponent_bits - 1) - 1, 2**mantissa_bits
    exponents, mantissas = np.divmod(np.arange(2**exponent_bits * steps), steps)
    leading_bits = np.minimum(exponents, 1)
    magnitudes = np.ldexp(leading_bits + mantissas / steps, np.maximum(exponents, 1) - bias)
    if format == "e4m3":
        magnitudes[-1] = np.nan
    return np.concatenate([magnitudes, -magnitudes], dtype=np.float32)


def has_native_kernel(weight: Weight) -> bool:
    """If not, it is widened to float32 as it is loaded."""
    if isinstance(weight, GroupedWeight):
        return weight.group_size % NATIVE_GROUP_MULTIPLE == 0 or weight.group_size >= weight.shape[1]
    return isinstance(weight, FloatWeight) or weight.format in NATIVE_BLOCK_FORMATS


def as_floats(weight: Weight) -> FloatWeight:
    return weight if isinstance(weight, FloatWeight) else FloatWeight("float32", weight.widened())


def rows_of(weight: Weight, rows: Indexes) -> Weight:
    """Every format quantises along its rows, so moving them loses nothing."""
    if isinstance(weight, FloatWeight):
        return FloatWeight(weight.format, weight.data[rows])
    if isinstance(weight, BlockWeight):
        return replace(weight, data=weight.data[rows])
    scales = FloatWeight(weight.scales.format, weight.scales.data[rows])
    zeros = None if weight.zeros is None else weight.zeros[rows]
    return replace(weight, data=weight.data[rows], scales=scales, zeros=zeros)


def are_copies(one: Weight, other: Weight) -> bool:
    if one is other:
        return True
    if one.format != other.format or not np.array_equal(one.data, other.data):
        return False
    return not isinstance(one, GroupedWeight) or np.array_equal(one.widened(), other.widened())
