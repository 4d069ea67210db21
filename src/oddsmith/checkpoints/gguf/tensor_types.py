"""The types in which GGUF stores tensors."""

import functools
from typing import NamedTuple

import numpy as np

from oddsmith.backends.weights import FloatFormat

FLOAT_FORMATS: dict[str, FloatFormat] = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


class TensorType(NamedTuple):
    name: str
    block_values: int
    block_bytes: int


# The `gguf` package knows these too, but a usual file should not have to wait for its import.
_USUAL = {
    0: TensorType("F32", 1, 4),
    1: TensorType("F16", 1, 2),
    2: TensorType("Q4_0", 32, 18),
    3: TensorType("Q4_1", 32, 20),
    6: TensorType("Q5_0", 32, 22),
    7: TensorType("Q5_1", 32, 24),
    8: TensorType("Q8_0", 32, 34),
    12: TensorType("Q4_K", 256, 144),
    13: TensorType("Q5_K", 256, 176),
    14: TensorType("Q6_K", 256, 210),
    20: TensorType("IQ4_NL", 32, 18),
    23: TensorType("IQ4_XS", 256, 136),
    30: TensorType("BF16", 1, 2),
    39: TensorType("MXFP4", 32, 17),
}
# llama.cpp has withdrawn these, or added them since the package's release.
_UNLISTED = {31: "Q4_0_4_4", 32: "Q4_0_4_8", 33: "Q4_0_8_8", 42: "Q2_0", 43: "F8_E4M3"}


@functools.lru_cache(maxsize=256)
def readable_type(number: int) -> TensorType | None:
    """None for a type that cannot be turned into float32."""
    if number in _USUAL:
        return _USUAL[number]
    import gguf

    try:
        kind = gguf.GGMLQuantizationType(number)
        values, size = gguf.GGML_QUANT_SIZES[kind]
        gguf.dequantize(np.zeros((1, size), np.uint8), kind)
    except (ValueError, NotImplementedError):
        return None
    return TensorType(kind.name, values, size)


def type_name(number: int) -> str:
    import gguf

    names = _UNLISTED | {kind.value: kind.name for kind in gguf.GGMLQuantizationType}
    return names.get(number, f"number {number}")
