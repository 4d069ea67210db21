"""Takes a parsed request through the server's limits and the engine, to the bytes of its response."""

import asyncio
import logging
import uuid
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, contextmanager
from functools import cached_property
from typing import TypeVar

import orjson

from oddsmith.base.checks import in_bytes, shown
from oddsmith.base.json_data import JsonObject
from oddsmith.decoding.request import Request
from oddsmith.engine.fingerprint import with_adapter
from oddsmith.errors import EnginePausedError, GenerationError, InvalidRequestError
from oddsmith.frontend.chat import EFFORT_VARIABLES
from oddsmith.frontend.frontend import Ask, under_adapter
from oddsmith.frontend.remote import RemoteEngine
from oddsmith.outputs import RequestOutput
from oddsmith.protocol.body_checker import BodyChecker
from oddsmith.protocol.decisions import Decisions, DecisionsRequest
from oddsmith.protocol.embeddings import EmbeddingReply, EmbeddingRequest, about_input
from oddsmith.protocol.replies import Reply, envelope, usage
from oddsmith.protocol.requests import CompletionRequest, Conversation, ModelRequest, TemplateFields
from oddsmith.protocol.responses_api.request import ResponsesRequest
from oddsmith.protocol.routes import reply_to
from oddsmith.protocol.translate import AnyGeneration, Translator, in_the_words_of
from oddsmith.sampling_params import SamplingParams
from oddsmith.server.errors import busy, error_body
from oddsmith.server.metrics import Meter, Metrics
from oddsmith.server.scoring import Entry, ScoringRequest, ScoringTranslator, least_sequences, listed_field
from oddsmith.server.settings import Settings
from oddsmith.server.token_limits import TokenLimits

_Result = TypeVar("_Result")
_JSON_BYTES_PER_LOGPROB = 160  # Its text, twice over while the body is put together.
# Writing more logprobs than this would hold up the event loop, and so every other stream.
_LOGPROBS_WORTH_A_THREAD = 500
_log = logging.getLogger("oddsmith")


def _json_logprobs(request: Request, prompt_copies: int) -> int:
    """The most that a request's response could list."""
    entries = 0
    if request.report:
        entries += request.params.n * request.max_tokens * request.report.entries_per_position
    if request.prompt_report:
        entries += prompt_copies * len(request.prompt_ids) * request.prompt_report.entries_per_position
    return entries


def _encoded(reply: Reply, chunks: Iterable[JsonObject]) -> bytes:
    def event(chunk: JsonObject) -> bytes:
        name = f"event: {chunk['type']}\n" if reply.names_events else ""
        return name.encode() + b"data: " + orjson.dumps(chunk) + b"\n\n"

    return b"".join(map(event, chunks))


class Service:
    def __init__(self, engine: RemoteEngine, settings: Settings) -> None:
        self.engine, self.settings, self.tokenizer = engine, settings, engine.tokenizer
        self.names = list(settings.served_model_name) or [engine.config.model_name]
        self.body_checker = BodyChecker(self.names, engine.adapters)
        self.translator = Translator(engine.config, engine.tokenizer, settings.trust_request_chat_template)
        self.limits = TokenLimits(engine.tokenizer, engine.config.max_model_len, settings.max_tokenize_tokens)
        self.metrics = Metrics(engine.supervisor, self.names[0])
        self._open_bytes = 0
        # Apart from the threads that write responses, which slow admissions must not use up.
        self._admitters = ThreadPoolExecutor(8, "oddsmith-admit")
        if settings.default_chat_template_kwargs:  # What would fail every chat fails now.
            defaults = Conversation(chat_template_kwargs=settings.default_chat_template_kwargs)
            self.translator.render(defaults, [{"role": "user", "content": "Hello"}])

    def add_template_defaults(self, body: TemplateFields | DecisionsRequest) -> None:
        """A request's reasoning effort outranks a default that switches thinking on or off."""
        if defaults := self.settings.default_chat_template_kwargs:
            if _sets_effort(body):
                defaults = {name: value for name, value in defaults.items() if name not in EFFORT_VARIABLES}
            body.chat_template_kwargs = defaults | (body.chat_template_kwargs or {})

    async def off_the_loop(self, work: Callable[[], _Result]) -> _Result:
        return await asyncio.get_running_loop().run_in_executor(self._admitters, work)

    def _envelope(self, request_id: str | None, model: str | None) -> JsonObject:
        return envelope(self.engine.fingerprint, request_id or uuid.uuid4().hex, model or self.names[0])

    def _check_fan_out(self, sequences: int, param: str, counted: str = "prompts times samples") -> None:
        if sequences > (limit := self.settings.max_sequences_per_request):
            raise InvalidRequestError(
                f"The request has {sequences} sequences ({counted}), over the limit of {limit} "
                "(--max-sequences-per-request).",
                param,
            )

    def admit(self, body: ModelRequest, asks: Sequence[Ask], tokenization: JsonObject | None = None) -> list[Request]:
        """Under the adapter that the body names."""
        return self.engine.admit(under_adapter(asks, self.body_checker.lora_request(body)), tokenization)

    def _admit(self, body: AnyGeneration, about: JsonObject) -> tuple[list[Request], int, Reply]:
        """The requests for the engine, how many logprobs their JSON could hold, and what will write it."""
        with in_the_words_of(body):
            translated = self.translator.translate(body)
            params = translated.params
            self._check_fan_out(len(translated.prompts) * (params.best_of or params.n), _fan_out_field(params))
            if params.truncate_prompt_tokens is not None:
                self.limits.check_truncated(translated.prompts)
            requests = self.admit(body, translated.asks, translated.tokenization)
            entries = self._checked_json_logprobs(body, requests)
        if self.settings.enable_log_requests:
            _log.info("Request %s: %r with %r", shown(about["id"]), translated.prompts, params)
        reply = reply_to(body, translated, about, self.tokenizer, self.settings.return_tokens_as_token_ids)
        return requests, entries, reply

    def _checked_json_logprobs(self, body: AnyGeneration, requests: list[Request]) -> int:
        copies = 1
        if isinstance(body, CompletionRequest):
            # Each choice repeats the prompt's scores, and does so twice under echo.
            copies = requests[0].params.n * (2 if body.echo else 1)
        entries = sum(_json_logprobs(request, copies) for request in requests)
        if isinstance(body, ResponsesRequest):  # The text has its own, beside those of all tokens.
            entries *= 2
        if body.logprobs_format == "base64":
            entries //= 15  # That much smaller, value for value.
        # The ids of a sampling mask are as small.
        entries += sum(request.params.n * request.max_tokens * request.mask_width for request in requests) // 15
        if entries > (limit := self.settings.max_json_logprobs):
            has_no_smaller = body.logprobs_format == "base64" or isinstance(body, ResponsesRequest)
            advice = "" if has_no_smaller else ', or set logprobs_format to "base64"'
            advice += ", or set top_k to bound the sampling masks" if requests[0].mask_width else ""
            raise InvalidRequestError(
                f"The response could be the size of {entries} JSON logprobs, over the limit of {limit} "
                f"(--max-json-logprobs). Lower max_tokens or the number of logprobs{advice}.",
                "logprobs" if requests[0].report else "prompt_logprobs",
            )
        return entries

    async def _outputs(
        self, requests: list[Request], about: JsonObject
    ) -> AsyncGenerator[tuple[int, RequestOutput], None]:
        """`about` is their envelope. An update may come between its making and their start."""
        meters = [Meter(self.metrics) for _ in requests]
        try:
            async with aclosing(self.engine.run(requests, "served")) as outputs:
                async for index, output in outputs:
                    meters[index].observe(output)
                    if _was_aborted_unstarted(output):
                        raise EnginePausedError("Generation was paused before the request had started. Send it again.")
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
    def _reserving(self, requests: Sequence[Request], json_logprobs: int) -> Iterator[None]:
        """Counts a request's largest possible result against the memory that open requests may take."""
        size = sum(request.result_bytes for request in requests) + json_logprobs * _JSON_BYTES_PER_LOGPROB
        if self._open_bytes and self._open_bytes + size > (limit := self.settings.max_open_result_bytes):
            raise busy(f"The results of open requests could pass {in_bytes(limit)} (--max-open-result-bytes).")
        self._open_bytes += size
        try:
            yield
        finally:
            self._open_bytes -= size

    async def generate(self, body: AnyGeneration, request_id: str | None) -> AsyncGenerator[bytes, None]:
        about = self._envelope(request_id or body.request_id, body.model)
        requests, entries, reply = await self.off_the_loop(lambda: self._admit(body, about))
        with self._reserving(requests, entries):
            if not body.stream:
                outputs = await self._final_outputs(requests, about)
                yield await asyncio.to_thread(lambda: orjson.dumps(reply.whole(outputs)))
                return
            yield _encoded(reply, reply.first_chunks())  # Admitted, so the stream may start.
            try:
                async with aclosing(self._outputs(requests, about)) as deltas:
                    async for index, delta in deltas:
                        yield await _events(reply, index, delta, requests[index])
                ending = list(reply.last_chunks())
            except Exception as error:
                ending = list(reply.failure_chunks(error_body(error)))
            yield _encoded(reply, ending) + (b"" if reply.names_events else b"data: [DONE]\n\n")

    @cached_property
    def _scoring(self) -> ScoringTranslator:
        variables = self.settings.default_chat_template_kwargs or {}
        return ScoringTranslator(self.engine.config, self.tokenizer, self.limits, variables)

    def _admit_scored(self, body: ScoringRequest) -> tuple[list[Entry], list[Request]]:
        try:
            entries = list(self._scoring.entries(body))
            asks = [
                Ask({"prompt_token_ids": ask.prompt, "cache_salt": body.cache_salt}, ask.params, body.priority or 0)
                for entry in entries
                for ask in entry.asks
            ]
            return entries, self.admit(body, asks)
        except InvalidRequestError as error:
            error.param = error.param if error.param in type(body).model_fields else listed_field(body)
            raise

    async def score(self, body: ScoringRequest, request_id: str | None) -> AsyncGenerator[bytes, None]:
        about = self._envelope(f"score-{request_id or uuid.uuid4().hex}", body.model)
        self._check_fan_out(least_sequences(body), listed_field(body))
        entries, requests = await self.off_the_loop(lambda: self._admit_scored(body))
        with self._reserving(requests, sum(entry.records for entry in entries)):
            outputs = await self._final_outputs(requests, about)

            def response() -> bytes:
                unread = iter(outputs)
                data = [{"index": index, **entry.read(unread)} for index, entry in enumerate(entries)]
                tokens = sum(len(output.prompt_token_ids) for output in outputs)
                cached = sum(output.num_cached_tokens for output in outputs)
                return orjson.dumps({**about, "object": "list", "data": data, "usage": usage(tokens, 0, cached)})

            yield await asyncio.to_thread(response)

    def _admit_inputs(self, body: EmbeddingRequest) -> list[Request]:
        with about_input():
            self._check_fan_out(len(body.prompts), "input")
            if body.truncate_prompt_tokens is not None:
                self.limits.check_truncated(body.prompts)
            return self.admit(body, body.asks(self.engine.config), body.tokenization)

    async def embed(self, body: EmbeddingRequest, request_id: str | None) -> AsyncGenerator[bytes, None]:
        about = self._envelope(request_id, body.model)
        requests = await self.off_the_loop(lambda: self._admit_inputs(body))
        with self._reserving(requests, 0):
            outputs = await self._final_outputs(requests, about)
            yield await asyncio.to_thread(lambda: orjson.dumps(EmbeddingReply(body, about).whole(outputs)))

    def _admit_questions(self, body: DecisionsRequest, about: JsonObject) -> tuple[Decisions, list[Request]]:
        with in_the_words_of(body):
            self.translator.check_variables(body.chat_template_kwargs)
            decisions = Decisions(body, about, self.tokenizer, self.engine.config.context_length)
            self._check_fan_out(decisions.sequences, "questions", "one for each spelling of each option")
            return decisions, self.admit(body, decisions.asks(self._scoring.scorer))

    async def decide(self, body: DecisionsRequest) -> AsyncGenerator[bytes, None]:
        about = self._envelope(None, body.model)
        decisions, requests = await self.off_the_loop(lambda: self._admit_questions(body, about))
        with self._reserving(requests, 0):
            outputs = await self._final_outputs(requests, about)
            yield await asyncio.to_thread(lambda: orjson.dumps(decisions.whole(outputs)))


def _sets_effort(body: TemplateFields | DecisionsRequest) -> bool:
    if isinstance(body, ResponsesRequest):
        return bool(body.reasoning and body.reasoning.effort)
    return not isinstance(body, Conversation) or bool(body.reasoning_effort)  # A decision is made without thinking.


def _was_aborted_unstarted(output: RequestOutput) -> bool:
    is_aborted = any(one.finish_reason == "abort" for one in output.outputs)
    return is_aborted and not (output.metrics and output.metrics.first_scheduled_time)


def _fan_out_field(params: SamplingParams) -> str:
    if params.best_of:
        return "best_of"
    return "n" if params.n > 1 else "prompt"


async def _events(reply: Reply, index: int, delta: RequestOutput, request: Request) -> bytes:
    def write() -> bytes:
        return _encoded(reply, reply.chunks(index, delta))

    tokens = sum(len(new.token_ids) for new in delta.outputs)
    entries = tokens * request.report.entries_per_position if request.report else 0
    if request.prompt_report or max(entries, tokens) > _LOGPROBS_WORTH_A_THREAD:
        return await asyncio.to_thread(write)
    return write()
