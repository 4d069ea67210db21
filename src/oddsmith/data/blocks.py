"""Cuts a stream of results into blocks, by size and by time."""

import math
import time
from collections.abc import Iterable, Iterator
from typing import Protocol, TypeVar

# A block ends at the row that takes it past this size, counted as the engine counts results.
_BLOCK_BYTES = 16 << 20


class _Sized(Protocol):
    @property
    def size(self) -> int: ...


_Result = TypeVar("_Result", bound=_Sized)


def in_blocks(results: Iterable[_Result], seconds: float = math.inf) -> Iterator[list[_Result]]:
    block, size, started = [], 0, time.monotonic()
    for result in results:
        block.append(result)
        size += result.size
        if size >= _BLOCK_BYTES or time.monotonic() - started >= seconds:
            yield block
            block, size, started = [], 0, time.monotonic()
    if block:
        yield block
