"""Which weights share a scale, and the types that scales are stored in."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from oddsmith.backends.weights import NATIVE_GROUP_MULTIPLE, FloatWeight
from oddsmith.base.arithmetic import ceil_div
from oddsmith.checkpoints.quantized.matrix import StoredMatrix, refuse_damaged
from oddsmith.checkpoints.safetensors_file import FLOAT_FORMATS, StoredTensor

FLOAT_TYPES = tuple(FLOAT_FORMATS)
EXPONENT_TYPES = ("U8", "F8_E8M0")
_BFLOAT16_MANTISSA_BITS = 7
_BFLOAT16_OF_LEAST_EXPONENT = 0x0040  # 2**-127 is subnormal.


@dataclass(frozen=True)
class Tile:
    """The weights that share a scale. None stands for a whole side of the matrix."""

    outputs: int | None
    inputs: int | None

    @property
    def label(self) -> str:
        if self.outputs is None:
            return "tensor"
        if self.inputs is None:
            return "channel"
        return f"g{self.inputs}" if self.outputs == 1 else f"block{self.outputs}x{self.inputs}"

    @property
    def is_native(self) -> bool:
        return self.inputs is None or self.inputs % NATIVE_GROUP_MULTIPLE == 0

    def group_size(self, matrix: StoredMatrix) -> int:
        return min(self.inputs or matrix.inputs, matrix.inputs)

    def groups(self, matrix: StoredMatrix) -> int:
        return ceil_div(matrix.inputs, self.group_size(matrix))

    def shapes(self, matrix: StoredMatrix) -> list[tuple[int, ...]]:
        """Those that a tensor with a value for each tile may have."""
        if self.outputs is None:
            return [(1,), (), (1, 1)]
        return [(ceil_div(matrix.outputs, self.outputs), self.groups(matrix))]

    def spread(self, values: npt.NDArray[Any], matrix: StoredMatrix) -> npt.NDArray[Any]:
        """From a value for each tile, to [outputs, groups]."""
        rows = np.arange(matrix.outputs) // (self.outputs or matrix.outputs)
        return values.reshape(-1, self.groups(matrix))[rows]

    def spread_scales(self, stored: StoredTensor, matrix: StoredMatrix) -> FloatWeight:
        scales = read_scales(stored)
        return FloatWeight(scales.format, self.spread(scales.data, matrix))


def read_scales(stored: StoredTensor) -> FloatWeight:
    scales = _powers_of_two(stored) if stored.dtype in EXPONENT_TYPES else stored.floats()
    if not np.isfinite(scales.widened()).all():
        refuse_damaged(stored, "holds a scale that is infinite or NaN")
    return scales


def _powers_of_two(stored: StoredTensor) -> FloatWeight:
    """E8M0 is bfloat16's exponent alone. Its NaN becomes infinity."""
    bits = stored.array().astype(np.uint16) << _BFLOAT16_MANTISSA_BITS
    return FloatWeight("bfloat16", np.maximum(bits, _BFLOAT16_OF_LEAST_EXPONENT))
