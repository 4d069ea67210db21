"""What every view of a scored text is drawn from."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from oddsmith.base import portable_math

# C0 and C1 controls but for tab and newline, and the marks that reverse the direction of text.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_SHADE_LIMITS = (0.5, 0.1, 0.01, 0.001)
# One hue, from light to dark, so that the order shows with any colour vision. Black is legible on each.
SHADES = (None, "#ffefc2", "#ffd37a", "#fca444", "#ec6f2d")
LEGEND = ("50% or more", "under 50%", "under 10%", "under 1%", "under 0.1%")


def printable(text: str) -> str:
    """Controls become the escapes that JSON has for them."""
    return _CONTROLS.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def percent(logprob: float) -> str:
    share = 100 * portable_math.exp(min(0, logprob))
    return f"{share:.1f}%" if share >= 1 else f"{share:.2g}%"


class Token(NamedTuple):
    text: str
    logprob: float | None
    """None where it has no score."""
    rank: int = 0
    alternatives: Sequence[tuple[str, float]] = ()

    @property
    def shade(self) -> int:
        if self.logprob is None:
            return 0
        probability = portable_math.exp(self.logprob)
        return sum(probability < limit for limit in _SHADE_LIMITS)

    @property
    def visible(self) -> str:
        """A line break gets a mark, which can be shaded."""
        return printable(self.text).replace("\n", "↵\n")

    @property
    def expected(self) -> str:
        return "  ".join(f"{text!r} {percent(logprob)}" for text, logprob in self.alternatives)


class Surprise(NamedTuple):
    position: int
    before: str
    token: Token


def least_expected(tokens: Sequence[Token], count: int) -> list[Surprise]:
    scored = [at for at, token in enumerate(tokens) if token.logprob is not None]
    worst = sorted(scored, key=lambda at: tokens[at].logprob or 0)[:count]
    return [Surprise(at, "".join(t.text for t in tokens[max(0, at - 8) : at])[-28:], tokens[at]) for at in worst]
