"""Which probabilities a request wants, and how they follow from rows of logits."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from oddsmith.backends.sampler import Draw, Edits, Logits, Sampler, Summary
from oddsmith.base.arrays import Floats
from oddsmith.base.options import Kind, option
from oddsmith.logprobs import LogprobArrays
from oddsmith.sampling_params import SamplingParams

NOT_FINITE = "The logits hold NaN or infinity."


def as_logprobs(logits: Floats, summary: Summary) -> Floats:
    """The one formula, so that a token has the same bits wherever it is reported. `logits` is [rows, any]."""
    with np.errstate(all="ignore"):  # A row without a softmax fails its request; it need not warn too.
        logprobs = logits - summary.peaks[:, None]
        logprobs -= summary.log_totals[:, None]
    return logprobs


@dataclass
class ScoringParams(SamplingParams):
    """With what only the package's own scoring asks for."""

    mass_mask: bytes = option(b"", Kind(None, lambda name, mask: mask), "Report these tokens' logprob together.")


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
    temperature: float = 1.0
    """Of a prompt's scores."""
    mass_mask: bytes = b""

    @property
    def needs_rows(self) -> bool:
        """Whether a summary of the raw logits is not enough."""
        return bool(self.token_ids or self.full_width or self.mass_mask or self.temperature != 1)

    @property
    def bytes_per_position(self) -> int:
        own_columns = 4 if self.entropy else 3
        if self.mass_mask:
            own_columns += 1
        return 4 * (own_columns + 2 * self.top + 3 * len(self.token_ids) + self.full_width)

    @property
    def entries_per_position(self) -> int:
        return 1 + self.top + len(self.token_ids) + self.full_width

    def tempered(self, sampler: Sampler, rows: Sequence[Logits]) -> Sequence[Logits]:
        """By a draw, so that the rows have the very bits that sampling at this temperature leaves."""
        if self.temperature == 1:
            return rows
        copies = sampler.edited(rows, [Edits()] * len(rows))
        draw = Draw(self.temperature, min_p=0, top_k=0, top_p=1, uniform=0, rewrite=True)
        sampler.draw(copies, [draw] * len(rows))
        return copies

    def _masses(self, sampler: Sampler, summary: Summary, rows: Sequence[Logits]) -> Floats:
        masked = sampler.edited(rows, [Edits(allowed=[self.mass_mask])] * len(rows))
        part = sampler.summarize(masked, [0] * len(rows), 0)
        masses: Floats = as_logprobs(part.peaks[:, None], summary)[:, 0] + part.log_totals
        return masses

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
            mass=self._masses(sampler, summary, rows) if self.mass_mask else None,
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
            mass=blank() if self.mass_mask else None,
        )
