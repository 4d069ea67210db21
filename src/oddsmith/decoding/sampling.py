"""Independent samples, greedy decoding included."""

import hashlib
import struct
from collections.abc import Sequence
from typing import Self

import numpy as np

from oddsmith.backends.sampler import Draw, Logits, Sampler
from oddsmith.base.arrays import Ints
from oddsmith.decoding.continuation import Continuation, Controls
from oddsmith.decoding.report import NOT_FINITE
from oddsmith.decoding.request import Request
from oddsmith.decoding.search import NO_TOKEN_LEFT, Choices, Move, NextLogits, Search, Settled


def uniform(seed: int, position: int) -> float:
    """A number in [0, 1) that depends on nothing else, so neither batching nor preemption can change it."""
    digest = hashlib.blake2b(struct.pack("<QQ", seed % 2**64, position), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 11) / 2**53


def next_draw(sample: Continuation) -> Draw:
    request, params = sample.request, sample.request.params
    number = uniform(request.seed + sample.index, len(sample.token_ids))
    return Draw(params.temperature, params.min_p, params.top_k, params.top_p, number, request.keeps_filters)


def forced_tokens(sample: Continuation, most: int) -> list[int]:
    """The next of `forced_token_ids`."""
    forced = sample.request.params.forced_token_ids
    return forced[sample.num_generated : sample.num_generated + most] if forced else []


def _drawn_from(sampler: Sampler, row: NextLogits, drawn: int) -> Ints:
    if forced := forced_tokens(row.continuation, 1):
        return np.array(forced, np.int32)
    if row.continuation.request.params.temperature == 0:
        return np.array([drawn], np.int32)
    return sampler.survivors(row.processed)


def _why_no_token(sampler: Sampler, logits: Logits) -> str:
    every_token_is_banned = (sampler.to_host([logits]) == -np.inf).all()
    return NO_TOKEN_LEFT if every_token_is_banned else NOT_FINITE


class Sampling(Search):
    def __init__(self, request: Request, controls: Controls) -> None:
        super().__init__(request, controls, request.width)
        self._unfinished = request.width

    @classmethod
    def choose(cls, sampler: Sampler, rows: Sequence[tuple[Self, NextLogits]], choices: Choices) -> None:
        for search, row in rows:  # Before the draw, whose filters do not apply to a forced token.
            for token in forced_tokens(row.continuation, 1):
                if sampler.gather([row.processed], np.array([[token]], np.int32)) == -np.inf:
                    search.fail(f"forced_token_ids has token {token} where the request's other controls rule it out.")
        if not (rows := [(search, row) for search, row in rows if not search.finished]):
            return
        tokens = sampler.draw([row.processed for _, row in rows], [next_draw(row.continuation) for _, row in rows])
        for (search, row), token in zip(rows, tokens, strict=True):
            if token < 0:
                search.fail(_why_no_token(sampler, row.processed))
                continue
            with search.contained():
                if search.request.mask_width:
                    row.continuation.masks.append(_drawn_from(sampler, row, token))
                search.extend(row, token, choices)

    def extend(self, row: NextLogits, drawn: int, choices: Choices) -> None:
        sample = row.continuation
        forced = forced_tokens(sample, 1)
        sample.append(forced[0] if forced else drawn)
        choices.chosen.append((self, row))
        if not sample.finish_reason:
            choices.moves.append(Move(sample, [sample]))
            return
        choices.moves.append(Move(sample, []))
        self._unfinished -= 1
        if not self._unfinished:
            self.finished = True

    def settled(self) -> list[Settled]:
        n = self.request.params.n
        if not self.request.ranked:
            return [Settled.of(sample) for sample in self.first]
        if self._unfinished or self.error:
            return [Settled(sample, 0, 0, finished=False) for sample in self.first[:n]]
        best_first = sorted(self.first, key=lambda sample: -sample.cumulative_logprob)
        return [Settled.of(sample) for sample in best_first[:n]]
