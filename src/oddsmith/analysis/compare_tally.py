"""The figures of a comparison, gathered a position at a time in bounded memory."""

import heapq
from collections import deque
from dataclasses import asdict, dataclass
from typing import NamedTuple

import numpy as np

from oddsmith.analysis.compare_sides import Listed
from oddsmith.base.arrays import Doubles, Floats
from oddsmith.base.characters import joins, readable
from oddsmith.base.json_data import JsonObject
from oddsmith.base.portable_math import exp_each, log
from oddsmith.outputs import perplexity_of
from oddsmith.text.tokenizer import Tokenizer

_MOST_STRETCHES = 512
_CONTEXT_TOKENS = 8
# What is left of 1 after float32 probabilities is noise below this.
_LEAST_REST = 1e-6


@dataclass
class Stretch:
    start: int
    tokens: int = 0
    mean_kl: float = 0.0
    max_kl: float = 0.0

    def absorb(self, other: "Stretch") -> "Stretch":
        self.tokens += other.tokens
        self.mean_kl += (other.mean_kl - self.mean_kl) * other.tokens / self.tokens
        self.max_kl = max(self.max_kl, other.max_kl)
        return self


def _on_common_tokens(a: Floats | Listed, b: Floats | Listed) -> tuple[Doubles, Doubles]:
    """Both sides' logprobs in float64. Where a side lists only some tokens, the last entry is all the others."""
    listed = next((list(side) for side in (a, b) if isinstance(side, dict)), None)

    def common(side: Floats | Listed) -> Doubles:
        if listed is None:  # Output layers may be padded to different sizes.
            return np.asarray(side, np.float64)[: min(len(a), len(b))]
        logprobs = np.array([side[token] for token in listed], np.float64)
        return np.append(logprobs, log(max(_LEAST_REST, 1 - exp_each(logprobs).sum())))

    return common(a), common(b)


def kl_divergence(p: Doubles, q: Doubles) -> float:
    """Of two rows of logprobs. Each is normalised again, or float32's rounding would drown a small divergence."""
    weights, total = exp_each(p), exp_each(q).sum()
    return max(0.0, float((weights * (p - q)).sum() / weights.sum() + log(total / weights.sum())))


def _best(side: Floats | Listed) -> int:
    return min(side, key=lambda token: (-side[token], token)) if isinstance(side, dict) else int(side.argmax())


class _RecentText:
    """The last few pieces of a text. The tokens of one character make one piece."""

    def __init__(self) -> None:
        self._pieces = deque[bytearray](maxlen=_CONTEXT_TOKENS + 1)

    def add(self, token: bytes) -> None:
        if not (self._pieces and joins(bytes(self._pieces[-1]), token)):
            self._pieces.append(bytearray())
        self._pieces[-1] += token

    @property
    def last(self) -> bytearray:
        """It grows until its character is whole."""
        return self._pieces[-1]

    @property
    def before_last(self) -> str:
        return readable(b"".join(list(self._pieces)[:-1]))


class _Worst(NamedTuple):
    kl: float
    negated_position: int
    entry: JsonObject
    piece: bytearray


class Tally:
    def __init__(self, tokenizer: Tokenizer, worst: int, unscored: list[int]) -> None:
        """`unscored` are the text's tokens before the first that will be added."""
        self._tokenizer, self._most_worst, self._first_position = tokenizer, worst, len(unscored)
        self._whole, self._stretches, self._stretch_length = Stretch(0), list[Stretch](), 1
        self._agreements, self._totals = 0, np.zeros(2)
        self._text_gap = self._any_gap = 0.0
        self._worst: list[_Worst] = []
        self._recent = _RecentText()
        for token in unscored:
            self._recent.add(tokenizer.token_bytes(token))

    def add(self, token: int, a: Floats | Listed, b: Floats | Listed) -> None:
        p, q = _on_common_tokens(a, b)
        kl, own = kl_divergence(p, q), (float(a[token]), float(b[token]))
        position = self._first_position + self._whole.tokens
        gaps = np.abs(p - q)
        if isinstance(a, dict) or isinstance(b, dict):  # The last entry is no token.
            gaps = gaps[:-1]
        self._any_gap = max(self._any_gap, float(gaps.max()))
        self._text_gap = max(self._text_gap, abs(own[0] - own[1]))
        if _best(a) == _best(b):
            self._agreements += 1
        self._totals += own
        self._note(Stretch(position, 1, kl, kl))
        self._recent.add(self._tokenizer.token_bytes(token))
        if kl and self._most_worst and (len(self._worst) < self._most_worst or kl > self._worst[0].kl):
            entry = {"position": position, "kl": kl, "before": self._recent.before_last, "token": self._text(token)}
            entry |= {
                "logprob_a": own[0],
                "logprob_b": own[1],
                "top_a": self._text(_best(a)),
                "top_b": self._text(_best(b)),
            }
            push = heapq.heappush if len(self._worst) < self._most_worst else heapq.heapreplace
            push(self._worst, _Worst(kl, -position, entry, self._recent.last))

    def _text(self, token: int) -> str:
        return readable(self._tokenizer.token_bytes(token))

    def _note(self, one: Stretch) -> None:
        self._whole.absorb(one)
        stretches = self._stretches
        if stretches and stretches[-1].tokens < self._stretch_length:
            stretches[-1].absorb(one)
            return
        if len(stretches) == _MOST_STRETCHES:
            stretches[:] = map(Stretch.absorb, stretches[::2], stretches[1::2])
            self._stretch_length *= 2
        stretches.append(one)

    def result(self) -> JsonObject:
        count = self._whole.tokens
        return {
            "tokens": count,
            "mean_kl": self._whole.mean_kl,
            "max_kl": self._whole.max_kl,
            "max_logprob_diff": self._text_gap,
            "max_logprob_diff_any_token": self._any_gap,
            "top1_agreement": self._agreements / count,
            "perplexity_a": perplexity_of(self._totals[0], count),
            "perplexity_b": perplexity_of(self._totals[1], count),
            "worst": [one.entry | {"text": readable(bytes(one.piece))} for one in sorted(self._worst, reverse=True)],
            "along_the_text": list(map(asdict, self._stretches)),
        }
