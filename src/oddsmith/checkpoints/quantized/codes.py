"""Turns stored codes into a byte each. Work goes strip by strip, so that temporaries stay in the CPU's cache."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import numpy.typing as npt

from oddsmith.backends.weights import Bytes, CodeFormat
from oddsmith.base.arithmetic import ceil_div
from oddsmith.checkpoints.quantized.matrix import refuse_damaged
from oddsmith.checkpoints.safetensors_file import StoredTensor

Words = npt.NDArray[np.int32]

BITS: dict[CodeFormat, int] = {"uint4": 4, "uint8": 8, "e2m1": 4, "e4m3": 8}
UNSIGNED: dict[int, CodeFormat] = {4: "uint4", 8: "uint8"}
_STRIP_ROWS = 32


def middle_code(format: CodeFormat) -> int:
    return 1 << (BITS[format] - 1)


def words_for(count: int, format: CodeFormat) -> int:
    """How many 32-bit words hold so many codes."""
    return ceil_div(count * BITS[format], 32)


def strips(rows: int) -> Iterator[slice]:
    return (slice(first, first + _STRIP_ROWS) for first in range(0, rows, _STRIP_ROWS))


def transposed(packed: npt.NDArray[Any]) -> npt.NDArray[Any]:
    result = np.empty(packed.shape[::-1], packed.dtype)
    for strip in strips(len(packed)):
        result[:, strip] = packed[strip].T
    return result


def unpack_rows(packed: Words | Bytes, format: CodeFormat, count: int) -> Bytes:
    """The first `count` codes of each row, which lie lowest bits first."""
    codes = packed.view(np.uint8)
    if BITS[format] == 4:
        codes = _split_nibbles(codes)
    return np.ascontiguousarray(codes[:, :count])


def _split_nibbles(packed: Bytes) -> Bytes:
    # NumPy vectorises arithmetic on pairs of bytes, but not writes to every other byte.
    pairs = np.empty(packed.shape, "<u2")
    for strip in strips(len(packed)):
        part = pairs[strip]
        part[...] = packed[strip]
        part |= part << 4
        part &= 0x0F0F
    return pairs.view(np.uint8)


def from_signed(stored: StoredTensor, format: CodeFormat) -> Bytes:
    """Signed bytes, moved up by the middle code."""
    codes: Bytes = stored.array().view(np.uint8) + np.uint8(middle_code(format))
    if int(codes.max()) >> BITS[format]:
        refuse_damaged(stored, f"holds a value that does not fit in {BITS[format]} bits")
    return codes


def e4m3_codes(stored: StoredTensor) -> Bytes:
    codes: Bytes = stored.array()
    if codes.max() == 0xFF or codes.view(np.int8).max() == 0x7F:
        refuse_damaged(stored, "holds a NaN")
    return codes
