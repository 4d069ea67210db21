"""What every view of a scored text is drawn from."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from oddsmith.base import portable_math
from oddsmith.display.shades import shade_of

# C0 and C1 controls but for tab and newline, and the marks that reverse the direction of text.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_CHARACTERS_BEFORE = 28


def printable(text: str) -> str:
    """Controls become the escapes that JSON has for them."""
    return _CONTROLS.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def percent(logprob: float) -> str:
    share = 100 * portable_math.exp(min(0, logprob))
    return f"{share:.1f}%" if share >= 1 else f"{share:.2g}%"


class Token(NamedTuple):
    """A token, a word, or the tokens that share a character."""

    text: str
    logprob: float | None
    """None where it has no score."""
    rank: int = 0
    alternatives: Sequence[tuple[str, float]] = ()
    position: int = 0
    parts: "Sequence[Token]" = ()
    """Its tokens, if they share a character."""

    @property
    def shade(self) -> int:
        return shade_of(self.logprob or 0)

    @property
    def share(self) -> str:
        return percent(self.logprob or 0)

    @property
    def bits(self) -> float:
        return abs(self.logprob or 0) / portable_math.log(2)

    @property
    def visible(self) -> str:
        """A line break gets a mark, which can be shaded."""
        return printable(self.text).replace("\n", "↵\n")

    @property
    def weakest(self) -> "Token":
        return min(self.parts, key=lambda part: part.logprob or 0, default=self)

    @property
    def expected(self) -> str:
        return "  ".join(f"{text!r} {percent(logprob)}" for text, logprob in self.alternatives)

    @property
    def details(self) -> str:
        lines = [f"{self.text!r} {self.share}, rank {self.rank}" if self.rank else f"{self.text!r} {self.share}"]
        if self.alternatives:
            lines.append(f"Most likely: {self.expected}")
        return "\n".join([*lines, *(part.details.replace("\n", ". ") for part in self.parts)])


class Surprise(NamedTuple):
    before: str
    token: Token


def least_expected(tokens: Sequence[Token], count: int) -> list[Surprise]:
    def before(at: int) -> str:
        return "".join(token.text for token in tokens[max(0, at - _CHARACTERS_BEFORE) : at])[-_CHARACTERS_BEFORE:]

    scored = [at for at, token in enumerate(tokens) if token.logprob is not None]
    worst = sorted(scored, key=lambda at: tokens[at].logprob or 0)[:count]
    return [Surprise(before(at), tokens[at]) for at in worst]
