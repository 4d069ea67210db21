"""Tokens that someone says a request gave, which let the engine repeat it in the time of scoring them.

They are computed together, as a prompt is. Each token is still chosen from its own logits by the request's own
controls, so a claim never changes a result. From the first token that it did not foresee, a sample goes on as usual.
"""

import dataclasses
import itertools
from collections.abc import Sequence

from oddsmith.decoding.continuation import Continuation
from oddsmith.decoding.request import Request


def with_claims(request: Request, claims: Sequence[Sequence[int]], vocab_size: int) -> Request:
    """`claims` has the tokens of each output. A ranked request takes none, since its losers were never shown."""
    if request.ranked or not request.max_tokens or len(claims) != request.width:
        return request
    known = (itertools.takewhile(lambda token: 0 <= token < vocab_size, claim) for claim in claims)
    return dataclasses.replace(request, claims=tuple(map(tuple, known)))


def stand_in_for(sample: Continuation) -> Continuation:
    """Holds the tokens to compute. Nothing is chosen after the last that the request allows."""
    request, stand_in = sample.request, sample.fork()
    stand_in.token_ids += request.claims[sample.index][: request.max_tokens - 1]
    return stand_in


def has_departed(sample: Continuation) -> bool:
    """Whether its latest token is not the claimed one, or goes beyond the claim."""
    at = sample.num_generated - 1
    return sample.request.claims[sample.index][at : at + 1] != (sample.token_ids[-1],)
