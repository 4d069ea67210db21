"""How compressed-tensors stores integers and 4-bit floats."""

from dataclasses import dataclass

import numpy as np

from oddsmith.backends.weights import Bytes, FloatWeight, GroupedWeight, Weight
from oddsmith.base.arithmetic import ceil_div
from oddsmith.checkpoints.quantized.act_order import regrouped
from oddsmith.checkpoints.quantized.codes import e4m3_codes, from_signed, transposed, unpack_rows, words_for
from oddsmith.checkpoints.quantized.matrix import StoredMatrix, refuse_damaged
from oddsmith.checkpoints.quantized.scales import EXPONENT_TYPES, FLOAT_TYPES, Tile, read_scales
from oddsmith.checkpoints.quantized.scheme import Encoding
from oddsmith.checkpoints.safetensors_file import StoredTensor


@dataclass(frozen=True)
class Integers(Encoding):
    packed: bool
    """In words, along the inputs; otherwise as a signed byte each."""
    symmetric: bool

    def read(self, matrix: StoredMatrix) -> Weight:
        stored = self._stored_codes(matrix)
        scales = matrix.part("weight_scale", FLOAT_TYPES, *self.tile.shapes(matrix))
        zeros = None if self.symmetric else self._zeros(matrix)
        index = matrix.part("weight_g_idx", ["I32", "I64"], (matrix.inputs,)) if self.act_order else None
        if self.packed:
            codes = unpack_rows(stored.array(), self.format, matrix.inputs)
        else:
            codes = from_signed(stored, self.format)
        group_size = self.tile.group_size(matrix)
        weight = GroupedWeight(self.format, codes, group_size, self.tile.spread_scales(scales, matrix), zeros)
        return weight if index is None else regrouped(weight, index)

    def _stored_codes(self, matrix: StoredMatrix) -> StoredTensor:
        shape = [matrix.outputs, matrix.inputs]
        if not self.packed:
            return matrix.part("weight", ["I8"], tuple(shape))
        stored = matrix.part("weight_packed", ["I32"], (matrix.outputs, words_for(matrix.inputs, self.format)))
        unpacked_shape = matrix.part("weight_shape", ["I64", "I32"], (2,))
        if unpacked_shape.array().tolist() != shape:
            refuse_damaged(unpacked_shape, f"is {unpacked_shape.array().tolist()}, where config.json calls for {shape}")
        return stored

    def _zeros(self, matrix: StoredMatrix) -> Bytes:
        part = "weight_zero_point"
        if matrix.dtype(part) == "I32":  # These are packed along the outputs.
            stored = matrix.part(part, ["I32"], (words_for(matrix.outputs, self.format), self.tile.groups(matrix)))
            return transposed(unpack_rows(transposed(stored.array()), self.format, matrix.outputs))
        stored = matrix.part(part, ["I8"], *self.tile.shapes(matrix))
        return self.tile.spread(from_signed(stored, self.format), matrix)


@dataclass(frozen=True)
class Fp4(Encoding):
    has_global_scale: bool
    """NVFP4 divides E4M3 scales by one for the matrix. MXFP4's are powers of two."""

    def read(self, matrix: StoredMatrix) -> GroupedWeight:
        packed = matrix.part("weight_packed", ["U8"], (matrix.outputs, ceil_div(matrix.inputs, 2)))
        if self.has_global_scale:
            scales = self._divided_scales(matrix)
        else:
            exponents = matrix.part("weight_scale", EXPONENT_TYPES, *self.tile.shapes(matrix))
            scales = self.tile.spread_scales(exponents, matrix)
        codes = unpack_rows(packed.array(), self.format, matrix.inputs)
        return GroupedWeight(self.format, codes, self.tile.group_size(matrix), scales)

    def _divided_scales(self, matrix: StoredMatrix) -> FloatWeight:
        """In float32, as the library divides them."""
        stored = matrix.part("weight_scale", ["F8_E4M3"], *self.tile.shapes(matrix))
        divisor = matrix.part("weight_global_scale", FLOAT_TYPES, *Tile(None, None).shapes(matrix))
        codes = self.tile.spread(e4m3_codes(stored), matrix)
        ones = FloatWeight("float32", np.ones((len(codes), 1), np.float32))
        with np.errstate(all="ignore"):
            scales = GroupedWeight("e4m3", codes, codes.shape[1], ones).widened() / read_scales(divisor).widened()
        if not np.isfinite(scales).all():
            refuse_damaged(divisor, "is too near zero to divide by")
        return FloatWeight("float32", scales)
