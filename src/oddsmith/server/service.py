"""Runs what has been admitted through the engine, to the bytes of its response."""

import asyncio
import uuid
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, contextmanager
from typing import TypeVar

import orjson

from oddsmith.base.checks import in_bytes
from oddsmith.base.json_data import JsonObject
from oddsmith.decoding.request import Request
from oddsmith.engine.fingerprint import with_adapter
from oddsmith.errors import EnginePausedError, GenerationError
from oddsmith.frontend.remote import RemoteEngine
from oddsmith.outputs import RequestOutput
from oddsmith.protocol.replies import Reply, envelope
from oddsmith.server.admission import Admission, Admitted, ModelBody
from oddsmith.server.errors import busy, error_body
from oddsmith.server.metrics import Meter, Metrics
from oddsmith.server.settings import Settings

_Result = TypeVar("_Result")
_JSON_BYTES_PER_LOGPROB = 160  # Its text, twice over while the body is put together.
# Writing more logprobs than this would hold up the event loop, and so every other stream.
_LOGPROBS_WORTH_A_THREAD = 500


def _encoded(reply: Reply, chunks: Iterable[JsonObject]) -> bytes:
    def event(chunk: JsonObject) -> bytes:
        name = f"event: {chunk['type']}\n" if reply.names_events else ""
        return name.encode() + b"data: " + orjson.dumps(chunk) + b"\n\n"

    return b"".join(map(event, chunks))


class Service:
    def __init__(self, engine: RemoteEngine, settings: Settings) -> None:
        self.engine, self.settings, self.tokenizer = engine, settings, engine.tokenizer
        self.names = list(settings.served_model_name) or [engine.config.model_name]
        self.admission = Admission(engine, settings, self.names)
        self.metrics = Metrics(engine.supervisor, self.names[0])
        self._open_bytes = 0
        # Apart from the threads that write responses, which slow admissions must not use up.
        self._admitters = ThreadPoolExecutor(8, "oddsmith-admit")

    async def off_the_loop(self, work: Callable[[], _Result]) -> _Result:
        return await asyncio.get_running_loop().run_in_executor(self._admitters, work)

    async def respond(self, body: ModelBody, request_id: str | None, streams: bool) -> AsyncGenerator[bytes, None]:
        """Yields a whole JSON body once, or a stream's events."""
        about = envelope(self.engine.fingerprint, request_id or uuid.uuid4().hex, body.model or self.names[0])
        admitted = await self.off_the_loop(lambda: self.admission.admit(body, about))
        requests, reply, _ = admitted
        about["system_fingerprint"] = with_adapter(about["system_fingerprint"], requests[0].adapter)
        with self._reserving(admitted):
            if not streams:
                outputs = await self._final_outputs(requests, about)
                yield await asyncio.to_thread(lambda: orjson.dumps(reply.whole(outputs)))
                return
            assert isinstance(reply, Reply)
            yield _encoded(reply, reply.first_chunks())  # Admitted, so the stream may start.
            try:
                async with aclosing(self._outputs(requests, about)) as deltas:
                    async for index, delta in deltas:
                        yield await _events(reply, index, delta, requests[index])
                ending = list(reply.last_chunks())
            except Exception as error:
                ending = list(reply.failure_chunks(error_body(error)))
            yield _encoded(reply, ending) + (b"" if reply.names_events else b"data: [DONE]\n\n")

    async def _outputs(
        self, requests: list[Request], about: JsonObject
    ) -> AsyncGenerator[tuple[int, RequestOutput], None]:
        """`about` is their envelope. An update may come between its making and their start."""
        meters = [Meter(self.metrics) for _ in requests]
        try:
            async with aclosing(self.engine.run(requests, "served")) as outputs:
                async for index, output in outputs:
                    meters[index].observe(output)
                    if _was_aborted_empty(output, requests[index]):
                        raise EnginePausedError("Generation was paused before the request had a result. Send it again.")
                    if output.weight_version is not None:
                        fingerprint = self.engine.supervisor.fingerprints[output.weight_version]
                        about["system_fingerprint"] = with_adapter(fingerprint, requests[index].adapter)
                    yield index, output
        finally:
            for meter in meters:
                if not meter.finished:
                    self.metrics.count_ending("abort")

    async def _final_outputs(self, requests: list[Request], about: JsonObject) -> list[RequestOutput]:
        final: dict[int, RequestOutput] = {}
        async with aclosing(self._outputs(requests, about)) as outputs:
            async for index, output in outputs:
                if output.error:  # The others would be computed for nothing.
                    raise GenerationError(output.error)
                final[index] = output
        return [final[index] for index in range(len(requests))]

    @contextmanager
    def _reserving(self, admitted: Admitted) -> Iterator[None]:
        """Counts a request's largest possible result against the memory that open requests may take."""
        size = sum(request.result_bytes for request in admitted.requests)
        size += admitted.json_logprobs * _JSON_BYTES_PER_LOGPROB
        if self._open_bytes and self._open_bytes + size > (limit := self.settings.max_open_result_bytes):
            raise busy(f"The results of open requests could pass {in_bytes(limit)} (--max-open-result-bytes).")
        self._open_bytes += size
        try:
            yield
        finally:
            self._open_bytes -= size


def _was_aborted_empty(output: RequestOutput, request: Request) -> bool:
    """A generation that has started keeps what it has so far. Part of a score is of no use."""
    is_aborted = any(one.finish_reason == "abort" for one in output.outputs)
    has_started = output.metrics and output.metrics.first_scheduled_time
    return is_aborted and not (has_started and request.max_tokens)


async def _events(reply: Reply, index: int, delta: RequestOutput, request: Request) -> bytes:
    def write() -> bytes:
        return _encoded(reply, reply.chunks(index, delta))

    tokens = sum(len(new.token_ids) for new in delta.outputs)
    entries = tokens * request.report.entries_per_position if request.report else 0
    if request.prompt_report or max(entries, tokens) > _LOGPROBS_WORTH_A_THREAD:
        return await asyncio.to_thread(write)
    return write()
