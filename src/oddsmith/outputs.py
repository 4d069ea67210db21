"""What comes back. Names and meanings are vLLM's, with a few fields more."""

import reprlib
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

import numpy as np

from oddsmith.base import portable_math
from oddsmith.base.arrays import Floats, Ints
from oddsmith.base.drawable import Drawable
from oddsmith.base.json_data import JsonObject
from oddsmith.logprobs import FlatLogprobs, Logprob, LogprobArrays, Logprobs
from oddsmith.lora.request import LoRARequest

__all__ = [
    "BeamSearchOutput",
    "BeamSearchSequence",
    "ClassificationOutput",
    "CompletionOutput",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "EngineStats",
    "FlatLogprobs",
    "LoglikelihoodOutput",
    "Logprob",
    "LogprobArrays",
    "Logprobs",
    "PerplexityOutput",
    "RequestMetrics",
    "RequestOutput",
    "SamplingMask",
    "Surprisal",
]


_UNSHOWN = ("metrics", "message", "token_parts")
_brief = reprlib.Repr()
_brief.maxstring, _brief.maxlist, _brief.maxother, _brief.maxlevel = 120, 6, 500, 2


class _Shown(Drawable):
    """A result with a short `repr`, which draws itself in a notebook."""

    def __repr__(self) -> str:
        values = {name: value for name, value in vars(self).items() if value is not None and name not in _UNSHOWN}
        return f"{type(self).__name__}({', '.join(f'{name}={_brief.repr(value)}' for name, value in values.items())})"


_Result = TypeVar("_Result", bound=_Shown)


class Results(list[_Result], Drawable):
    """A list that draws its items in a notebook."""


def perplexity_of(logprob: float, tokens: int) -> float:
    return portable_math.exp(-logprob / max(1, tokens))


class SamplingMask:
    """For each generated token, the ids that it was drawn from, in rising order."""

    def __init__(self, arrays: list[Ints]) -> None:
        self.arrays = arrays

    @cached_property
    def token_ids(self) -> list[list[int]]:
        """As vLLM has them. Lists take ten times the memory of `arrays`."""
        return [ids.tolist() for ids in self.arrays]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, SamplingMask) or len(self.arrays) != len(other.arrays):
            return False
        return all(map(np.array_equal, self.arrays, other.arrays))

    def __repr__(self) -> str:
        return f"<{len(self.arrays)} masks, of up to {max(map(len, self.arrays), default=0)} ids>"


@dataclass(repr=False, eq=False)
class EmbeddingOutput(_Shown):
    embedding: list[float]
    hidden_states: Floats | None = None
    """[tokens, hidden size], if they were asked for: what the output layer reads, neither cut nor scaled."""

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)


@dataclass(repr=False)
class EmbeddingRequestOutput(_Shown):
    request_id: str
    outputs: EmbeddingOutput
    prompt_token_ids: list[int]
    num_cached_tokens: int
    weight_version: int | None
    finished: bool = True


@dataclass(repr=False)
class CompletionOutput(_Shown):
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
    lora_request: LoRARequest | None = None
    sampling_mask: SamplingMask | None = None
    """With the engine's `return_sampling_mask`. A beam has none."""
    message: JsonObject | None = field(default=None, compare=False)
    """From `LLM.chat`: the reply as OpenAI's message, with its `content`, `reasoning` and `tool_calls`."""
    token_parts: list[JsonObject] | None = field(default=None, compare=False)
    """From `LLM.chat`: the `type` of each part of the message, and its `start` and `end` in `token_ids`."""

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestMetrics:
    """Seconds since the epoch."""

    arrival_time: float
    first_scheduled_time: float | None = None
    first_token_time: float | None = None
    finished_time: float | None = None


@dataclass(repr=False)
class RequestOutput(_Shown):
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
    lora_request: LoRARequest | None = None
    weight_version: int | None = None
    """How many updates the weights that gave it had had. None if it was aborted before it reached them."""
    healed_token_ids: list[int] | None = None
    """What `token_healing` took off the prompt. Each output's `token_ids` spell it again, and its `text` does not."""
    pooled: EmbeddingOutput | None = None
    """Only in a request for an embedding, which `embed` hands on as an `EmbeddingRequestOutput`."""


@dataclass(repr=False)
class BeamSearchSequence(_Shown):
    orig_prompt: object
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
    lora_request: LoRARequest | None = None


@dataclass(repr=False)
class BeamSearchOutput(_Shown):
    sequences: list[BeamSearchSequence]
    """Best first."""


@dataclass(repr=False)
class PerplexityOutput(_Shown):
    """How likely a text is."""

    logprob: float
    token_ids: list[int]
    token_logprobs: list[float]

    def __post_init__(self) -> None:
        self._scores: list[Logprobs] = []

    @property
    def perplexity(self) -> float:
        return perplexity_of(self.logprob, len(self.token_ids))

    def __repr__(self) -> str:
        tokens = len(self.token_ids)
        return f"PerplexityOutput(perplexity={self.perplexity:.6g}, logprob={self.logprob:.6g}, {tokens} tokens)"


@dataclass(repr=False)
class LoglikelihoodOutput(PerplexityOutput):
    """How likely a continuation is, given its context."""

    is_greedy: bool
    """Whether each of its tokens was the single most likely one."""

    def __repr__(self) -> str:
        return (
            f"LoglikelihoodOutput(logprob={self.logprob:.6g}, is_greedy={self.is_greedy}, {len(self.token_ids)} tokens)"
        )


@dataclass(repr=False)
class ClassificationOutput(_Shown):
    """Which label a prompt goes on with."""

    label: str
    """The likeliest."""
    probabilities: dict[str, float]
    """Each label's share among these labels. They sum to 1."""
    logprobs: dict[str, float]
    """Of each label in any of its spellings, among all that the model could write."""
    total_probability: float
    """What the labels hold together. If it is low, the model meant to write something else."""


@dataclass(frozen=True)
class Surprisal:
    """How likely a word, a region or a token is, given all that comes before it."""

    text: str
    start: int
    end: int
    """`start` and `end` count characters, and slice the text."""
    logprob: float
    surprisal: float
    """In bits."""
    entropy: float
    """In bits, of the distribution that its first token comes from."""


def window_scores(result: PerplexityOutput) -> list[Logprobs]:
    """The scores behind a result, with their ranks and alternatives. Scoring fills the list, and views read it."""
    return result._scores


@dataclass
class EngineStats:
    num_running_requests: int
    num_waiting_requests: int
    num_blocks: int
    """The size of the cache. A block holds 16 positions, or a part of a window or of a recurrent state."""
    num_held_blocks: int
    """In use by running sequences. 0 when the engine is idle."""
    num_touched_blocks: int
    """Ever used, and so resident in memory."""
    num_preemptions: int
