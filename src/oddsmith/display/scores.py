"""From logprobs to the tokens that views draw."""

from collections.abc import Iterable, Iterator

import numpy as np

from oddsmith.display.tokens import Token
from oddsmith.logprobs import LogprobArrays, Logprobs, holds_logits, token_decoder

_ALTERNATIVES_OF_A_VOCABULARY = 5


def scored_tokens(parts: Iterable[Logprobs]) -> Iterator[Token]:
    for logprobs in parts:
        for position in range(len(logprobs)):
            yield _token(logprobs, position)


def _token(logprobs: Logprobs, position: int) -> Token:
    row, decode = logprobs[position : position + 1].arrays, token_decoder(logprobs, position)

    def text_of(token: int) -> str:
        text = decode(token)
        return f"[{token}]" if text is None else text

    text = text_of(int(row.token_ids[0]))
    if holds_logits(logprobs) or not row.ranks[0]:  # Logits say nothing of probability, so they are left unshaded.
        return Token(text, None)
    alternatives = [(text_of(token), value) for value, token in _best(row)]
    return Token(text, float(row.chosen[0]), int(row.ranks[0]), alternatives)


def _best(row: LogprobArrays) -> list[tuple[float, int]]:
    ids, values = row.top_ids[0], row.top_values[0]
    if row.full is not None:
        count = min(_ALTERNATIVES_OF_A_VOCABULARY, row.full.shape[1] - 1)
        ids = np.argpartition(-row.full[0], count)[:count].astype(np.int32)
        values = row.full[0, ids]
    return sorted(zip(values.tolist(), ids.tolist(), strict=True), reverse=True)
