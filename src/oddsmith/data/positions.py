"""Logprobs as the lists of structs that schema.py declares."""

import numpy as np

from oddsmith.base import portable_math
from oddsmith.base.arrays import Floats
from oddsmith.data.schema import Row
from oddsmith.logprobs import Logprobs, alternative_ranks, holds_logits, token_decoder


def as_positions(logprobs: Logprobs | None, impossible: float) -> list[Row | None] | None:
    """One entry for each token, or None where it has no score. `impossible` is written for -inf."""
    if logprobs is None:
        return None
    arrays = logprobs.arrays

    def finite(values: Floats) -> Floats:
        return values if impossible == -np.inf else np.where(values == -np.inf, np.float32(impossible), values)

    nothing: list[float | None] = [None] * len(arrays)
    tails = nothing
    if not holds_logits(logprobs) and arrays.full is None:
        tails = np.maximum(0, 1 - portable_math.exp_each(arrays.top_values).sum(1)).astype(np.float32).tolist()
    entropies = nothing if arrays.entropy is None else arrays.entropy.tolist()
    tokens, ranks, chosen = arrays.token_ids.tolist(), arrays.ranks.tolist(), finite(arrays.chosen).tolist()

    def position(at: int) -> Row:
        decode = token_decoder(logprobs, at)
        ids, values = arrays.top_ids[at].tolist(), finite(arrays.top_values[at]).tolist()
        return {
            "token_id": tokens[at],
            "logprob": chosen[at],
            "rank": ranks[at],
            "decoded_token": decode(tokens[at]),
            "top": [
                {"token_id": token, "logprob": value, "rank": rank, "decoded_token": decode(token)}
                for token, value, rank in zip(ids, values, alternative_ranks(arrays, at), strict=True)
            ],
            "tail_probability": tails[at],
            "entropy": entropies[at],
            "full": None if arrays.full is None else finite(arrays.full[at]),
        }

    return [position(at) if rank else None for at, rank in enumerate(ranks)]
