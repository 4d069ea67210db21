"""AWQ in its GEMM packing: a word holds one input's codes for eight outputs."""

from dataclasses import dataclass

import numpy as np

from oddsmith.backends.weights import Bytes, FloatWeight, GroupedWeight
from oddsmith.checkpoints.quantized import gptq
from oddsmith.checkpoints.quantized.codes import UNSIGNED, Words, strips, transposed, words_for
from oddsmith.checkpoints.quantized.matrix import StoredMatrix
from oddsmith.checkpoints.quantized.scales import FLOAT_TYPES, Tile, read_scales
from oddsmith.checkpoints.quantized.scheme import Encoding, Scheme
from oddsmith.checkpoints.quantized.settings import Settings

METHOD = "awq"
_SHIFT_OF_EACH_OUTPUT = 4 * np.array([0, 4, 1, 5, 2, 6, 3, 7], np.int32)


def read_scheme(settings: Settings) -> Scheme:
    return gptq.scheme_with_overrides(METHOD, settings, _encoding)


def _encoding(settings: Settings) -> Encoding:
    for name in ("version", "format", "checkpoint_format"):
        settings.word(name, ["gemm"], "gemm")
    if settings.values.get("backend") == "llm-awq":
        settings.refuse("backend", "the gemm packing")
    bits = settings.integer(settings.spelling("bits", "w_bit"), 4)
    return Awq(UNSIGNED[bits], Tile(1, settings.group_size(settings.spelling("group_size", "q_group_size"))))


@dataclass(frozen=True)
class Awq(Encoding):
    def read(self, matrix: StoredMatrix) -> GroupedWeight:
        groups, words = self.tile.groups(matrix), words_for(matrix.outputs, self.format)
        packed = matrix.part("qweight", ["I32"], (matrix.inputs, words))
        packed_zeros = matrix.part("qzeros", ["I32"], (groups, words))
        scales = read_scales(matrix.part("scales", FLOAT_TYPES, (groups, matrix.outputs)))
        return GroupedWeight(
            self.format,
            _unpack(packed.array(), matrix.outputs),
            self.tile.group_size(matrix),
            FloatWeight(scales.format, transposed(scales.data)),
            _unpack(packed_zeros.array(), matrix.outputs),
        )


def _unpack(packed: Words, outputs: int) -> Bytes:
    """To a row for each output."""
    words = transposed(packed)
    codes = np.empty((len(words), len(_SHIFT_OF_EACH_OUTPUT), len(packed)), np.uint8)
    for strip in strips(len(words)):
        for output, shift in enumerate(_SHIFT_OF_EACH_OUTPUT):
            codes[strip, output] = words[strip] >> shift
        codes[strip] &= 0x0F
    return codes.reshape(-1, len(packed))[:outputs]
