"""Which probabilities a request wants, and how they follow from rows of logits."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from oddsmith.backends.sampler import Logits, Sampler, Summary
from oddsmith.base.arrays import Floats
from oddsmith.logprobs import LogprobArrays

NOT_FINITE = "The logits hold NaN or infinity."


def as_logprobs(logits: Floats, summary: Summary) -> Floats:
    """The one formula, so that a token has the same bits wherever it is reported. `logits` is [rows, any]."""
    with np.errstate(all="ignore"):  # A row without a softmax fails its request; it need not warn too.
        logprobs = logits - summary.peaks[:, None]
        logprobs -= summary.log_totals[:, None]
    return logprobs


@dataclass(frozen=True)
class Report:
    top: int = 0
    token_ids: tuple[int, ...] = ()
    """Reported in place of the top ones."""
    full_width: int = 0
    """The vocabulary size if all of it is wanted, else 0."""
    processed: bool = False
    as_logits: bool = False
    entropy: bool = False

    @property
    def needs_rows(self) -> bool:
        """Whether a summary of the logits is not enough."""
        return bool(self.token_ids or self.full_width)

    @property
    def bytes_per_position(self) -> int:
        own_columns = 4 if self.entropy else 3
        return 4 * (own_columns + 2 * self.top + 3 * len(self.token_ids) + self.full_width)

    @property
    def entries_per_position(self) -> int:
        return 1 + self.top + len(self.token_ids) + self.full_width

    def arrays(
        self, sampler: Sampler, summary: Summary, tokens: Sequence[int], rows: Sequence[Logits]
    ) -> LogprobArrays:
        """`rows` are read only if it `needs_rows`."""

        def values(logits: Floats) -> Floats:
            return logits if self.as_logits else as_logprobs(logits, summary)

        top_ids, top_logits = summary.top_ids, summary.top_logits
        if self.token_ids:
            top_ids = np.tile(np.array(self.token_ids, np.int32), (len(tokens), 1))
            top_logits = sampler.gather(rows, top_ids)
        return LogprobArrays(
            token_ids=np.array(tokens, np.int32),
            chosen=values(summary.logits[:, None])[:, 0],
            ranks=summary.ranks,
            top_ids=top_ids,
            top_values=values(top_logits),
            full=values(sampler.to_host(rows)) if self.full_width else None,
            entropy=summary.entropies if self.entropy else None,
            top_ranks=sampler.ranks(rows, top_logits) if self.token_ids else None,
        )

    def unscored(self, tokens: Sequence[int]) -> LogprobArrays:
        def blank(*width: int) -> Floats:
            return np.full((len(tokens), *width), np.nan, np.float32)

        # One row stands for all, or a long skipped prompt would cost its length times the vocabulary.
        full = np.broadcast_to(np.float32(np.nan), (len(tokens), self.full_width))
        k = self.top + len(self.token_ids)
        return LogprobArrays(
            token_ids=np.array(tokens, np.int32),
            chosen=blank(),
            ranks=np.zeros(len(tokens), np.int32),
            top_ids=np.full((len(tokens), k), -1, np.int32),
            top_values=blank(k),
            full=full if self.full_width else None,
            entropy=blank() if self.entropy else None,
            top_ranks=np.zeros((len(tokens), k), np.int32) if self.token_ids else None,
        )
