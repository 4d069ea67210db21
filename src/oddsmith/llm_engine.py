"""The front door that takes one step at a time."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, Self

from oddsmith.base import checks as check
from oddsmith.checkpoints.given_tensors import WeightSource
from oddsmith.config import EngineArgs, NameOrPath
from oddsmith.errors import InvalidRequestError
from oddsmith.frontend.frontend import Ask
from oddsmith.frontend.local import LocalEngine
from oddsmith.frontend.prompts import Prompt
from oddsmith.lora.request import LoRARequest
from oddsmith.outputs import EngineStats, RequestOutput
from oddsmith.sampling_params import SamplingParams
from oddsmith.text.tokenizer import Tokenizer


class LLMEngine:
    """Add requests, then call `step` until none is unfinished. For one thread at a time.

    Takes a model and the keywords of `EngineArgs`.
    """

    def __init__(self, model: NameOrPath, **options: Any) -> None:
        self._attach(LocalEngine(EngineArgs(model, **options)))

    def _attach(self, engine: LocalEngine) -> None:
        self._engine, self._stream = engine, engine.stream()

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        return cls(**vars(engine_args))

    @property
    def max_model_len(self) -> int:
        return self._engine.config.max_model_len

    @property
    def fingerprint(self) -> str:
        """As `LLM.fingerprint`."""
        return self._engine.fingerprint.text

    def get_tokenizer(self) -> Tokenizer:
        return self._engine.tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """What the model's generation config asks for."""
        return SamplingParams(**self._engine.config.sampling_defaults)

    def add_request(
        self,
        request_id: str,
        prompt: Prompt,
        params: SamplingParams,
        arrival_time: float | None = None,
        lora_request: LoRARequest | str | None = None,
        tokenization_kwargs: Mapping[str, object] | None = None,
        priority: int = 0,
    ) -> str:
        """Queues a request, or raises `InvalidRequestError` and changes nothing. Lower priorities go first."""
        if (name := check.text("request_id", request_id)) in self._stream:
            raise InvalidRequestError(f"request_id {check.shown(name)} is in use. Give each its own.", "request_id")
        (request,) = self._engine.frontend.admit([Ask(prompt, params, priority, lora_request)], tokenization_kwargs)
        self._stream.add({name: request}, arrival_time)
        return request_id

    def abort_request(self, request_ids: str | Iterable[str]) -> None:
        """Drops requests, with no further output. An id that is not running is passed over."""
        self._stream.abort([request_ids] if isinstance(request_ids, str) else request_ids)

    def has_unfinished_requests(self) -> bool:
        return bool(len(self._stream) or self._engine.driver.open)

    def get_num_unfinished_requests(self) -> int:
        return len(self._stream)

    def reset_prefix_cache(self) -> bool:
        """Forgets every cached prefix, unless requests are running. Says whether it did."""
        return self._engine.reset_prefix_cache()

    @property
    def weight_version(self) -> int:
        return self._engine.fingerprint.weights.version

    def update_weights(self, source: WeightSource) -> int:
        """As `LLM.update_weights`. It is refused while requests are unfinished."""
        return self._engine.update_weights(source)

    def get_stats(self) -> EngineStats:
        """As of the last step or change. Any thread may ask."""
        return dataclasses.replace(self._engine.driver.stats)

    def step(self) -> list[RequestOutput]:
        """Computes one batch, and returns the outputs that it brought about."""
        return self._stream.advance()


class AttachedLLMEngine(LLMEngine):
    """The `llm_engine` of an `LLM`, whose model and cache it shares."""

    def __init__(self, engine: LocalEngine) -> None:
        self._attach(engine)
