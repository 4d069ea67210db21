"""The BPE merges of a GGUF file's vocabulary, best first."""

from collections.abc import Mapping

from oddsmith.base.checks import shown
from oddsmith.checkpoints.gguf_vocabulary import NORMAL, USER_DEFINED, Vocabulary, refuse

SPACE = "▁"
"""How SentencePiece writes a space."""

Merge = tuple[str, str]


def stored_merges(vocabulary: Vocabulary, ids: Mapping[str, int]) -> list[Merge]:
    merges = []
    for merge in vocabulary.merges():
        left, _, right = merge.partition(" ")
        if not right or left + right not in ids:
            refuse(f"the merge {shown(merge)} does not join two tokens into a third")
        merges.append((left, right))
    return merges


def merges_from_scores(vocabulary: Vocabulary, *, adds_space: bool) -> list[Merge]:
    scores = vocabulary.scores()
    pieces = {
        token: 0.0 if kind == USER_DEFINED else score
        for token, kind, score in zip(vocabulary.tokens, vocabulary.types, scores, strict=True)
        if kind in (NORMAL, USER_DEFINED)
    }
    merges = [(t[:i], t[i:]) for t in pieces for i in range(1, len(t)) if t[:i] in pieces and t[i:] in pieces]
    merges.sort(key=lambda merge: (pieces[merge[0] + merge[1]], len(merge[0]), len(merge[1])), reverse=True)
    return merges
