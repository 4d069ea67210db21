"""From logprobs to the tokens that views draw."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from oddsmith.base.characters import joins, readable
from oddsmith.display.tokens import Token
from oddsmith.logprobs import LogprobArrays, Logprobs, holds_logits, token_bytes_of

_ALTERNATIVES_OF_A_VOCABULARY = 5


def scored_tokens(parts: Iterable[Logprobs], unscored: Sequence[bytes] = ()) -> Iterator[Token]:
    """The tokens that share a character come as one. `unscored` are those before the first of the logprobs."""
    first = ((data, Token(readable(data), None)) for data in unscored)
    rest = (_token(logprobs[at : at + 1]) for logprobs in parts for at in range(len(logprobs)))
    text, group = b"", list[Token]()
    for position, (data, token) in enumerate(itertools.chain(first, rest)):
        if group and not joins(text, data):
            yield _together(text, group)
            text, group = b"", []
        text += data
        group.append(token._replace(position=position))
    if group:
        yield _together(text, group)


def _together(text: bytes, tokens: list[Token]) -> Token:
    if len(tokens) == 1:
        return tokens[0]
    logprobs = [token.logprob for token in tokens if token.logprob is not None]
    logprob = math.fsum(logprobs) if len(logprobs) == len(tokens) else None
    return Token(readable(text), logprob, position=tokens[0].position, parts=tokens)


def _token(one: Logprobs) -> tuple[bytes, Token]:
    row, token_bytes = one.arrays, token_bytes_of(one) or (lambda token: b"[%d]" % token)
    data = token_bytes(int(row.token_ids[0]))
    if holds_logits(one) or not row.ranks[0]:  # Logits say nothing of probability, so they are left unshaded.
        return data, Token(readable(data), None)
    alternatives = [(readable(token_bytes(token)), value) for value, token in _best(row)]
    return data, Token(readable(data), float(row.chosen[0]), int(row.ranks[0]), alternatives)


def _best(row: LogprobArrays) -> list[tuple[float, int]]:
    ids, values = row.top_ids[0], row.top_values[0]
    if row.full is not None:
        count = min(_ALTERNATIVES_OF_A_VOCABULARY, row.full.shape[1] - 1)
        ids = np.argpartition(-row.full[0], count)[:count].astype(np.int32)
        values = row.full[0, ids]
    return sorted(zip(values.tolist(), ids.tolist(), strict=True), reverse=True)
