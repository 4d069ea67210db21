"""The tokens that beams offer in a round, and their order."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from oddsmith.backends.sampler import Sampler
from oddsmith.base.arrays import Doubles, Floats, Ints
from oddsmith.decoding.report import NOT_FINITE, as_logprobs
from oddsmith.decoding.search import NextLogits
from oddsmith.errors import GenerationError

Penalties = Mapping[int, float]
"""What each token loses in a group's ranking, since earlier groups have just taken it."""


def _losses(tokens: Ints, penalties: Penalties) -> Doubles:
    return np.array([penalties.get(token, 0.0) for token in tokens.tolist()])


class Offer(NamedTuple):
    row: NextLogits
    total: float
    """The sum of the beam's gains so far."""
    tokens: Ints
    gains: Floats
    """The processed logit less the raw log-sum-exp: a mask takes probability away and hands none back."""
    raw_logprobs: Floats

    def narrowed(self, count: int, penalties: Penalties) -> "Offer":
        """To its best tokens under the penalties."""
        if count >= len(self.tokens):
            return self
        best = np.argsort(_losses(self.tokens, penalties) - self.gains, kind="stable")[:count]
        return self._replace(tokens=self.tokens[best], gains=self.gains[best], raw_logprobs=self.raw_logprobs[best])


def best_tokens(sampler: Sampler, rows: list[NextLogits], totals: list[float], count: int) -> list[Offer]:
    any_tokens, controls = [0] * len(rows), rows[0].continuation.controls
    processed = sampler.summarize([row.processed for row in rows], any_tokens, min(count, len(rows[0].raw)))
    raw, raw_logits = processed, processed.top_logits
    if controls.rules or controls.processors:
        raw = sampler.summarize([row.raw for row in rows], any_tokens, 0)
        raw_logits = sampler.gather([row.raw for row in rows], processed.top_ids)
    if np.isnan(raw.log_totals).any() or (np.isnan(processed.log_totals) & (processed.peaks > -np.inf)).any():
        raise GenerationError(NOT_FINITE)
    gains, raw_logprobs = as_logprobs(processed.top_logits, raw), as_logprobs(raw_logits, raw)
    return list(map(Offer, rows, totals, processed.top_ids, gains, raw_logprobs))


def these_tokens(sampler: Sampler, row: NextLogits, total: float, tokens: list[int]) -> Offer:
    known = [token for token in tokens if token < len(row.raw)]  # A tokenizer can know more than its model.
    ids = np.array([known, known], np.int32)
    logits = sampler.gather([row.processed, row.raw], ids)
    gains, raw_logprobs = as_logprobs(logits, sampler.summarize([row.raw], [0], 0))
    return Offer(row, total, ids[0], gains, raw_logprobs)


class Candidate(NamedTuple):
    row: NextLogits
    token: int
    total: float
    raw_logprob: float


class Ranking:
    """The tokens on offer, best first. Ties go by parent, then by token id."""

    def __init__(self, offers: Sequence[Offer], penalties: Penalties) -> None:
        self._offers = offers
        self._parents = np.repeat(np.arange(len(offers)), [len(offer.tokens) for offer in offers])
        self._tokens = np.concatenate([offer.tokens for offer in offers])
        self._raw_logprobs = np.concatenate([offer.raw_logprobs for offer in offers])
        gains = np.concatenate([offer.gains for offer in offers])
        self._totals = gains + np.array([offer.total for offer in offers])[self._parents]
        ranked = self._totals - _losses(self._tokens, penalties) if penalties else self._totals
        order = np.lexsort((self._tokens, self._parents, -ranked))
        self._order = order[self._totals[order] > -np.inf]

    def __iter__(self) -> Iterator[Candidate]:
        return map(self._candidate, self._order)

    def split(self, tokens: Iterable[int]) -> tuple[Iterator[Candidate], Iterator[Candidate]]:
        """The candidates that have one of these tokens, and the others."""
        has_one = np.isin(self._tokens[self._order], list(tokens))
        return map(self._candidate, self._order[has_one]), map(self._candidate, self._order[~has_one])

    def _candidate(self, at: int) -> Candidate:
        row = self._offers[self._parents[at]].row
        return Candidate(row, int(self._tokens[at]), float(self._totals[at]), float(self._raw_logprobs[at]))
