"""From a request body to prompts and `SamplingParams`."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from oddsmith.base import checks as check
from oddsmith.base.checks import require
from oddsmith.base.json_data import JsonObject, without_nulls
from oddsmith.engine.resolve import EngineConfig
from oddsmith.errors import InvalidRequestError
from oddsmith.frontend.chat import ChatPrompt, ReplyOptions, chat_prompt
from oddsmith.frontend.frontend import Ask
from oddsmith.protocol.decisions import DecisionsRequest
from oddsmith.protocol.embeddings import EmbeddingRequest
from oddsmith.protocol.requests import (
    Body,
    ChatRequest,
    CompletionRequest,
    Conversation,
    GenerationRequest,
    Tool,
    listed_prompts,
)
from oddsmith.protocol.responses_api.request import ResponsesRequest
from oddsmith.sampling_params import RequestOutputKind, SamplingParams
from oddsmith.text.tokenizer import Tokenizer

AnyGeneration = CompletionRequest | ChatRequest | ResponsesRequest
_GUIDED = ("json", "regex", "choice", "grammar")
_CONSTRAINT_PARAMS = ("structured_outputs", "json_object", "whitespace_pattern", *_GUIDED)
_COMPLETION_TOKENS = 16
_LARGEST_BIAS = 100


class Translated(NamedTuple):
    prompts: Sequence[object]
    params: SamplingParams
    tokenization: JsonObject
    priority: int

    @property
    def asks(self) -> list[Ask]:
        return [Ask(prompt, self.params, self.priority) for prompt in self.prompts]


@contextmanager
def in_the_words_of(request: AnyGeneration | DecisionsRequest | EmbeddingRequest) -> Iterator[None]:
    """An error names the field that the client sent, which is not always the one that was checked."""
    try:
        yield
    except InvalidRequestError as error:
        error.param = _names_in(request).get(error.param or "", error.param)
        raise


def _names_in(request: AnyGeneration | DecisionsRequest | EmbeddingRequest) -> dict[str, str]:
    if isinstance(request, EmbeddingRequest):
        return {"prompt": "input"}
    if isinstance(request, DecisionsRequest):
        return {"messages": "input", "prompt": "input", "labels": "questions"}
    names = {"extra_args": "vllm_xargs"}
    constraint = next(iter(_constraints(request)), "tools")
    if isinstance(request, ResponsesRequest):
        names |= {"messages": "input", "logprobs": "top_logprobs", "reasoning_effort": "reasoning"}
        if not request.prompt:
            names["prompt"] = "input"
        if request.max_output_tokens is not None:
            names["max_tokens"] = "max_output_tokens"
        if request.text and request.text.format and request.text.format.type != "text":
            constraint = "text"
    elif isinstance(request, ChatRequest):
        names |= {"prompt": "messages", "logprobs": "top_logprobs" if request.logprobs else "logprobs"}
        if request.max_completion_tokens is not None:
            names["max_tokens"] = "max_completion_tokens"
    elif request.echo and "prompt_logprobs" not in request.sampling:
        names["prompt_logprobs"] = "logprobs"
    return names | dict.fromkeys(_CONSTRAINT_PARAMS, constraint)


def _constraints(request: GenerationRequest) -> dict[str, JsonObject]:
    """Each field that constrains the output, with its meaning as keywords of `StructuredOutputsParams`."""
    found = {}
    if "structured_outputs" in request.sampling:
        found["structured_outputs"] = without_nulls(request.sampling["structured_outputs"])
    for kind in _GUIDED:
        if (value := getattr(request, f"guided_{kind}")) is not None:
            found[f"guided_{kind}"] = {kind: value}
    if (form := request.response_format) and form.type == "json_object":
        found["response_format"] = {"json_object": True}
    elif form and form.type == "json_schema":
        found["response_format"] = {"json": form.json_schema and form.json_schema.json_schema}
    return found


def _constraint(request: GenerationRequest) -> object:
    constraints, pattern = _constraints(request), request.guided_whitespace_pattern
    given = list(constraints)
    if len(given) > 1:
        raise InvalidRequestError(f"Set only one of {' and '.join(given)}.", given[0])
    if not constraints:
        require(pattern is None, "guided_whitespace_pattern", "guided_whitespace_pattern needs a JSON schema.")
        return None
    (fields,) = constraints.values()
    if fields == {"json": None}:
        raise InvalidRequestError('A response_format of type "json_schema" needs json_schema.schema.', given[0])
    return fields if pattern is None else {**fields, "whitespace_pattern": pattern}


def _tools_for_template(tools: list[Tool] | None) -> list[JsonObject] | None:
    return [{"type": tool.type, **tool.model_dump(exclude_unset=True)} for tool in tools] if tools else None


def _clamped(bias: float) -> float:
    """What is not finite is left for `SamplingParams` to refuse."""
    return max(-_LARGEST_BIAS, min(_LARGEST_BIAS, bias)) if math.isfinite(bias) else bias


def _chat_logprobs(request: ChatRequest) -> int | None:
    given = request.sampling
    if not request.logprobs:
        require(not request.top_logprobs, "top_logprobs", "top_logprobs needs logprobs=true.")
        require(not given.get("logprob_token_ids"), "logprob_token_ids", "logprob_token_ids needs logprobs=true.")
        require(not given.get("entropy") or "prompt_logprobs" in given, "entropy", "entropy needs logprobs=true.")
        return None
    return request.top_logprobs or 0


def _set_logprobs(fields: JsonObject, count: int | None, echoed_count: int | None) -> None:
    """As in vLLM, `logprob_token_ids` replaces any count, which clients send just to switch logprobs on."""
    has_ids = "logprob_token_ids" in fields
    fields["logprobs"] = None if has_ids else count
    if echoed_count is not None:
        fields.setdefault("prompt_logprobs", 0 if has_ids else echoed_count)


class Translator:
    def __init__(self, config: EngineConfig, tokenizer: Tokenizer, trust_request_chat_template: bool = False) -> None:
        self._tokenizer, self._trust_templates = tokenizer, trust_request_chat_template
        self._max_model_len, self._sanitizes = config.max_model_len, config.args.sanitize_control_tokens
        self._defaults = dict(config.sampling_defaults)
        self._default_max_tokens: int | None = self._defaults.pop("max_tokens", None)
        # A length that the operator set is a cap; the model's own is only a default.
        override = config.args.override_generation_config or {}
        is_operators = config.args.generation_config != "auto" or "max_new_tokens" in override
        self._most_tokens = self._default_max_tokens if is_operators else None

    def translate(self, request: AnyGeneration) -> Translated:
        if isinstance(request, ResponsesRequest):
            request = request.as_chat()
        fields = dict(request.sampling)
        prompts = self._chat(request, fields) if isinstance(request, ChatRequest) else self._completion(request, fields)
        tokenization = {"add_special_tokens": request.add_special_tokens, "truncation_side": request.truncation_side}
        return Translated(prompts, self._params(request, fields), without_nulls(tokenization), request.priority or 0)

    def render(self, request: Conversation, messages: list[JsonObject]) -> ChatPrompt:
        require(
            request.chat_template is None or self._trust_templates,
            "chat_template",
            "A request may bring its own chat_template only if the server has --trust-request-chat-template.",
        )
        self.check_variables(request.chat_template_kwargs)
        reply: ReplyOptions = {"reasoning_effort": request.reasoning_effort}
        if isinstance(request, ChatRequest):
            choice = request.tool_choice
            reply["tool_choice"] = choice.model_dump() if isinstance(choice, Body) else choice
            reply["parallel_tool_calls"] = request.parallel_tool_calls
        return chat_prompt(
            self._tokenizer,
            messages,
            request.chat_template_kwargs,
            reply,
            chat_template=request.chat_template,
            add_generation_prompt=request.add_generation_prompt is not False,
            continue_final_message=bool(request.continue_final_message),
            tools=_tools_for_template(request.tools),
            documents=request.documents,
        )

    def check_variables(self, variables: Mapping[str, object] | None) -> None:
        turns_off = (variables or {}).get("sanitize_control_tokens") is False
        require(
            not (turns_off and self._sanitizes),
            "chat_template_kwargs",
            "The server has --sanitize-control-tokens, which a request cannot turn off.",
        )

    def _completion(self, request: CompletionRequest, fields: JsonObject) -> Sequence[object]:
        """Gives the prompts, and adds to `fields` what this route spells in its own way."""
        count = 0 if "logprob_token_ids" in fields else request.logprobs
        _set_logprobs(fields, count, count if request.echo else None)
        self._settle_max_tokens(request, fields, _COMPLETION_TOKENS)
        return listed_prompts(request.prompt, request.cache_salt)

    def _chat(self, request: ChatRequest, fields: JsonObject) -> Sequence[object]:
        _set_logprobs(fields, _chat_logprobs(request), request.top_logprobs if request.echo else None)
        if request.max_completion_tokens is not None:
            fields["max_tokens"] = request.max_completion_tokens
        self._settle_max_tokens(request, fields, self._default_max_tokens)
        return [dataclasses.replace(self.render(request, request.messages), cache_salt=request.cache_salt)]

    def _settle_max_tokens(self, request: GenerationRequest, fields: JsonObject, default: int | None) -> None:
        if "max_tokens" in fields:
            check.integer("max_tokens", fields["max_tokens"], 0, self._max_model_len)
        max_tokens = fields.setdefault("max_tokens", default)
        if max_tokens == 0 and not request.echo and fields.get("prompt_logprobs") is None:
            raise InvalidRequestError(
                "max_tokens=0 generates nothing, so it needs echo or prompt_logprobs.", "max_tokens"
            )
        if max_tokens and self._most_tokens:
            fields["max_tokens"] = min(max_tokens, self._most_tokens)

    def _params(self, request: GenerationRequest, fields: JsonObject) -> SamplingParams:
        require(request.stream or not request.stream_options, "stream_options", "stream_options needs stream=true.")
        if "logit_bias" in fields:
            fields["logit_bias"] = {token: _clamped(bias) for token, bias in fields["logit_bias"].items()}
        fields["structured_outputs"] = _constraint(request)
        return SamplingParams(
            **self._defaults | fields,
            extra_args=request.vllm_xargs,
            output_kind=RequestOutputKind.DELTA if request.stream else RequestOutputKind.FINAL_ONLY,
        )
