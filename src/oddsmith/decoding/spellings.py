"""A grammar admits many tokenisations of a text. These keep a beam search from spending its width on one text."""

import itertools
from collections.abc import Iterable, Sequence

_Node = dict[int, "_Node"]
END = b"\xff"
"""Marks a text that is finished. UTF-8 has no such byte."""


class Spellings:
    """The tokenizer's own spelling of each choice, followed by EOS, as a trie."""

    def __init__(self, spellings: Iterable[Sequence[int]], eos_ids: Sequence[int]) -> None:
        self._root: _Node = {}
        for tokens in spellings:
            node = self._root
            for token in tokens:
                node = node.setdefault(token, {})
            node.update({token: {} for token in eos_ids})

    def after(self, tokens: Sequence[int]) -> list[int]:
        """The tokens that can come next."""
        node = self._root
        for token in tokens:
            node = node.get(token, {})
        return list(node)


def sure_endings(texts: Iterable[bytes]) -> int:
    """How many distinct texts these are sure to end as. One that begins another may end as that one does."""
    ordered = sorted(set(texts))
    beginnings = [text for text, following in itertools.pairwise(ordered) if following.startswith(text)]
    return len(ordered) - len(beginnings)
