"""Where a text's words, regions and tokens lie, in characters."""

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from oddsmith.base import checks as check


class Span(NamedTuple):
    start: int
    end: int


def joined(regions: object, separator: str) -> tuple[str, list[Span]]:
    """The separator goes between two regions, unless one of them has whitespace there."""
    parts, spans, length = list[str](), list[Span](), 0
    for given in check.items("texts", regions):
        if not isinstance(given, str) or not given.strip():
            check.refuse("texts", given, "text, or a list of regions that each have more than whitespace")
        if spans and not (parts[-1][-1].isspace() or given[0].isspace()):
            parts.append(separator)
            length += len(separator)
        parts.append(given)
        spans.append(Span(length, length + len(given)))
        length += len(given)
    return "".join(parts), spans


def words(text: str, start: int) -> list[Span]:
    return [Span(*word.span()) for word in re.compile(r"\S+").finditer(text, start)]


def tiled(tokens: Sequence[Span], start: int, end: int) -> list[Span]:
    """Spans with no gap and no overlap. A character that is split goes to the token that completes it."""
    cuts = [min(token.end, following.start) for token, following in itertools.pairwise(tokens)]
    return [Span(*pair) for pair in itertools.pairwise([*itertools.accumulate(cuts, max, initial=start), end])]
