"""FP8: a byte of E4M3 for each weight, and a scale for the matrix or for each block."""

from dataclasses import dataclass

from oddsmith.backends.weights import GroupedWeight
from oddsmith.checkpoints.quantized.codes import e4m3_codes
from oddsmith.checkpoints.quantized.matrix import StoredMatrix
from oddsmith.checkpoints.quantized.scales import EXPONENT_TYPES, FLOAT_TYPES, Tile
from oddsmith.checkpoints.quantized.scheme import Encoding, Scheme
from oddsmith.checkpoints.quantized.settings import Settings

METHOD = "fp8"


def read_scheme(settings: Settings) -> Scheme:
    settings.word("fmt", ["e4m3", "float8_e4m3fn"], "e4m3")
    settings.word("expert_dtype", ["fp8"], "fp8")
    settings.word("activation_scheme", ["dynamic", "static"], "dynamic")
    # ModelOpt and GPTQModel use this method's name for other things, such as scales that divide.
    settings.require_off("quantized_layers", "weight_scale_semantics")
    tile = Tile(None, None)
    if settings.has("weight_block_size"):
        tile = Tile(*settings.block("weight_block_size"))
    return Scheme.of(METHOD, [Fp8("e4m3", tile)], rounds_activations=True)


@dataclass(frozen=True)
class Fp8(Encoding):
    def read(self, matrix: StoredMatrix) -> GroupedWeight:
        stored = matrix.part("weight", ["F8_E4M3"], (matrix.outputs, matrix.inputs))
        # Both multiply, despite the name.
        part = "weight_scale" if matrix.dtype("weight_scale") else "weight_scale_inv"
        scales = matrix.part(part, FLOAT_TYPES + EXPONENT_TYPES, *self.tile.shapes(matrix))
        return GroupedWeight(
            self.format, e4m3_codes(stored), self.tile.group_size(matrix), self.tile.spread_scales(scales, matrix)
        )
