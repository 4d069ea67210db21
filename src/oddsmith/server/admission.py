"""Turns a body into requests for the engine, and into what will write their response. It refuses what is too large."""

import logging
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from oddsmith.base.checks import shown
from oddsmith.base.json_data import JsonObject
from oddsmith.decoding.request import Request
from oddsmith.errors import InvalidRequestError
from oddsmith.frontend.chat import EFFORT_VARIABLES, ChatPrompt
from oddsmith.frontend.frontend import Ask, scoring_asks, under_adapter
from oddsmith.frontend.remote import RemoteEngine
from oddsmith.protocol.body_checker import BodyChecker
from oddsmith.protocol.decisions import Decisions, DecisionsRequest
from oddsmith.protocol.embeddings import EmbeddingReply, EmbeddingRequest
from oddsmith.protocol.replies import WholeReply
from oddsmith.protocol.requests import (
    CompletionRequest,
    Conversation,
    LoglikelihoodRequest,
    ModelRequest,
    ScoredChat,
    TemplateFields,
)
from oddsmith.protocol.responses_api.request import ResponsesRequest
from oddsmith.protocol.routes import reply_to
from oddsmith.protocol.translate import AnyGeneration, Translator, in_the_words_of
from oddsmith.sampling_params import SamplingParams
from oddsmith.server.scoring import ScoringReply, ScoringRequest, ScoringTranslator, least_sequences, listed_field
from oddsmith.server.settings import Settings
from oddsmith.server.token_limits import TokenLimits

ModelBody = AnyGeneration | ScoringRequest | EmbeddingRequest | DecisionsRequest
"""Of a route that runs the model."""
_BASE64_SAVING = 15  # A value in base64 is that much smaller than in JSON. The ids of a sampling mask are as small.
_log = logging.getLogger("oddsmith")


class Admitted(NamedTuple):
    requests: list[Request]
    reply: WholeReply
    json_logprobs: int = 0
    """The most that the response could list."""


class Admission:
    def __init__(self, engine: RemoteEngine, settings: Settings, names: list[str]) -> None:
        self._engine, self._settings = engine, settings
        self._translator = Translator(engine.config, engine.tokenizer, settings.trust_request_chat_template)
        self.body_checker = BodyChecker(names, engine.adapters)
        self.limits = TokenLimits(engine.tokenizer, engine.config.max_model_len, settings.max_tokenize_tokens)
        if settings.default_chat_template_kwargs:  # What would fail every chat fails now.
            self.render(Conversation(), [{"role": "user", "content": "Hello"}])

    def admit(self, body: ModelBody, envelope: JsonObject) -> Admitted:
        if isinstance(body, TemplateFields | DecisionsRequest):
            self._add_template_defaults(body)
        if isinstance(body, DecisionsRequest):
            return self._decisions(body, envelope)
        if isinstance(body, EmbeddingRequest):
            return self._embeddings(body, envelope)
        if isinstance(body, ScoringRequest):
            return self._scores(body, envelope)
        return self._generation(body, envelope)

    def render(self, body: Conversation, messages: list[JsonObject]) -> ChatPrompt:
        self._add_template_defaults(body)
        return self._translator.render(body, messages)

    def _add_template_defaults(self, body: TemplateFields | DecisionsRequest) -> None:
        """A request's reasoning effort outranks a default that switches thinking on or off."""
        if defaults := self._settings.default_chat_template_kwargs:
            if _sets_effort(body):
                defaults = {name: value for name, value in defaults.items() if name not in EFFORT_VARIABLES}
            body.chat_template_kwargs = defaults | (body.chat_template_kwargs or {})

    def _requests(
        self, body: ModelRequest, asks: Sequence[Ask], tokenization: JsonObject | None = None
    ) -> list[Request]:
        """Under the adapter that the body names."""
        return self._engine.admit(under_adapter(asks, self.body_checker.lora_request(body)), tokenization)

    def _check_fan_out(self, sequences: int, param: str, counted: str = "prompts times samples") -> None:
        if sequences > (limit := self._settings.max_sequences_per_request):
            raise InvalidRequestError(
                f"The request has {sequences} sequences ({counted}), over the limit of {limit} "
                "(--max-sequences-per-request).",
                param,
            )

    def _generation(self, body: AnyGeneration, envelope: JsonObject) -> Admitted:
        with in_the_words_of(body):
            translated = self._translator.translate(body)
            params = translated.params
            self._check_fan_out(len(translated.prompts) * (params.best_of or params.n), _fan_out_field(params))
            if params.truncate_prompt_tokens is not None:
                self.limits.check_truncated(translated.prompts)
            requests = self._requests(body, translated.asks, translated.tokenization)
            entries = _json_logprobs(body, requests)
            self._check_json_logprobs(entries, body, requests[0])
        if self._settings.enable_log_requests:
            _log.info("Request %s: %r with %r", shown(envelope["id"]), translated.prompts, params)
        reply = reply_to(body, translated, envelope, self._engine.tokenizer, self._settings.return_tokens_as_token_ids)
        return Admitted(requests, reply, entries)

    def _check_json_logprobs(self, entries: int, body: AnyGeneration, request: Request) -> None:
        if entries > (limit := self._settings.max_json_logprobs):
            has_no_smaller = body.logprobs_format == "base64" or isinstance(body, ResponsesRequest)
            advice = "" if has_no_smaller else ', or set logprobs_format to "base64"'
            advice += ", or set top_k to bound the sampling masks" if request.mask_width else ""
            raise InvalidRequestError(
                f"The response could be the size of {entries} JSON logprobs, over the limit of {limit} "
                f"(--max-json-logprobs). Lower max_tokens or the number of logprobs{advice}.",
                "logprobs" if request.report else "prompt_logprobs",
            )

    @cached_property
    def _scoring(self) -> ScoringTranslator:
        variables = self._settings.default_chat_template_kwargs or {}
        return ScoringTranslator(self._engine.config, self._engine.tokenizer, self.limits, variables)

    def _scores(self, body: ScoringRequest, envelope: JsonObject) -> Admitted:
        self._check_fan_out(least_sequences(body), listed_field(body))
        try:
            for entry in body.requests if isinstance(body, LoglikelihoodRequest) else ():
                if isinstance(entry, ScoredChat):
                    self._translator.check_variables(entry.chat_template_kwargs)
            entries = list(self._scoring.entries(body))
            asks = (ask for entry in entries for ask in entry.asks)
            requests = self._requests(body, scoring_asks(asks, body.cache_salt, body.priority))
        except InvalidRequestError as error:
            error.param = error.param if error.param in type(body).model_fields else listed_field(body)
            raise
        return Admitted(requests, ScoringReply(entries, envelope), sum(entry.records for entry in entries))

    def _embeddings(self, body: EmbeddingRequest, envelope: JsonObject) -> Admitted:
        with in_the_words_of(body):
            self._check_fan_out(len(body.prompts), "input")
            if body.truncate_prompt_tokens is not None:
                self.limits.check_truncated(body.prompts)
            requests = self._requests(body, body.asks(self._engine.config), body.tokenization)
        return Admitted(requests, EmbeddingReply(body, envelope))

    def _decisions(self, body: DecisionsRequest, envelope: JsonObject) -> Admitted:
        engine, counted = self._engine, "one for each spelling of each option"
        with in_the_words_of(body):
            self._check_fan_out(body.option_count, "questions", f"at least: {counted}")
            self._translator.check_variables(body.chat_template_kwargs)
            decisions = Decisions(body, envelope, self._scoring.scorer, engine.tokenizer, engine.config.context_length)
            self._check_fan_out(len(decisions.asks), "questions", counted)
            return Admitted(self._requests(body, decisions.asks), decisions)


def _json_logprobs(body: AnyGeneration, requests: list[Request]) -> int:
    prompt_copies = 1
    if isinstance(body, CompletionRequest):
        # Each choice repeats the prompt's scores, and does so twice under echo.
        prompt_copies = requests[0].params.n * (2 if body.echo else 1)
    entries = mask_ids = 0
    for request in requests:
        generated = request.params.n * request.max_tokens
        mask_ids += generated * request.mask_width
        if request.report:
            entries += generated * request.report.entries_per_position
        if request.prompt_report:
            entries += prompt_copies * len(request.prompt_ids) * request.prompt_report.entries_per_position
    if isinstance(body, ResponsesRequest):  # The text has its own, beside those of all tokens.
        entries *= 2
    if body.logprobs_format == "base64":
        entries //= _BASE64_SAVING
    return entries + mask_ids // _BASE64_SAVING


def _sets_effort(body: TemplateFields | DecisionsRequest) -> bool:
    if isinstance(body, ResponsesRequest):
        return bool(body.reasoning and body.reasoning.effort)
    return not isinstance(body, Conversation) or bool(body.reasoning_effort)  # A decision is made without thinking.


def _fan_out_field(params: SamplingParams) -> str:
    if params.best_of:
        return "best_of"
    return "n" if params.n > 1 else "prompt"
