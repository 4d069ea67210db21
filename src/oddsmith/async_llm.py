"""The asynchronous front door. The engine runs in a child process, which has its own GIL and can be replaced."""

import asyncio
import dataclasses
import uuid
import weakref
from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from contextlib import aclosing, suppress
from typing import Any, Self

from oddsmith.base import checks as check
from oddsmith.config import EngineArgs
from oddsmith.engine.accumulator import Transcript
from oddsmith.engine.runner import block_bytes
from oddsmith.engine.setup import Setup
from oddsmith.engine.supervisor import Supervisor
from oddsmith.errors import EngineDeadError
from oddsmith.frontend.admission import Admission
from oddsmith.frontend.prompts import Prompt
from oddsmith.outputs import EngineStats, RequestOutput
from oddsmith.sampling_params import SamplingParams
from oddsmith.text.tokenizer import Tokenizer


class _Readers(dict[Transcript, tuple[asyncio.AbstractEventLoop, asyncio.Event]]):
    """Who waits for each transcript."""

    def wake(self, transcripts: list[Transcript]) -> None:
        by_loop: dict[asyncio.AbstractEventLoop, list[asyncio.Event]] = {}
        for loop, event in (self[t] for t in transcripts if t.readable and t in self):
            by_loop.setdefault(loop, []).append(event)
        for loop, events in by_loop.items():  # Once a step, not once a request.
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(_set_all, events)


def _set_all(events: list[asyncio.Event]) -> None:
    for event in events:
        event.set()


class AsyncLLM:
    """Takes a model and the keywords of `EngineArgs`, and returns once the engine is ready."""

    def __init__(self, model: Any, **options: Any) -> None:
        self._setup = setup = Setup(EngineArgs(model, **options))
        self._admission = Admission(setup)
        self._admission.warm_up()
        # Every child must find the model and the limits that requests were admitted against.
        pinned = dataclasses.replace(
            setup.args,
            revision=setup.files.commit,
            max_model_len=setup.max_model_len,
            kv_cache_memory_bytes=setup.num_blocks * block_bytes(setup.ops, setup.model),
        )
        self._readers = _Readers()
        self._admitting: dict[object, str] = {}
        self._supervisor = Supervisor(pinned, EngineStats(0, 0, setup.num_blocks, 0, 0, 0), self._readers.wake)
        self._close = weakref.finalize(self, self._supervisor.close)

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        return cls(**vars(engine_args))

    @property
    def max_model_len(self) -> int:
        return self._setup.max_model_len

    def get_tokenizer(self) -> Tokenizer:
        return self._setup.tokenizer

    def get_stats(self) -> EngineStats:
        """As of the engine's last step."""
        return self._supervisor.stats

    async def check_health(self) -> None:
        """Raises `EngineDeadError` unless the engine process is ready to work."""
        if not self._supervisor.healthy:
            raise EngineDeadError("The engine process is not running.")

    def shutdown(self) -> None:
        """Ends the engine process. Open requests raise `EngineDeadError`."""
        self._close()

    async def generate(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams,
        request_id: str | None = None,
        *,
        lora_request: None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        priority: int = 0,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yields outputs as `output_kind` asks. Closing or cancelling the generator aborts the request."""
        check.absent(lora_request=lora_request)
        name = uuid.uuid4().hex if request_id is None else check.text("request_id", request_id)
        self._admitting[ticket := object()] = name
        try:
            requests = [(prompt, sampling_params)]
            transcripts = await asyncio.to_thread(self._admit, requests, name, tokenization_kwargs, priority)
        finally:
            aborted = self._admitting.pop(ticket, None) is None
        if aborted:
            transcripts[0].end("abort")
        async with aclosing(self._run(transcripts)) as outputs:
            async for _, output in outputs:
                yield output

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Ends every open request with such an id. Its last output has `finish_reason="abort"`."""
        names = {request_id} if isinstance(request_id, str) else set(request_id)
        for ticket in [ticket for ticket, name in self._admitting.items() if name in names]:
            del self._admitting[ticket]
        with self._supervisor.lock:
            self._supervisor.abort([transcript for transcript in self._readers if transcript.name in names])

    def _admit(
        self,
        requests: Sequence[tuple[object, object]],
        name: str,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        priority: int = 0,
    ) -> list[Transcript]:
        """This can take long, so it belongs on a thread."""
        specs = self._admission.admit_all(requests, tokenization_kwargs)
        return [Transcript(spec, name, priority, self._setup.tokenizer.token_bytes) for spec in specs]

    async def _run(self, transcripts: list[Transcript]) -> AsyncGenerator[tuple[int, RequestOutput], None]:
        """Runs admitted requests together, and yields each output with its request's index."""
        supervisor, changed, unread = self._supervisor, asyncio.Event(), dict(enumerate(transcripts))
        try:
            with supervisor.lock:
                self._readers.update(dict.fromkeys(transcripts, (asyncio.get_running_loop(), changed)))
                supervisor.submit(transcript for transcript in transcripts if not transcript.finished)
            while True:
                changed.clear()
                with supervisor.lock:
                    outputs = [
                        (index, transcript.read()) for index, transcript in unread.items() if transcript.readable
                    ]
                for index, output in outputs:
                    if output.finished:
                        del unread[index]
                    yield index, output
                if not unread:
                    return
                await changed.wait()
        finally:
            with supervisor.lock:
                for transcript in transcripts:
                    self._readers.pop(transcript, None)
                supervisor.abort(transcripts)
