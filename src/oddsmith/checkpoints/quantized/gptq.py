"""GPTQ: a word holds one output's codes for neighbouring inputs."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from oddsmith.backends.weights import Bytes, FloatWeight, GroupedWeight, Weight
from oddsmith.checkpoints.quantized.act_order import regrouped
from oddsmith.checkpoints.quantized.codes import BITS, UNSIGNED, middle_code, transposed, unpack_rows, words_for
from oddsmith.checkpoints.quantized.matrix import StoredMatrix, refuse_damaged
from oddsmith.checkpoints.quantized.scales import FLOAT_TYPES, Tile, read_scales
from oddsmith.checkpoints.quantized.scheme import Encoding, Scheme
from oddsmith.checkpoints.quantized.settings import Settings
from oddsmith.checkpoints.safetensors_file import StoredTensor

METHOD = "gptq"
_ONE_IN_EVERY_CODE = {4: 0x11111111, 8: 0x01010101}


def read_scheme(settings: Settings) -> Scheme:
    return scheme_with_overrides(METHOD, settings, _encoding)


def scheme_with_overrides(method: str, settings: Settings, encoding: Callable[[Settings], Encoding]) -> Scheme:
    """For GPTQModel's configs, of AWQ too. `dynamic` has settings for some modules, and "-:" leaves some as floats."""
    dynamic = settings.section("dynamic")
    patterns = [pattern for pattern in dynamic.names() if not pattern.startswith("-:")]
    variants = [settings, *(dynamic.section(pattern).with_defaults(settings) for pattern in patterns)]
    for variant in variants:
        variant.require_off("rotation", "adapter", "is_marlin_format")
        variant.word("pack_dtype", ["int32"], "int32")
    return Scheme.of(method, map(encoding, variants), any(variant.is_on("activation") for variant in variants))


def _encoding(settings: Settings) -> Encoding:
    versions = {settings.word(name, ["gptq", "gptq_v2"], "gptq") for name in ("checkpoint_format", "format")}
    tile = Tile(1, settings.group_size("group_size"))
    act_order = settings.boolean("desc_act", False) and not settings.boolean("static_groups", False)
    return Gptq(
        UNSIGNED[settings.integer("bits", *UNSIGNED)],
        tile,
        symmetric=settings.boolean("sym", False),
        lowered_zeros="gptq_v2" not in versions,
        act_order=act_order and tile.inputs is not None,
    )


@dataclass(frozen=True)
class Gptq(Encoding):
    symmetric: bool
    lowered_zeros: bool
    """Version 1 stores each zero less one."""

    def read(self, matrix: StoredMatrix) -> Weight:
        outputs, inputs, groups = matrix.outputs, matrix.inputs, self.tile.groups(matrix)
        packed = matrix.part("qweight", ["I32"], (words_for(inputs, self.format), outputs))
        packed_zeros = matrix.part("qzeros", ["I32"], (groups, words_for(outputs, self.format)))
        scales = read_scales(matrix.part("scales", FLOAT_TYPES, (groups, outputs)))
        index = None
        if self.act_order or matrix.dtype("g_idx"):
            index = matrix.part("g_idx", ["I32", "I64"], (inputs,))
        zeros = self._zeros(packed_zeros, outputs)
        codes = unpack_rows(transposed(packed.array()), self.format, inputs)
        by_output = FloatWeight(scales.format, transposed(scales.data))
        weight = GroupedWeight(self.format, codes, self.tile.group_size(matrix), by_output, zeros)
        return weight if index is None else regrouped(weight, index)

    def _zeros(self, stored: StoredTensor, outputs: int) -> Bytes | None:
        words = stored.array()
        if self.lowered_zeros:
            # GPTQModel subtracts from whole words, so a zero of 0 borrows from its neighbour. The carry repays it.
            words = words + np.int32(_ONE_IN_EVERY_CODE[BITS[self.format]])
        zeros = unpack_rows(words, self.format, outputs)
        if (zeros == middle_code(self.format)).all():
            return None
        if self.symmetric:
            refuse_damaged(stored, "is not symmetric, so config.json's sym or checkpoint_format is wrong")
        return transposed(zeros)
