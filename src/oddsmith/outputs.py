"""What comes back. Names and meanings are vLLM's, with a few fields more."""

import math
from dataclasses import dataclass
from typing import Any

from oddsmith.logprobs import FlatLogprobs, Logprob, LogprobArrays, Logprobs

__all__ = [
    "BeamSearchOutput",
    "BeamSearchSequence",
    "CompletionOutput",
    "EngineStats",
    "FlatLogprobs",
    "LoglikelihoodOutput",
    "Logprob",
    "LogprobArrays",
    "Logprobs",
    "PerplexityOutput",
    "RequestMetrics",
    "RequestOutput",
]


@dataclass
class CompletionOutput:
    """One sample or beam."""

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: Logprobs | None
    finish_reason: str | None = None
    """"stop", "length" or "error"; None while it runs."""
    stop_reason: int | str | None = None
    """The stop string or stop token id that ended it, or the error's message."""
    score: float | None = None
    """What a finished beam was ranked by."""
    lora_request: None = None

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestMetrics:
    """Seconds since the epoch."""

    arrival_time: float
    first_scheduled_time: float | None = None
    first_token_time: float | None = None
    finished_time: float | None = None


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: Logprobs | None
    outputs: list[CompletionOutput]
    finished: bool
    metrics: RequestMetrics | None = None
    num_cached_tokens: int = 0
    """How much of the prompt came from the prefix cache."""
    seed: int | None = None
    """The seed that repeats this result, whether it was given or drawn."""
    error: str | None = None
    """Why the request failed, if it did."""
    lora_request: None = None


@dataclass
class BeamSearchSequence:
    orig_prompt: Any
    tokens: list[int]
    """The prompt's tokens, then the beam's."""
    logprobs: Logprobs | None
    """One entry for each generated token."""
    cum_logprob: float | None
    """None only if the search failed."""
    text: str
    """The prompt's text, then the beam's."""
    finish_reason: str | None
    stop_reason: int | str | None
    score: float | None
    lora_request: None = None


@dataclass
class BeamSearchOutput:
    sequences: list[BeamSearchSequence]
    """Best first."""


@dataclass(repr=False)
class PerplexityOutput:
    """How likely a text is."""

    logprob: float
    token_ids: list[int]
    token_logprobs: list[float]

    @property
    def perplexity(self) -> float:
        mean_surprise = -self.logprob / max(1, len(self.token_ids))
        return math.exp(mean_surprise) if mean_surprise < 709 else math.inf  # e^710 is too large for a float.

    def __repr__(self) -> str:
        tokens = len(self.token_ids)
        return f"PerplexityOutput(perplexity={self.perplexity:.6g}, logprob={self.logprob:.6g}, {tokens} tokens)"


@dataclass
class LoglikelihoodOutput(PerplexityOutput):
    """How likely a continuation is, given its context."""

    is_greedy: bool
    """Whether each of its tokens was the single most likely one."""


@dataclass
class EngineStats:
    num_running_requests: int
    num_waiting_requests: int
    num_blocks: int
    """The size of the KV cache."""
    num_held_blocks: int
    """In use by running sequences. 0 when the engine is idle."""
    num_touched_blocks: int
    """Ever used, and so resident in memory."""
    num_preemptions: int
