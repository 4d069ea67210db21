"""From a prompt's final hidden states to its embedding, with the same bits on every CPU."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from oddsmith.base.arrays import Floats
from oddsmith.errors import GenerationError
from oddsmith.outputs import EmbeddingOutput

_ROWS_AT_ONCE = 256
_BYTES_PER_LISTED_FLOAT = 32


@dataclass(frozen=True)
class Pooling:
    averages: bool
    """Otherwise it takes the last position."""
    dimensions: int
    normalizes: bool
    kept_width: int
    """The hidden size if every position's state is wanted too, else 0."""

    def result_bytes(self, tokens: int) -> int:
        return _BYTES_PER_LISTED_FLOAT * self.dimensions + 4 * tokens * self.kept_width

    def pool(self, read: Callable[[Sequence[int]], Floats], slots: Sequence[int]) -> EmbeddingOutput:
        """`read` gives the hidden states in some of the prompt's `slots`."""
        pooled = slots if self.averages else slots[-1:]
        total = np.zeros(self.dimensions)
        with np.errstate(all="ignore"):  # What is not finite fails its request; it need not warn too.
            for start in range(0, len(pooled), _ROWS_AT_ONCE):
                for state in read(pooled[start : start + _ROWS_AT_ONCE]):
                    total += state[: self.dimensions]
        if not np.isfinite(total).all():
            raise GenerationError("The hidden states hold NaN or infinity.")
        divisor = math.sqrt(math.fsum(total * total)) if self.normalizes else len(pooled)
        embedding = (total / (divisor or 1)).astype(np.float32)
        return EmbeddingOutput(embedding.tolist(), read(slots) if self.kept_width else None)
