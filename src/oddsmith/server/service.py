"""Takes a parsed request through the server's limits and the engine, to the bytes of its response."""

import asyncio
import logging
import uuid
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, contextmanager
from dataclasses import asdict
from typing import Any, TypeVar

import orjson

from oddsmith.analysis import scoring
from oddsmith.async_llm import AsyncLLM
from oddsmith.base.checks import in_bytes, shown
from oddsmith.decoding.continuation import RequestSpec
from oddsmith.engine.accumulator import Transcript
from oddsmith.errors import GenerationError, InvalidRequestError
from oddsmith.outputs import RequestOutput
from oddsmith.protocol.replies import Reply, envelope, reply_to, usage
from oddsmith.protocol.requests import ChatRequest, CompletionRequest, LoglikelihoodRequest
from oddsmith.protocol.translate import Translator, in_the_words_of
from oddsmith.server.errors import busy, error_body
from oddsmith.server.metrics import Meter, Metrics
from oddsmith.server.settings import Settings

_Result = TypeVar("_Result")
_JSON_BYTES_PER_LOGPROB = 160  # Its text, twice over while the body is put together.
# Writing more logprobs than this would hold up the event loop, and so every other stream.
_LOGPROBS_WORTH_A_THREAD = 500
_log = logging.getLogger("oddsmith")


def _json_logprobs(spec: RequestSpec, prompt_copies: int) -> int:
    """The most that a request's response could list."""
    generated = spec.params.n * spec.max_tokens * spec.report.entries_per_position if spec.report else 0
    scored = len(spec.prompt_ids) * spec.prompt_report.entries_per_position if spec.prompt_report else 0
    return generated + prompt_copies * scored


def _event(body: object) -> bytes:
    return b"data: " + orjson.dumps(body) + b"\n\n"


class Service:
    def __init__(self, llm: AsyncLLM, settings: Settings) -> None:
        self.llm, self.settings, self.tokenizer = llm, settings, llm.get_tokenizer()
        self.names = list(settings.served_model_name) or [llm._setup.files.name]
        self.translator = Translator(llm._setup, settings.trust_request_chat_template)
        self.metrics = Metrics(llm, self.names[0])
        self._open_bytes = 0
        # Apart from the threads that write responses, which slow admissions must not use up.
        self._admitters = ThreadPoolExecutor(8, "oddsmith-admit")

    async def off_the_loop(self, work: Callable[[], _Result]) -> _Result:
        return await asyncio.get_running_loop().run_in_executor(self._admitters, work)

    def _envelope(self, request_id: str | None, model: str | None) -> dict[str, Any]:
        return envelope(self.llm._setup, request_id or uuid.uuid4().hex, model or self.names[0])

    def _check_fan_out(self, sequences: int, param: str) -> None:
        if sequences > (limit := self.settings.max_sequences_per_request):
            raise InvalidRequestError(
                f"The request has {sequences} sequences (prompts times samples), over the limit of {limit} "
                "(--max-sequences-per-request).",
                param,
            )

    def _admit(self, request: CompletionRequest | ChatRequest, id: str) -> tuple[list[Transcript], int]:
        """The requests for the engine, and how many logprobs their JSON could hold."""
        with in_the_words_of(request):
            is_chat = isinstance(request, ChatRequest)
            translated = self.translator.translate(request)
            params = translated.params
            self._check_fan_out(
                len(translated.prompts) * (params.best_of or params.n),
                "best_of" if params.best_of else "n" if params.n > 1 else "prompt",
            )
            requests = [(prompt, params) for prompt in translated.prompts]
            transcripts = self.llm._admit(requests, id, translated.tokenization, request.priority or 0)
            # Each choice of a completion repeats the prompt's scores, and does so twice under echo.
            copies = 1 if is_chat else params.n * (2 if request.echo else 1)
            entries = sum(_json_logprobs(transcript.spec, copies) for transcript in transcripts)
            if request.logprobs_format == "base64":
                entries //= 15  # That much smaller, value for value.
            if entries > (limit := self.settings.max_json_logprobs):
                advice = "" if request.logprobs_format == "base64" else ', or set logprobs_format to "base64"'
                raise InvalidRequestError(
                    f"The response could be the size of {entries} JSON logprobs, over the limit of {limit} "
                    f"(--max-json-logprobs). Lower max_tokens or the number of logprobs{advice}.",
                    "logprobs" if transcripts[0].spec.report else "prompt_logprobs",
                )
        if self.settings.enable_log_requests:
            _log.info("Request %s: %r with %r", shown(id), translated.prompts, params)
        return transcripts, entries

    async def _outputs(self, transcripts: list[Transcript]) -> AsyncGenerator[tuple[int, RequestOutput], None]:
        meters = [Meter(self.metrics) for _ in transcripts]
        try:
            async with aclosing(self.llm._run(transcripts)) as outputs:
                async for index, output in outputs:
                    meters[index].observe(output)
                    yield index, output
        finally:
            for meter in meters:
                if not meter.finished:
                    self.metrics.count_ending("abort")

    async def _final_outputs(self, transcripts: list[Transcript]) -> list[RequestOutput]:
        final: dict[int, RequestOutput] = {}
        async with aclosing(self._outputs(transcripts)) as outputs:
            async for index, output in outputs:
                if output.error:  # The others would be computed for nothing.
                    raise GenerationError(output.error)
                final[index] = output
        return [final[index] for index in range(len(transcripts))]

    @contextmanager
    def _reserving(self, transcripts: Sequence[Transcript], json_logprobs: int) -> Iterator[None]:
        """Counts a request's largest possible result against the memory that open requests may take."""
        size = sum(transcript.spec.result_bytes for transcript in transcripts) + json_logprobs * _JSON_BYTES_PER_LOGPROB
        if self._open_bytes and self._open_bytes + size > (limit := self.settings.max_open_result_bytes):
            raise busy(f"The results of open requests could pass {in_bytes(limit)} (--max-open-result-bytes).")
        self._open_bytes += size
        try:
            yield
        finally:
            self._open_bytes -= size

    async def generate(
        self, request: CompletionRequest | ChatRequest, request_id: str | None
    ) -> AsyncGenerator[bytes, None]:
        about = self._envelope(request_id or request.request_id, request.model)
        transcripts, entries = await self.off_the_loop(lambda: self._admit(request, about["id"]))
        reply = reply_to(request, about, self.tokenizer, self.settings.return_tokens_as_token_ids)
        with self._reserving(transcripts, entries):
            if not request.stream:
                outputs = await self._final_outputs(transcripts)
                yield await asyncio.to_thread(lambda: orjson.dumps(reply.whole(outputs)))
                return
            yield b""  # Admitted, so the stream may start.
            try:
                async with aclosing(self._outputs(transcripts)) as deltas:
                    async for index, delta in deltas:
                        yield await _events(reply, index, delta, transcripts[index].spec)
                ending = list(reply.last_chunks())
            except Exception as error:
                ending = [error_body(error)]
            yield b"".join(map(_event, ending)) + b"data: [DONE]\n\n"

    async def loglikelihood(self, request: LoglikelihoodRequest, request_id: str | None) -> AsyncGenerator[bytes, None]:
        about = self._envelope(f"score-{request_id or uuid.uuid4().hex}", request.model)
        self._check_fan_out(len(request.requests), "requests")

        def admit() -> tuple[list[scoring.Window], list[Transcript]]:
            try:
                windows = [
                    scoring.pair_window(self.tokenizer, (pair.context, pair.continuation)) for pair in request.requests
                ]
                requests = [
                    ({"prompt_token_ids": w.token_ids, "cache_salt": request.cache_salt}, w.params) for w in windows
                ]
                return windows, self.llm._admit(requests, about["id"], priority=request.priority or 0)
            except InvalidRequestError as error:
                error.param = "priority" if error.param == "priority" else "requests"
                raise

        windows, transcripts = await self.off_the_loop(admit)
        with self._reserving(transcripts, 0):
            outputs = await self._final_outputs(transcripts)
            data = [{"index": i, **asdict(window.read(outputs[i]))} for i, window in enumerate(windows)]
            counts = usage(
                sum(len(w.token_ids) for w in windows), 0, sum(output.num_cached_tokens for output in outputs)
            )
            yield orjson.dumps({**about, "object": "list", "data": data, "usage": counts})


async def _events(reply: Reply, index: int, delta: RequestOutput, spec: RequestSpec) -> bytes:
    def write() -> bytes:
        return b"".join(map(_event, reply.chunks(index, delta)))

    entries = sum(len(new.token_ids) for new in delta.outputs) * spec.report.entries_per_position if spec.report else 0
    return await asyncio.to_thread(write) if spec.prompt_report or entries > _LOGPROBS_WORTH_A_THREAD else write()
