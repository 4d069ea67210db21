"""Keeps words out of the text, however they are tokenised.

A token is banned if the text, with that token added, would hold the word with a boundary on each
side. The end of the text counts as a boundary, since generation may stop there.
"""

import bisect
import functools
import itertools
import unicodedata
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from oddsmith.backends.sampler import Edits
from oddsmith.base.arrays import Indexes
from oddsmith.decoding.continuation import Continuation, Rule

_SCRIPTS_WITHOUT_SPACES = (
    "CJK",
    "IDEOGRAPHIC",
    "HIRAGANA",
    "KATAKANA",
    "HALFWIDTH",
    "THAI",
    "LAO",
    "KHMER",
    "MYANMAR",
    "TIBETAN",
)


@functools.lru_cache(maxsize=4096)
def _joins(character: str) -> bool:
    """Whether a character makes one word with a neighbour of the same kind."""
    return character.isalnum() and not unicodedata.name(character, "").startswith(_SCRIPTS_WITHOUT_SPACES)


def _starts_word(before: bytes, word: str) -> bool:
    return not (_joins(word[0]) and _joins(before[-4:].decode(errors="replace")[-1:]))


def _ends_word(word: str, after: bytes) -> bool:
    return not (_joins(word[-1]) and _joins(after[:4].decode(errors="replace")[:1]))


def _distinct(groups: Iterable[list[int]]) -> Indexes:
    return np.array(list(set().union(*groups)), np.intp)


class BadWords:
    """Searches one vocabulary, and remembers what it found for recent words."""

    def __init__(self, text_bytes: Callable[[int], bytes], vocab_size: int) -> None:
        pieces = sorted((text_bytes(token), token) for token in range(vocab_size))
        self._pieces, self._ids = [piece for piece, _ in pieces], [token for _, token in pieces]
        # UTF-8 has no byte 0xFF, so no word is found across two tokens.
        self._joined = b"\xff".join(self._pieces)
        self._starts = list(itertools.accumulate((len(piece) + 1 for piece in self._pieces), initial=0))
        self._inside = functools.lru_cache(maxsize=4096)(self._find_inside)
        self._completing = functools.lru_cache(maxsize=16384)(self._find_completing)

    def _find_inside(self, word: str) -> list[int]:
        """The tokens that hold the word and the boundary before it."""
        wanted, found, at = word.encode(), [], -1
        while (at := self._joined.find(wanted, at + 1)) >= 0:
            index = bisect.bisect_right(self._starts, at) - 1
            piece, offset = self._pieces[index], at - self._starts[index]
            if offset and _starts_word(piece[:offset], word) and _ends_word(word, piece[offset + len(wanted) :]):
                found.append(self._ids[index])
        return found

    def _find_completing(self, word: str, written: int) -> list[int]:
        """The tokens that finish the word after its first `written` bytes."""
        rest = word.encode()[written:]
        indexes = range(bisect.bisect_left(self._pieces, rest), bisect.bisect_left(self._pieces, rest + b"\xff\xff"))
        return [self._ids[i] for i in indexes if _ends_word(word, self._pieces[i][len(rest) :])]

    def rule(self, words: Sequence[str]) -> Rule:
        always = _distinct(map(self._inside, words))
        # With nothing written, every word is a candidate; so those two cases are worked out once.
        after_boundary = _distinct(self._completing(word, 0) for word in words)
        after_letter = _distinct(self._completing(word, 0) for word in words if not _joins(word[0]))
        begun: dict[bytes, list[str]] = {}
        for word in words:
            for written in range(1, len(word.encode())):
                begun.setdefault(word.encode()[:written], []).append(word)
        longest = max(map(len, begun), default=0)

        def ban(edits: Edits, continuation: Continuation) -> None:
            text = continuation.detokenizer
            tail = text.text[-longest - 1 :].encode() + text.pending
            edits.banned += always, after_boundary if _starts_word(tail, "a") else after_letter
            for written in range(1, min(longest, len(tail)) + 1):
                for word in begun.get(tail[-written:], ()):
                    if _starts_word(tail[:-written], word):
                        edits.banned.append(np.array(self._completing(word, written), np.intp))

        return ban
