"""The sampler's primitives. Rows of logits stay with the backend: settings go in, and results come out."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from oddsmith.base.arrays import Floats, Indexes, Ints

Logits: TypeAlias = Any
"""One row of logits, in the backend's own type."""


class Bias(NamedTuple):
    ids: Indexes
    amounts: Floats


class Repetition(NamedTuple):
    """Positive logits are divided by the penalty, and the others multiplied."""

    ids: Indexes
    penalty: float


class Counts(NamedTuple):
    """Each logit loses `frequency` times its count, and then `presence`."""

    ids: Indexes
    counts: Floats
    frequency: float
    presence: float


@dataclass
class Edits:
    """What the built-in controls do to one row, in the order of these fields."""

    bias: Bias | None = None
    repetition: Repetition | None = None
    counts: Counts | None = None
    allowed: list[bytes] = field(default_factory=list)
    """Masks with a bit for each token: bit i % 8 of byte i // 8. A token needs its bit in all of them."""
    banned: list[Indexes] = field(default_factory=list)
    postponed: list[Indexes] = field(default_factory=list)
    """Each set is banned in turn, unless no other token would be left."""

    def leave_a_token(self, vocab_size: int) -> bool:
        left = np.ones(vocab_size, bool)
        for mask in self.allowed:
            left &= np.unpackbits(np.frombuffer(mask, np.uint8), count=vocab_size, bitorder="little").view(bool)
        for ids in self.banned:
            left[ids] = False
        return bool(left.any())


class Summary(NamedTuple):
    """Of each row and a token in it. A logprob is (logit - peak) - log_total."""

    logits: Floats
    ranks: Ints
    peaks: Floats
    log_totals: Floats
    """NaN for a row that holds NaN or +inf, or nothing above -inf."""
    entropies: Floats
    top_ids: Ints
    """Best first, and equal logits by id."""
    top_logits: Floats


class Draw(NamedTuple):
    temperature: float
    min_p: float
    top_k: int
    top_p: float
    uniform: float
    """The token is the one at which the cumulative probability, in order of ids, passes this."""
    rewrite: bool
    """Leave the row as it was drawn from: divided by the temperature, and filtered."""


class Sampler(Protocol):
    def edited(self, rows: Sequence[Logits], edits: Sequence[Edits]) -> Sequence[Logits]:
        """A copy of each row, with its edits made."""

    def summarize(self, rows: Sequence[Logits], tokens: Sequence[int], k: int) -> Summary: ...

    def draw(self, rows: Sequence[Logits], draws: Sequence[Draw]) -> list[int]:
        """A token for each row, or -1 where it has no softmax."""

    def gather(self, rows: Sequence[Logits], ids: Ints) -> Floats:
        """The logits of `ids[i]` in each row i."""

    def ranks(self, rows: Sequence[Logits], logits: Floats) -> Ints:
        """For each of `logits[i]`, how many logits of row i are at least as large."""

    def survivors(self, row: Logits) -> Ints:
        """The ids whose logits are above -inf, in rising order."""

    def to_host(self, rows: Sequence[Logits]) -> Floats:
        """A copy of whole rows, for a request that wants the whole vocabulary or brings a logits processor."""

    def overwrite(self, row: Logits, values: Floats) -> None: ...
