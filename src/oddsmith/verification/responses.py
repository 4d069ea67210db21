"""Checks saved responses of the chat and completions routes."""

import dataclasses
import functools
from collections.abc import Iterator
from pathlib import Path

import orjson

from oddsmith.base.checks import require
from oddsmith.base.json_data import JsonObject
from oddsmith.decoding.claims import with_claims
from oddsmith.decoding.request import Request
from oddsmith.engine.fingerprint import arithmetic_version_in, with_adapter
from oddsmith.frontend.frontend import Ask
from oddsmith.frontend.local import LocalEngine
from oddsmith.outputs import RequestOutput
from oddsmith.protocol.replies import envelope
from oddsmith.protocol.requests import ChatRequest, CompletionRequest, Conversation
from oddsmith.protocol.routes import reply_to
from oddsmith.protocol.translate import Translator
from oddsmith.verification.checks import Check, ClaimedRow, Repeated, adapter_named, other_maker
from oddsmith.verification.choices import Response, Vocabulary
from oddsmith.verification.differences import first_difference
from oddsmith.verification.saved import Exchange, read_exchanges
from oddsmith.verification.scoring import ClaimedOutput, measuring, require_raw

# Another engine's sampling fields may be ones that we refuse, and raw logprobs depend on none of them.
_PROMPT_FIELDS = {
    *Conversation.model_fields,
    *("prompt", "messages", "add_special_tokens", "truncate_prompt_tokens", "truncation_side", "token_healing"),
}
_ABOUT_PROMPT = ("seed", "prompt_token_ids", "prompt_logprobs", "prompt_logprobs_arrays", "prompt_entropy")
# OpenAI has no such fields, so a client may have dropped them.
_OUR_FIELDS = (
    *_ABOUT_PROMPT,
    *("stop_reason", "cumulative_logprob", "score", "token_ids", "token_parts", "logprobs_arrays"),
)
_LOGPROB_FIELDS = ("logprobs", "logprobs_arrays", "prompt_logprobs", "prompt_logprobs_arrays", "cumulative_logprob")
_OTHER_PROMPT = (
    "Some responses count another number of prompt tokens than this model's tokenizer and template give. "
    "Their errors may come from the prompt, and not from the weights."
)
_UNKNOWN_TOKEN = (
    "Some outputs were measured only up to a token that is part of a character, or is not in this model's vocabulary."
)


class SavedResponses:
    def __init__(self, path: Path, requests: Path | None, mode: str) -> None:
        self._exchanges, self._mode = read_exchanges(path, requests), mode

    def engine_options(self) -> JsonObject:
        return {}

    def rows(self, engine: LocalEngine) -> Iterator[ClaimedRow]:
        checker = _Checker(engine, self._mode)
        return (ClaimedRow(one.record.place, functools.partial(checker.check, one)) for one in self._exchanges)


class _Checker:
    def __init__(self, engine: LocalEngine, mode: str) -> None:
        self._engine, self._mode = engine, mode
        self._translator, self._vocabulary = Translator(engine.config, engine.tokenizer), Vocabulary(engine.tokenizer)

    def check(self, exchange: Exchange) -> Check | None:
        if (body := exchange.response()) is None:
            return None
        _refuse_other_routes(body)
        response, request = Response.model_validate(body), exchange.request()
        require(response.object != "chat.completion.chunk", None, "It is a chunk of a stream. Save whole responses.")
        version = arithmetic_version_in(response.system_fingerprint or "")
        can_repeat = version and version == self._engine.config.backend.arithmetic_version
        if self._mode == "exact" or (self._mode == "auto" and can_repeat):
            return self._repeating(exchange.record.place, request, response, body)
        return self._measuring(request, response)

    def _repeating(self, place: str, request: JsonObject, response: Response, body: JsonObject) -> Check:
        engine, asked = self._engine, _parsed(request | {"stream": None, "stream_options": None})
        translated = self._translator.translate(asked)
        params, asks, adapter = translated.params, [], adapter_named(engine, asked.model)
        choices = [response.choices[at * params.n : (at + 1) * params.n] for at in range(len(translated.prompts))]
        for ask, own in zip(translated.asks, choices, strict=True):
            seeds = (params.seed, response.seed, *(choice.seed for choice in own))
            seed = next((seed for seed in seeds if seed is not None), None)
            is_drawn = params.temperature and not params.use_beam_search
            require(seed is not None or not is_drawn, "seed", "Neither the request nor the response has a seed.")
            asks.append(Ask(ask.prompt, dataclasses.replace(params, seed=seed), lora_request=adapter))

        requests = []
        for admitted, own in zip(engine.admit_final(asks, translated.tokenization), choices, strict=True):
            echoed = len(admitted.prompt_ids) if asked.echo and isinstance(asked, CompletionRequest) else 0
            claims = [self._vocabulary.likely_ids(choice, echoed) for choice in own]
            requests.append(with_claims(admitted, claims, engine.config.vocab_size))
        reply = reply_to(asked, translated, envelope("", "", ""), engine.tokenizer, response.names_tokens_by_id)

        def judge(outputs: list[RequestOutput]) -> Repeated:
            whole = orjson.loads(orjson.dumps(reply.whole(outputs)))
            claimed, actual = _comparable(body, body), _comparable(whole, body)
            has_logprobs = any(part.get(name) for part in (claimed, *claimed["choices"]) for name in _LOGPROB_FIELDS)
            tokens = whole["usage"]["completion_tokens"]
            return Repeated(tokens, has_logprobs, first_difference(place, claimed, actual))

        fingerprint = with_adapter(engine.fingerprint.text, requests[0].adapter)
        return Check(requests, judge, other_maker(response.system_fingerprint, fingerprint))

    def _prompts(self, request: JsonObject) -> list[Request]:
        fields = {name: value for name, value in request.items() if name in _PROMPT_FIELDS}
        translated = self._translator.translate(_parsed(fields | {"max_tokens": 1}))
        return self._engine.admit_final(translated.asks, translated.tokenization)

    def _measuring(self, request: JsonObject, response: Response) -> Check:
        require_raw(request.get("logprobs_mode") or "raw_logprobs")
        prompts, is_chat = self._prompts(request), "messages" in request
        samples = request.get("n") or 1
        lists_the_best = bool(request.get("top_logprobs" if is_chat else "logprobs"))
        claimed, notes = [], []
        for choice in response.choices:
            require(choice.index // samples < len(prompts), None, f"Its request has no choice {choice.index}.")
            prompt_ids = list(prompts[choice.index // samples].prompt_ids)
            if (choice.prompt_token_ids or response.prompt_token_ids or prompt_ids) != prompt_ids:
                notes.append(_OTHER_PROMPT)
            tokens = list(self._vocabulary.claimed_tokens(choice, lists_the_best))
            if len(tokens) < len(choice.tokens):
                notes.append(_UNKNOWN_TOKEN)
            has_prompt = request.get("echo") and not is_chat and tokens and tokens[0].logprob is None
            claimed.append(ClaimedOutput(choice.index, [] if has_prompt else prompt_ids, tokens))
        if response.usage and response.usage.prompt_tokens not in (None, sum(len(one.prompt_ids) for one in prompts)):
            notes.append(_OTHER_PROMPT)
        return measuring(self._engine, claimed, adapter_named(self._engine, request.get("model")), tuple(notes))


def _refuse_other_routes(body: JsonObject) -> None:
    only = "Only responses of /v1/chat/completions and /v1/completions can be verified."
    require(body.get("object") != "response", None, f"It comes from /v1/responses. {only}")
    require("choices" in body, None, f"It has no choices. {only}")


def _parsed(request: JsonObject) -> ChatRequest | CompletionRequest:
    return ChatRequest.model_validate(request) if "messages" in request else CompletionRequest.model_validate(request)


def _comparable(body: JsonObject, claimed: JsonObject) -> JsonObject:
    """The parts of a response that must repeat, less those of our own fields that the claimed one has lost."""
    parts = {name: body.get(name) for name in _ABOUT_PROMPT if name in claimed}
    if isinstance(claimed.get("usage"), dict):
        parts["usage"] = {name: body["usage"].get(name) for name in ("prompt_tokens", "completion_tokens")}
    lost = [name for name in _OUR_FIELDS if not any(name in choice for choice in claimed["choices"])]
    choices = [{name: choice[name] for name in choice if name not in lost} for choice in body["choices"]]
    for choice in choices:
        if calls := choice.get("message", {}).get("tool_calls"):  # Their ids are not the model's work.
            choice["message"] = choice["message"] | {"tool_calls": [call | {"id": None} for call in calls]}
    return parts | {"choices": choices}
