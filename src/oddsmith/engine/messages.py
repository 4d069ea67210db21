"""What passes between a parent and its engine process."""

from typing import NamedTuple, Self

from oddsmith.frontend.prompts import Prompt
from oddsmith.logprobs import LogprobArrays, Logprobs
from oddsmith.outputs import EngineStats, RequestMetrics, RequestOutput


class Add(NamedTuple):
    id: str
    prompt: Prompt
    params: bytes
    """Pickled apart, so that a processor which cannot be unpickled fails only its own request."""
    priority: int
    arrival_time: float
    slow_to_admit: bool


class Abort(NamedTuple):
    ids: list[str]


class Piece(NamedTuple):
    """What is new in one output."""

    output: int
    text: str
    token_ids: list[int]
    logprobs: LogprobArrays | None
    cumulative_logprob: float | None
    finish_reason: str | None
    stop_reason: int | str | None
    score: float | None


class Progress(NamedTuple):
    """A delta, without what the parent knows already: the prompt, and the text of each token."""

    id: str
    pieces: list[Piece]
    finished: bool
    error: str | None = None
    prompt_logprobs: LogprobArrays | None = None
    num_cached_tokens: int = 0
    metrics: RequestMetrics | None = None

    @classmethod
    def of(cls, delta: RequestOutput) -> Self:
        pieces = [
            Piece(
                c.index,
                c.text,
                c.token_ids,
                _arrays(c.logprobs),
                c.cumulative_logprob,
                c.finish_reason,
                c.stop_reason,
                c.score,
            )
            for c in delta.outputs
        ]
        scores = _arrays(delta.prompt_logprobs)
        return cls(
            delta.request_id, pieces, delta.finished, delta.error, scores, delta.num_cached_tokens, delta.metrics
        )


class Update(NamedTuple):
    progress: list[Progress]
    stats: EngineStats


def _arrays(logprobs: Logprobs | None) -> LogprobArrays | None:
    return None if logprobs is None else logprobs.arrays
