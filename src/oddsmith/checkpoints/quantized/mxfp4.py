"""MXFP4 as gpt-oss stores it: blocks of 32 E2M1 codes, each with a power of two."""

from dataclasses import dataclass

from oddsmith.backends.weights import GroupedWeight
from oddsmith.checkpoints.quantized.codes import unpack_rows
from oddsmith.checkpoints.quantized.matrix import StoredMatrix
from oddsmith.checkpoints.quantized.scales import EXPONENT_TYPES, Tile, read_scales
from oddsmith.checkpoints.quantized.scheme import Encoding, Scheme
from oddsmith.checkpoints.quantized.settings import Settings

METHOD = "mxfp4"
_BLOCK = 32


def read_scheme(settings: Settings) -> Scheme:
    return Scheme.of(METHOD, [Mxfp4("e2m1", Tile(1, _BLOCK))])


@dataclass(frozen=True)
class Mxfp4(Encoding):
    def read(self, matrix: StoredMatrix) -> GroupedWeight:
        grid = (matrix.outputs, self.tile.groups(matrix))
        blocks = matrix.part("weight_blocks", ["U8"], (*grid, _BLOCK // 2))
        scales = read_scales(matrix.part("weight_scales", EXPONENT_TYPES, grid))
        codes = unpack_rows(blocks.array().reshape(matrix.outputs, -1), self.format, matrix.inputs)
        return GroupedWeight(self.format, codes, _BLOCK, scales)
