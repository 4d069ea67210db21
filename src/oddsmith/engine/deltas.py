"""What a step of the core gives: for each request, what is new."""

from collections.abc import Sequence
from typing import NamedTuple

from oddsmith.base.arrays import Ints
from oddsmith.logprobs import LogprobArrays
from oddsmith.outputs import EmbeddingOutput


class Piece(NamedTuple):
    """What is new in one output. It says where it starts, so that a replayed piece is known for what it is."""

    output: int
    token_start: int
    text_start: int
    token_ids: list[int]
    text: str
    logprobs: list[LogprobArrays]
    cumulative_logprob: float | None
    finish_reason: str | None
    stop_reason: int | str | None
    score: float | None
    masks: Sequence[Ints] = ()


class Start(NamedTuple):
    """What is known of a request by its first delta, and sent only then."""

    prompt_logprobs: list[LogprobArrays] | None
    num_cached_tokens: int
    first_scheduled_time: float | None
    first_token_time: float | None
    pooled: EmbeddingOutput | None = None


class Delta(NamedTuple):
    request_id: int
    pieces: list[Piece]
    finished: bool
    error: str | None = None
    start: Start | None = None
