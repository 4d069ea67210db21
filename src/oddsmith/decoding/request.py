"""A request as the frontend hands it to the engine."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from oddsmith.base.arrays import Indexes
from oddsmith.decoding.framing import UNFRAMED, Framing
from oddsmith.decoding.pooling import Pooling
from oddsmith.decoding.report import Report
from oddsmith.lora.request import LoRARequest
from oddsmith.models.adapter import Adapter
from oddsmith.sampling_params import SamplingParams

# Roughly what the Python objects of a sample cost, and each token id in a list.
_BYTES_PER_SEQUENCE, _BYTES_PER_TOKEN = 1024, 8


@dataclass(frozen=True, eq=False)
class Request:
    """Every check has been passed and every default settled. It is plain data, and can be sent to another process."""

    id: int
    """Rises with each request that a frontend admits."""
    caller: int
    """The scheduler is fair between callers, however many requests each has."""
    prompt: str | None
    prompt_ids: tuple[int, ...]
    cache_salt: str | None
    params: SamplingParams
    """A frozen copy, which the prompts of one call share."""
    seed: int
    priority: int
    max_tokens: int
    stop_tokens: Mapping[int, int | None]
    """The ids that end a continuation, each with its `stop_reason`."""
    report: Report | None
    prompt_report: Report | None
    cache_shortage: str | None = None
    """If the cache has lowered `max_tokens`, reaching that is an error, with this message."""
    adapter: Adapter | None = None
    lora_request: LoRARequest | None = None
    """How the caller named it."""
    framing: Framing = UNFRAMED
    claims: tuple[tuple[int, ...], ...] = ()
    """For a request that is being verified, the tokens that each sample is said to have."""
    healed_ids: tuple[int, ...] = ()
    """What token healing took off the prompt."""
    mask_width: int = 0
    """If the ids that each token was drawn from are wanted, the most that there can be."""
    pooling: Pooling | None = None

    @property
    def keeps_filters(self) -> bool:
        """Whether a row of logits is read again as it was drawn from."""
        return bool(self.mask_width or (self.report and self.report.processed))

    @cached_property
    def prompt_array(self) -> Indexes:
        return np.array(self.prompt_ids, np.intp)

    @property
    def width(self) -> int:
        return self.params.best_of or self.params.n

    @property
    def ranked(self) -> bool:
        """Whether continuations compete. They do so by raw logprob, whichever kind is reported."""
        return self.params.use_beam_search or self.width > self.params.n

    @property
    def result_bytes(self) -> int:
        """About the most that the result could take."""
        per_token = _BYTES_PER_TOKEN + (self.report.bytes_per_position if self.report else 0) + 4 * self.mask_width
        per_sequence = _BYTES_PER_SEQUENCE + len(self.prompt_ids) * _BYTES_PER_TOKEN + self.max_tokens * per_token
        scores = len(self.prompt_ids) * self.prompt_report.bytes_per_position if self.prompt_report else 0
        pooled = self.pooling.result_bytes(len(self.prompt_ids)) if self.pooling else 0
        return self.width * per_sequence + scores + pooled
