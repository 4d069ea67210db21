"""From surprisals to the pieces that views draw."""

from collections.abc import Iterator, Sequence

from oddsmith.display.tokens import Token
from oddsmith.outputs import Surprisal


def scored_words(text: str, words: Sequence[Surprisal]) -> Iterator[Token]:
    """The words, and with no score what lies between them."""
    end = 0
    for word in words:
        if word.start > end:
            yield Token(text[end : word.start], None)
        yield Token(word.text, word.logprob)
        end = word.end
    if text[end:]:
        yield Token(text[end:], None)
