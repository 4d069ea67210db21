"""Text that is ready to be scored: the requests that it needs, and how their outputs become its result."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from oddsmith.analysis.overlap import Overlap
from oddsmith.analysis.windows import Window
from oddsmith.base import portable_math
from oddsmith.frontend.frontend import Ask
from oddsmith.logprobs import Logprobs
from oddsmith.outputs import LoglikelihoodOutput, PerplexityOutput, RequestOutput, window_scores


class Passage(NamedTuple):
    token_ids: list[int]
    positions: Sequence[int]
    """Of the tokens that count."""
    windows: list[Window]
    """Each scores the tokens that follow those of the last."""
    overlap: Overlap | None = None

    def asks(self, top: int = 0, entropy: bool = False, detokenize: bool = True, temperature: float = 1.0) -> list[Ask]:
        asks = [window.ask(top, entropy, detokenize, temperature) for window in self.windows]
        return asks + self.overlap.asks(temperature) if self.overlap else asks

    def read(self, outputs: Iterator[RequestOutput]) -> LoglikelihoodOutput:
        """Takes an output for each of its asks."""
        parts = [window.scores(next(outputs)) for window in self.windows]
        best_first = None
        if self.overlap and self.overlap.routes:
            parts[0], best_first = self._conditioned(self.overlap, parts[0], outputs)
        elif len(self.positions) < sum(map(len, parts)):  # Some turns or masked tokens, in one window.
            offsets = np.array(self.positions) - self.windows[0].context_length
            runs = np.split(offsets, np.flatnonzero(np.diff(offsets) > 1) + 1)
            parts = [parts[0][run[0] : run[-1] + 1] for run in runs]

        token_ids = [token for part in parts for token in part.arrays.token_ids.tolist()]
        logprobs = [logprob for part in parts for logprob in part.arrays.chosen.tolist()]
        were_best = [rank == 1 for part in parts for rank in part.arrays.ranks.tolist()]
        if best_first is not None:
            were_best[0] = token_ids[0] == best_first
        result = LoglikelihoodOutput(math.fsum(logprobs), token_ids, logprobs, all(were_best))
        window_scores(result).extend(parts)
        return result

    def read_perplexity(self, outputs: Iterator[RequestOutput]) -> PerplexityOutput:
        scored = self.read(outputs)
        result = PerplexityOutput(scored.logprob, scored.token_ids, scored.token_logprobs)
        window_scores(result).extend(window_scores(scored))
        return result

    def _conditioned(
        self, overlap: Overlap, scores: Logprobs, outputs: Iterator[RequestOutput]
    ) -> tuple[Logprobs, int | None]:
        """The continuation's scores given the context's bytes, and its best first token if those bytes limit it."""
        remainder, (start,) = overlap.read(outputs), overlap.starts
        own = scores[start - overlap.shared :]
        if not len(own):
            return own, None
        joint = math.fsum(scores.arrays.chosen[: start - overlap.shared + 1].tolist())
        own.arrays.chosen[0] = min(0.0, joint - remainder.logprob)
        return own, remainder.best_tokens.get(tuple(self.token_ids[:start]))


class Labels(NamedTuple):
    """Continuations of one context that compete. All are scored from the same token, so that they can be compared."""

    context_ids: list[int]
    windows: list[Window]
    overlap: Overlap | None = None

    def asks(self) -> list[Ask]:
        asks = [window.ask() for window in self.windows]
        return asks + self.overlap.asks() if self.overlap else asks

    def read(self, outputs: Iterator[RequestOutput]) -> list[float]:
        """The logprob that the text goes on with each label, and not with a longer one that begins with it."""
        scores = [window.scores(next(outputs)).arrays for window in self.windows]
        given = self.overlap.read(outputs).logprob if self.overlap else 0.0
        spellings = [tuple(arrays.token_ids.tolist()) for arrays in scores]
        logprobs = {tokens: arrays.chosen.tolist() for tokens, arrays in zip(spellings, scores, strict=True)}
        unclaimed = dict.fromkeys(logprobs, 1.0)
        for tokens, own in logprobs.items():
            # From the nearest shorter label alone, which in turn takes it from the next.
            length = next((length for length in reversed(range(len(tokens))) if tokens[:length] in logprobs), None)
            if length is not None:
                unclaimed[tokens[:length]] -= portable_math.exp(math.fsum(own[length:]))
        return [min(0.0, math.fsum(logprobs[tokens]) - given) + _log(unclaimed[tokens]) for tokens in spellings]


def _log(share: float) -> float:
    return portable_math.log(max(0.0, share))
