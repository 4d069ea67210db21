"""The asynchronous front door."""

import asyncio
import uuid
from collections.abc import AsyncGenerator, Iterable, Mapping
from contextlib import aclosing
from typing import Any, Self

from oddsmith.base import checks as check
from oddsmith.checkpoints.given_tensors import WeightSource
from oddsmith.config import EngineArgs, NameOrPath
from oddsmith.frontend.embedding import as_embedding, embedding_asks
from oddsmith.frontend.frontend import Ask, under_adapter
from oddsmith.frontend.prompts import Prompt
from oddsmith.frontend.remote import RemoteEngine
from oddsmith.lora.request import LoRARequest
from oddsmith.outputs import EmbeddingRequestOutput, EngineStats, RequestOutput
from oddsmith.pooling_params import PoolingParams
from oddsmith.sampling_params import SamplingParams
from oddsmith.text.tokenizer import Tokenizer


class AsyncLLM:
    """A model in a child process. Takes the keywords of `EngineArgs`, and returns once the engine is ready."""

    def __init__(self, model: NameOrPath, **options: Any) -> None:
        self._engine = RemoteEngine(EngineArgs(model, **options))
        self._admitting: dict[object, str] = {}
        """The id of each request that is being admitted, by a ticket of its own, since ids need not be unique."""

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        return cls(**vars(engine_args))

    @property
    def max_model_len(self) -> int:
        return self._engine.config.max_model_len

    @property
    def fingerprint(self) -> str:
        """As `LLM.fingerprint`. It is ready when the engine is, so it never holds up an event loop."""
        return self._engine.fingerprint

    def get_tokenizer(self) -> Tokenizer:
        return self._engine.tokenizer

    def get_stats(self) -> EngineStats:
        """As of the engine's last step."""
        return self._engine.supervisor.stats

    async def check_health(self) -> None:
        """Raises `EngineDeadError` unless the engine process is ready to work."""
        self._engine.check_health()

    def shutdown(self) -> None:
        """Ends the engine process. Open requests raise `EngineDeadError`."""
        self._engine.shutdown()

    async def generate(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams,
        request_id: str | None = None,
        *,
        lora_request: LoRARequest | str | None = None,
        tokenization_kwargs: Mapping[str, object] | None = None,
        priority: int = 0,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yields outputs as `output_kind` asks. Closing or cancelling the generator aborts the request."""
        asks = [Ask(prompt, sampling_params, priority, lora_request)]
        async with aclosing(self._run(asks, request_id, tokenization_kwargs)) as outputs:
            async for output in outputs:
                yield output

    async def embed(
        self,
        prompt: Prompt,
        pooling_params: PoolingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: LoRARequest | str | None = None,
        tokenization_kwargs: Mapping[str, object] | None = None,
        priority: int = 0,
    ) -> EmbeddingRequestOutput:
        """As `LLM.embed`, for one prompt."""
        asks = under_adapter(embedding_asks(self._engine.config, [prompt], pooling_params, priority), lora_request)
        (output,) = [output async for output in self._run(asks, request_id, tokenization_kwargs)]
        return as_embedding(output)

    async def _run(
        self, asks: list[Ask], request_id: str | None, tokenization_kwargs: Mapping[str, object] | None
    ) -> AsyncGenerator[RequestOutput, None]:
        name = uuid.uuid4().hex if request_id is None else check.text("request_id", request_id)
        ticket = object()
        self._admitting[ticket] = name
        try:
            requests = await asyncio.to_thread(self._engine.admit, asks, tokenization_kwargs)
        finally:
            aborted = self._admitting.pop(ticket, None) is None
        async with aclosing(self._engine.run(requests, name, aborted)) as outputs:
            async for _, output in outputs:
                yield output

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Ends every open request with such an id. Its last output has `finish_reason="abort"`."""
        names = {request_id} if isinstance(request_id, str) else set(request_id)
        for ticket in [ticket for ticket, name in self._admitting.items() if name in names]:
            del self._admitting[ticket]
        self._engine.abort(names)

    @property
    def weight_version(self) -> int:
        return self._engine.weight_version

    async def update_weights(self, source: WeightSource) -> int:
        """As `LLM.update_weights`. Open requests first end under the old weights, and new ones wait for the new."""
        return await self._engine.control.update_weights(source)

    async def pause_generation(self, *, mode: str = "abort", clear_cache: bool = True) -> None:
        """Aborts the open requests, waits for them or keeps them frozen. Only "keep" lets new ones queue."""
        await self._engine.control.pause(mode, clear_cache)

    async def resume_generation(self) -> None:
        self._engine.control.resume()

    async def is_paused(self) -> bool:
        return self._engine.control.is_paused

    async def reset_prefix_cache(self) -> bool:
        """Later requests find nothing that earlier ones computed. Those that are open go on."""
        self._engine.control.reset_prefix_cache()
        return True
