"""Independent samples, greedy decoding included."""

import hashlib
import struct
from collections.abc import Sequence
from typing import Self

import numpy as np

from oddsmith.backends.native.sampler import Draw, Vocabulary
from oddsmith.decoding.continuation import Continuation, RequestSpec
from oddsmith.decoding.report import NOT_FINITE
from oddsmith.decoding.search import NO_TOKEN_LEFT, Choices, Move, Row, Search, Settled
from oddsmith.engine.proposers import Drafter


def uniform(seed: int, position: int) -> float:
    """A number in [0, 1) that depends on nothing else, so neither batching nor preemption can change it."""
    digest = hashlib.blake2b(struct.pack("<QQ", seed % 2**64, position), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 11) / 2**53


def _draw(sample: Continuation) -> Draw:
    spec, params = sample.spec, sample.spec.params
    number = uniform(spec.seed + sample.index, len(spec.prompt_ids) + len(sample.token_ids))
    rewrite = spec.report is not None and spec.report.processed
    return Draw(params.temperature, params.min_p, params.top_k, params.top_p, number, rewrite)


def _forced(sample: Continuation, most: int = 1) -> list[int]:
    start = len(sample.token_ids)
    return (sample.spec.params.forced_token_ids or [])[start : start + max(0, most)]


class Sampling(Search):
    def __init__(self, spec: RequestSpec) -> None:
        super().__init__(spec, spec.width)
        self._unfinished = spec.width
        self._drafters: dict[Continuation, Drafter] = {}

    def draft(self, continuation: Continuation, tokens: list[int], most: int) -> list[int]:
        if forced := _forced(continuation, min(most, self.spec.max_tokens - len(continuation.token_ids) - 1)):
            return forced
        if continuation not in self._drafters:
            self._drafters[continuation] = Drafter(continuation)
        return self._drafters[continuation].draft(tokens, most)

    @classmethod
    def choose(cls, vocabulary: Vocabulary, rows: Sequence[tuple[Self, Row]], choices: Choices) -> None:
        for search, row in rows:  # Before the draw, whose filters do not apply to a forced token.
            for token in _forced(row.continuation):
                if row.processed[token] == -np.inf:
                    search.fail(f"forced_token_ids has token {token} where the request's other controls rule it out.")
        rows = [(search, row) for search, row in rows if not search.finished]
        tokens = vocabulary.draw([row.processed for _, row in rows], [_draw(row.continuation) for _, row in rows])
        for (search, row), token in zip(rows, tokens, strict=True):
            if token < 0:
                search.fail(NO_TOKEN_LEFT if row.processed.max() == -np.inf else NOT_FINITE)
                continue
            with search.contained():
                sample = row.continuation
                sample.append(*_forced(sample) or [token])
                choices.chosen.append((search, row))
                choices.moves.append(Move(sample, [] if sample.finish_reason else [sample]))
                search._unfinished -= sample.finish_reason is not None
                search.finished |= not search._unfinished

    def settled(self) -> list[Settled]:
        n = self.spec.params.n
        if not self.spec.ranked:
            return [Settled.of(sample) for sample in self.first]
        if self._unfinished or self.error:
            return [Settled(sample, 0, 0, finished=False) for sample in self.first[:n]]
        return [Settled.of(sample) for sample in sorted(self.first, key=lambda s: -s.cumulative_logprob)[:n]]
