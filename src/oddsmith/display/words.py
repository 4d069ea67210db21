"""From surprisals to the pieces that views draw."""

from collections.abc import Iterator, Sequence

from oddsmith.display.tokens import Token
from oddsmith.outputs import Surprisal


def scored_words(text: str, words: Sequence[Surprisal]) -> Iterator[Token]:
    """The words, and with no score what lies between them."""
    end = 0
    first = 1 if words and text[: words[0].start].strip() else 0  # The first word may have no score.
    for position, word in enumerate(words, first):
        if word.start > end:
            yield Token(text[end : word.start], None)
        yield Token(word.text, word.logprob, position=position)
        end = word.end
    if text[end:]:
        yield Token(text[end:], None)
