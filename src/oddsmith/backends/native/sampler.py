"""Work on rows of logits. It runs on the host, whichever backend made them."""

from collections.abc import Sequence
from typing import NamedTuple

from oddsmith.backends.native.kernels import Kernels
from oddsmith.logprobs import Floats, Ints


class Summary(NamedTuple):
    """Of each row and a token in it. A logprob is (logit - peak) - log_total."""

    logits: Floats
    ranks: Ints
    peaks: Floats
    log_totals: Floats
    """NaN for a row that holds NaN or +inf, or nothing above -inf."""
    entropies: Floats
    top_ids: Ints
    top_logits: Floats


class Draw(NamedTuple):
    temperature: float
    min_p: float
    top_k: int
    top_p: float
    uniform: float
    rewrite: bool
    """Leave the row as it was drawn from: divided by the temperature, and filtered."""


class Vocabulary:
    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels

    def summarize(self, rows: Sequence[Floats], tokens: Sequence[int], k: int) -> Summary:
        return Summary(*self._kernels.pool.summarize(rows, tokens, k))

    def draw(self, rows: Sequence[Floats], draws: Sequence[Draw]) -> list[int]:
        """A token for each row, or -1 where it has no softmax."""
        return list(self._kernels.pool.draw(rows, draws))

    def mask(self, row: Floats, allowed: bytes) -> None:
        """Sets to -inf each logit whose bit is clear."""
        self._kernels.module.mask(row, allowed)
