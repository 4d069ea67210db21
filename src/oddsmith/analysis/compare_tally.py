"""The figures of a comparison, gathered a position at a time in bounded memory."""

import heapq
from collections import deque
from dataclasses import asdict, dataclass

import numpy as np

from oddsmith.analysis.compare_sides import Listed
from oddsmith.base.arrays import Doubles, Floats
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


class Tally:
    def __init__(self, tokenizer: Tokenizer, worst: int) -> None:
        self._tokenizer, self._most_worst = tokenizer, worst
        self._whole, self._stretches, self._stretch_length = Stretch(0), list[Stretch](), 1
        self._agreements, self._totals = 0, np.zeros(2)
        self._text_gap = self._any_gap = 0.0
        self._worst: list[tuple[float, int, JsonObject]] = []
        self._recent = deque[int](maxlen=_CONTEXT_TOKENS)

    def add(self, token: int, a: Floats | Listed, b: Floats | Listed) -> None:
        p, q = _on_common_tokens(a, b)
        kl, position, own = kl_divergence(p, q), self._whole.tokens, (float(a[token]), float(b[token]))
        gaps = np.abs(p - q)
        if isinstance(a, dict) or isinstance(b, dict):  # The last entry is no token.
            gaps = gaps[:-1]
        self._any_gap = max(self._any_gap, float(gaps.max()))
        self._text_gap = max(self._text_gap, abs(own[0] - own[1]))
        if _best(a) == _best(b):
            self._agreements += 1
        self._totals += own
        self._note(Stretch(position, 1, kl, kl))
        if kl and self._most_worst and (len(self._worst) < self._most_worst or kl > self._worst[0][0]):
            entry = {"position": position, "kl": kl, "before": self._text(*self._recent), "token": self._text(token)}
            entry |= {
                "logprob_a": own[0],
                "logprob_b": own[1],
                "top_a": self._text(_best(a)),
                "top_b": self._text(_best(b)),
            }
            push = heapq.heappush if len(self._worst) < self._most_worst else heapq.heapreplace
            push(self._worst, (kl, -position, entry))
        self._recent.append(token)

    def _text(self, *tokens: int) -> str:
        return b"".join(map(self._tokenizer.token_bytes, tokens)).decode(errors="replace")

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
            "worst": [entry for _, _, entry in sorted(self._worst, reverse=True)],
            "along_the_text": list(map(asdict, self._stretches)),
        }
