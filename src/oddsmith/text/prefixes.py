"""Finds the tokens that begin with some bytes."""

import bisect
import functools
from collections.abc import Callable, Sequence

import numpy as np


class TokenPrefixes:
    def __init__(self, token_bytes: Callable[[int], bytes], vocab_size: int) -> None:
        self._bytes, self._vocab_size = token_bytes, vocab_size

    @functools.cached_property
    def _ids_by_bytes(self) -> list[int]:
        return sorted(range(self._vocab_size), key=self._bytes)

    def covering(self, start: bytes) -> list[int]:
        """In the order of their bytes, so that any that is no longer than `start` comes first."""

        def opening(token: int) -> bytes:
            return self._bytes(token)[: len(start)]

        ids = self._ids_by_bytes
        return ids[bisect.bisect_left(ids, start, key=opening) : bisect.bisect_right(ids, start, key=opening)]


def token_mask(ids: Sequence[int], vocab_size: int) -> bytes:
    """A bit for each token: bit i % 8 of byte i // 8."""
    is_set = np.zeros(vocab_size, bool)
    is_set[list(ids)] = True
    return np.packbits(is_set, bitorder="little").tobytes()
