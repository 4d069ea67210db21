"""The BPE merges of a GGUF file's vocabulary, best first."""

import logging
from collections.abc import Collection
from itertools import repeat
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from oddsmith.base.checks import shown
from oddsmith.checkpoints.gguf.vocabulary import NORMAL, USER_DEFINED, Vocabulary, refuse

SPACE = "▁"
"""How SentencePiece writes a space."""

Merge = tuple[str, str]

# The merges of a piece can take the square of its length in memory. Gemma's pieces come to a tenth of this.
_MAX_SQUARED_LENGTHS = 150_000_000
_MAX_CHARACTERS = 10_000_000
_HASH_BASE = 0x9E3779B97F4A7C15
_INVERSE_BASE = pow(_HASH_BASE, -1, 2**64)

_log = logging.getLogger("oddsmith")


def stored_merges(vocabulary: Vocabulary, tokens: Collection[str]) -> list[Merge]:
    """The library checks that they are made of known tokens."""
    written = vocabulary.merges()
    longest = max(map(str.encode, written), key=len, default=b"")
    if len(longest) - len(" ") > max(map(len, map(str.encode, tokens))):  # The library would panic.
        refuse(f"the merge {shown(longest.decode())} is longer than any token")
    try:
        return [(left, right) for left, right in map(str.split, written, repeat(" "))]
    except ValueError:
        odd = next(merge for merge in written if merge.count(" ") != 1)
        refuse(f"the merge {shown(odd)} is not two tokens with a space between them")


def merges_from_scores(vocabulary: Vocabulary, *, adds_space: bool) -> list[Merge]:
    """SentencePiece joins any two neighbours that spell a piece, and starts with the piece of the best score."""
    types = np.array(vocabulary.types)
    ids = np.flatnonzero(np.isin(types, (NORMAL, USER_DEFINED)))
    pieces = np.array(vocabulary.tokens, dtype=object)[ids]
    scores = np.array(vocabulary.scores())[ids]
    is_normal = types[ids] == NORMAL
    if not is_normal.any():
        refuse("it has no ordinary tokens")
    if len(np.unique(scores[is_normal])) == 1:
        scores = _scores_from_order(pieces.tolist(), adds_space=adds_space)
    scores[~is_normal] = np.inf  # Such a piece is matched before any merge.
    lengths = np.fromiter(map(len, pieces), np.int64)
    if lengths.sum() > _MAX_CHARACTERS or np.square(lengths).sum() > _MAX_SQUARED_LENGTHS:
        refuse("its tokens are far longer than those of any SentencePiece model")
    splits = _splits("".join(pieces), lengths)
    # Among equal scores, as for runs of spaces, SentencePiece goes from the left, so the left piece keeps growing.
    order = np.lexsort((-lengths[splits.right], -lengths[splits.left], -scores[splits.whole]))
    return list(zip(pieces[splits.left[order]].tolist(), pieces[splits.right[order]].tolist(), strict=True))


def _scores_from_order(pieces: list[str], *, adds_space: bool) -> NDArray[np.float64]:
    """A model that was converted without its tokenizer.model has one score for all pieces."""
    _log.warning(
        "The GGUF file's tokens have no scores, so they are merged in the order of their ids. "
        "To be sure of the original token ids, pass the original model as `tokenizer=`."
    )
    scores = -np.arange(len(pieces), dtype=np.float64)
    if adds_space:  # Llama 2 and Mistral list runs of spaces early, but merge them last.
        scores[[not piece.strip(SPACE) for piece in pieces]] = -np.inf
    return scores


class _Splits(NamedTuple):
    """Indices of pieces, such that `left` and `right` spell `whole`."""

    whole: NDArray[np.int64]
    left: NDArray[np.int64]
    right: NDArray[np.int64]


def _splits(text: str, lengths: NDArray[np.int64]) -> _Splits:
    """Every way to cut a piece into two others. `text` is all the pieces, end to end.

    Gemma has 1.5 million places to cut, and slicing strings there takes seconds. So this compares 64-bit polynomial
    hashes, which running sums give for every head and tail at once.
    """
    owner = np.repeat(np.arange(len(lengths)), lengths)
    starts = np.cumsum(lengths) - lengths
    offset = np.arange(len(text)) - starts[owner]
    characters = np.frombuffer(text.encode("utf-32-le"), "<u4").astype(np.uint64) + np.uint64(1)
    sums = np.zeros(len(text) + 1, np.uint64)
    np.cumsum(characters * _powers(_HASH_BASE, lengths.max())[offset], out=sums[1:])
    ends = starts + lengths
    index = _HashIndex(sums[ends] - sums[starts], lengths)

    cuts = np.flatnonzero(offset)
    found, left = index.find(sums[cuts] - sums[starts[owner[cuts]]], offset[cuts])
    cuts = cuts[found]
    tail_ends = ends[owner[cuts]]
    tails = (sums[tail_ends] - sums[cuts]) * _powers(_INVERSE_BASE, lengths.max())[offset[cuts]]
    found, right = index.find(tails, tail_ends - cuts)
    return _Splits(owner[cuts[found]], left[found], right)


def _powers(base: int, count: int) -> NDArray[np.uint64]:
    return np.array([pow(base, exponent, 2**64) for exponent in range(count)], np.uint64)


class _HashIndex:
    def __init__(self, hashes: NDArray[np.uint64], lengths: NDArray[np.int64]) -> None:
        self._pieces = np.argsort(hashes)
        self._hashes, self._lengths = hashes[self._pieces], lengths[self._pieces]

    def find(
        self, hashes: NDArray[np.uint64], lengths: NDArray[np.int64]
    ) -> tuple[NDArray[np.bool_], NDArray[np.int64]]:
        """Which of the texts are pieces, and the indices of those pieces."""
        order = np.argsort(hashes)  # A search is several times faster when its keys are in order.
        places = np.empty_like(order)
        places[order] = np.searchsorted(self._hashes[:-1], hashes[order])
        found = (self._hashes[places] == hashes) & (self._lengths[places] == lengths)
        return found, self._pieces[places[found]]
