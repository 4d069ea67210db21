"""From a request body to prompts and `SamplingParams`."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from oddsmith.base import checks as check
from oddsmith.engine.setup import Setup
from oddsmith.errors import InvalidRequestError
from oddsmith.frontend.prompts import CHAT_TOKENIZATION, chat_prompt
from oddsmith.protocol.requests import ChatRequest, CompletionRequest, Controls, Conversation, GenerationRequest
from oddsmith.protocol.tools import tool_constraint, tools_for_template
from oddsmith.sampling_params import RequestOutputKind, SamplingParams

_GUIDED = ("json", "regex", "choice", "grammar")
_CONSTRAINT_PARAMS = ("structured_outputs", "json_object", "whitespace_pattern", *_GUIDED)


@dataclass
class Translated:
    prompts: list[dict[str, Any]]
    params: SamplingParams
    tokenization: dict[str, Any]


def _require(condition: object, param: str, message: str) -> None:
    if not condition:
        raise InvalidRequestError(message, param)


@contextmanager
def in_the_words_of(request: GenerationRequest) -> Iterator[None]:
    """An error names the field that the client sent, which is not always the one that was checked."""
    try:
        yield
    except InvalidRequestError as error:
        names = {"extra_args": "vllm_xargs"}
        if isinstance(request, ChatRequest):
            names |= {"prompt": "messages", "logprobs": "top_logprobs" if request.logprobs else "logprobs"}
            if request.max_completion_tokens is not None:
                names["max_tokens"] = "max_completion_tokens"
        elif request.echo and request.prompt_logprobs is None:
            names["prompt_logprobs"] = "logprobs"
        names |= dict.fromkeys(_CONSTRAINT_PARAMS, next(iter(_constraint_fields(request)), "tools"))
        error.param = names.get(error.param or "", error.param)
        raise


def _constraint_fields(request: GenerationRequest) -> list[str]:
    names = ["structured_outputs", *(f"guided_{kind}" for kind in _GUIDED)]
    names += ["response_format"] * bool(request.response_format and request.response_format.type != "text")
    return [name for name in names if getattr(request, name) is not None]


def _constraint(request: GenerationRequest) -> Any:
    forced_tools = tool_constraint(request) if isinstance(request, ChatRequest) else None
    given = _constraint_fields(request) + ["tool_choice"] * bool(forced_tools)
    _require(len(given) < 2, given[0] if given else "", f"Set only one of {' and '.join(given)}.")
    pattern = request.guided_whitespace_pattern
    _require(
        pattern is None or (given and not forced_tools),
        "guided_whitespace_pattern",
        "guided_whitespace_pattern needs a JSON schema.",
    )
    if forced_tools or not given:
        return forced_tools
    if request.structured_outputs is not None:
        fields = {name: value for name, value in request.structured_outputs.items() if value is not None}
    elif given != ["response_format"] or not request.response_format:
        fields = {given[0].removeprefix("guided_"): getattr(request, given[0])}
    elif request.response_format.type == "json_object":
        fields = {"json_object": True}
    else:
        named = request.response_format.json_schema
        _require(named, "response_format", 'A response_format of type "json_schema" needs json_schema.schema.')
        fields = {"json": named and named.json_schema}
    return fields if pattern is None else {**fields, "whitespace_pattern": pattern}


class Translator:
    def __init__(self, setup: Setup, trust_request_chat_template: bool = False) -> None:
        self._setup, self._trust_templates = setup, trust_request_chat_template
        self._defaults = dict(setup.sampling_defaults)
        self._default_max_tokens = self._defaults.pop("max_tokens", None)
        # A length that the operator set is a cap; the model's own is only a default.
        by_operator = setup.args.generation_config != "auto" or "max_new_tokens" in (
            setup.args.override_generation_config or {}
        )
        self._most_tokens = self._default_max_tokens if by_operator else None

    def translate(self, request: CompletionRequest | ChatRequest) -> Translated:
        return self._chat(request) if isinstance(request, ChatRequest) else self._completion(request)

    def _completion(self, request: CompletionRequest) -> Translated:
        prompt = request.prompt
        listed: list[Any] = (
            prompt if prompt and isinstance(prompt, list) and not isinstance(prompt[0], int) else [prompt]
        )
        logprobs = request.logprobs
        scores = logprobs if request.echo and request.prompt_logprobs is None else request.prompt_logprobs
        max_tokens = 16 if request.max_tokens is None else request.max_tokens
        return self._translated(request, listed, {}, logprobs=logprobs, prompt_logprobs=scores, max_tokens=max_tokens)

    def _chat(self, request: ChatRequest) -> Translated:
        _require(request.logprobs or not request.top_logprobs, "top_logprobs", "top_logprobs needs logprobs=true.")
        for name in ("logprob_token_ids", "entropy"):
            scored = request.logprobs or (name == "entropy" and request.prompt_logprobs is not None)
            _require(scored or not getattr(request, name), name, f"{name} needs logprobs=true.")
        logprobs = request.top_logprobs or (None if request.logprob_token_ids else 0) if request.logprobs else None
        scores = request.top_logprobs if request.echo and request.prompt_logprobs is None else request.prompt_logprobs
        limits = (request.max_completion_tokens, request.max_tokens, self._default_max_tokens)
        max_tokens = next((limit for limit in limits if limit is not None), None)
        prompts = [self.render(request, request.messages)]
        translated = self._translated(
            request, prompts, CHAT_TOKENIZATION, logprobs=logprobs, prompt_logprobs=scores, max_tokens=max_tokens
        )
        translated.params = translated.params._for_chat()
        return translated

    def render(self, request: Conversation, messages: list[dict[str, Any]]) -> str:
        _require(
            request.chat_template is None or self._trust_templates,
            "chat_template",
            "A request may bring its own chat_template only if the server has --trust-request-chat-template.",
        )
        return chat_prompt(
            self._setup.tokenizer,
            messages,
            request.chat_template_kwargs,
            chat_template=request.chat_template,
            add_generation_prompt=request.add_generation_prompt is not False,
            continue_final_message=bool(request.continue_final_message),
            tools=tools_for_template(request.tools),
            documents=request.documents,
        )

    def _translated(
        self, request: GenerationRequest, prompts: list[Any], tokenization: dict[str, Any], **overrides: Any
    ) -> Translated:
        _require(request.stream or not request.stream_options, "stream_options", "stream_options needs stream=true.")
        fields = {name: getattr(request, name) for name in Controls.model_fields} | overrides
        if (max_tokens := fields.pop("max_tokens")) is not None:
            _require(
                max_tokens or request.echo or fields["prompt_logprobs"] is not None,
                "max_tokens",
                "max_tokens=0 generates nothing, so it needs echo or prompt_logprobs.",
            )
            if request.max_tokens is not None or getattr(request, "max_completion_tokens", None) is not None:
                check.integer("max_tokens", max_tokens, 0, self._setup.max_model_len)
            max_tokens = min(max_tokens, self._most_tokens or max_tokens)
        if request.logit_bias:
            biases = request.logit_bias.items()
            fields["logit_bias"] = {token: max(-100, min(100, b)) if math.isfinite(b) else b for token, b in biases}
        fields |= {"structured_outputs": _constraint(request), "extra_args": request.vllm_xargs}
        params = SamplingParams(
            **self._defaults | {name: value for name, value in fields.items() if value is not None},
            max_tokens=max_tokens,
            output_kind=RequestOutputKind.DELTA if request.stream else RequestOutputKind.FINAL_ONLY,
        )
        chosen = {name: getattr(request, name) for name in ("add_special_tokens", "truncation_side")}
        return Translated(
            [
                {"prompt" if isinstance(p, str) else "prompt_token_ids": p, "cache_salt": request.cache_salt}
                for p in prompts
            ],
            params,
            tokenization | {name: value for name, value in chosen.items() if value is not None},
        )
