"""Request bodies. They check types only: ranges belong to `SamplingParams` and to admission."""

import functools
import operator
import types
import typing
from typing import TYPE_CHECKING, Annotated, Literal, Optional, TypeVar

from pydantic import BaseModel, ConfigDict, Field, create_model

from oddsmith.base.json_data import JsonObject, without_nulls
from oddsmith.base.options import declared
from oddsmith.sampling_params import SamplingParams

_Item = TypeVar("_Item")
# One error is enough, and a long list could give a million.
Many = Annotated[list[_Item], Field(fail_fast=True)]
Prompts = str | Many[int] | Many[str] | Many[Many[int]]
Effort = Annotated[str, Field(examples=["none", "low", "medium", "high"])]


def listed_prompts(given: Prompts, cache_salt: str | None) -> list[JsonObject]:
    is_one = not given or isinstance(given, str) or isinstance(given[0], int)
    return [
        {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt, "cache_salt": cache_salt}
        for prompt in ([given] if is_one else given)
    ]


class Body(BaseModel):
    """Null means "left out". Unknown fields are kept, so that they can be reported."""

    model_config = ConfigDict(strict=True, extra="allow")


class StreamOptions(Body):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class NamedSchema(Body):
    name: str | None = None
    description: str | None = None
    json_schema: JsonObject = Field(alias="schema")
    strict: bool | None = Field(None, description="A schema is enforced whatever this says.")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class Function(Body):
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function


class ToolSubset(Body):
    mode: Literal["auto", "required"]
    tools: Many[Tool]


class AllowedTools(Body):
    """The prompt lists every tool, and only these can be called."""

    type: Literal["allowed_tools"]
    allowed_tools: ToolSubset


class ModelRequest(Body):
    model: str | None = None


def _failing_fast(plain_type: object) -> object:
    arguments = typing.get_args(plain_type)
    if isinstance(plain_type, types.UnionType):
        return functools.reduce(operator.or_, map(_failing_fast, arguments))
    return Many[arguments[0]] if typing.get_origin(plain_type) is list else plain_type  # type: ignore[valid-type]


_SAMPLING_FIELDS: JsonObject = {
    name: (Optional[_failing_fast(option.kind.plain_type)], Field(None, description=option.help))  # noqa: UP045
    for name, option in declared(SamplingParams).items()
    if option.over_http and option.kind.plain_type
}
if TYPE_CHECKING:
    _SamplingFields = Body
else:
    _SamplingFields = create_model("SamplingFields", __base__=Body, **_SAMPLING_FIELDS)


class GenerationRequest(ModelRequest, _SamplingFields):
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    echo: bool | None = None
    response_format: ResponseFormat | None = None
    guided_json: JsonObject | str | None = None
    guided_regex: str | None = None
    guided_choice: Many[str] | None = None
    guided_grammar: str | None = None
    guided_whitespace_pattern: str | None = None
    vllm_xargs: JsonObject | None = Field(None, description="The extra_args of logits-processor plugins.")
    add_special_tokens: bool | None = None
    truncation_side: Literal["left", "right"] | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None
    logprobs_format: Literal["json", "base64"] | None = None
    cache_salt: str | None = None
    priority: int | None = None
    request_id: str | None = Field(None, max_length=256)
    user: str | None = Field(None, description="For the client's own records.")

    @property
    def sampling(self) -> JsonObject:
        """The fields of `SamplingParams` that the client set."""
        return without_nulls({name: getattr(self, name) for name in _SAMPLING_FIELDS})


class CompletionRequest(GenerationRequest):
    prompt: Prompts
    logprobs: int | None = None


class TemplateFields(Body):
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    documents: Many[JsonObject] | None = None
    chat_template: str | None = None
    chat_template_kwargs: JsonObject | None = None


class Conversation(TemplateFields):
    """What a chat template is rendered from, but for the messages."""

    tools: Many[Tool] | None = None
    reasoning_effort: Effort | None = None


class ChatRequest(GenerationRequest, Conversation):
    messages: Many[JsonObject]
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    tool_choice: Literal["none", "auto", "required"] | Tool | AllowedTools | None = None
    parallel_tool_calls: bool | None = None
    include_reasoning: bool | None = None


class Pair(Body):
    context: str | Many[int]
    continuation: str | Many[int]


class ScoredChat(Body):
    messages: Many[JsonObject]
    turns: str | Many[int] | None = Field(None, description="all, last, or indexes into the messages.")
    chat_template_kwargs: JsonObject | None = None


class LoglikelihoodRequest(ModelRequest):
    requests: Many[Pair | ScoredChat] = Field(min_length=1)
    temperature: float | None = None
    cache_salt: str | None = None
    priority: int | None = None


class SurprisalRequest(ModelRequest):
    texts: str | Many[str | Many[str]] = Field(min_length=1, description="Each is a text, or a list of its regions.")
    unit: Literal["word", "token"] | None = None
    boundary_correction: bool | None = None
    separator: str | None = None
    start_token: bool | None = Field(None, description="False scores the tokens that a prompt would have.")
    cache_salt: str | None = None
    priority: int | None = None


class TokenizeRequest(ModelRequest, Conversation):
    prompt: str | None = None
    messages: Many[JsonObject] | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None


class DetokenizeRequest(ModelRequest):
    tokens: Many[int]


# Fields of OpenAI's or vLLM's that Oddsmith cannot honour, each with the values besides null that ask for nothing.
UNSUPPORTED: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(
        """audio ec_transfer_params functions kv_transfer_params logits_processors media_io_kwargs mm_payload
        mm_processor_kwargs prediction prompt_embeds prompt_logprob_token_ids repetition_detection return_mm_kwargs
        return_prompt_text return_token_offsets return_weight_versions routed_experts_prompt_start store structural_tag
        suffix trace_decode_token_ids watermarking""".split(),  # noqa: SIM905
        (False, "", [], {}),
    ),
    "function_call": ("", {}, "none"),
    "reasoning_effort": ("",),  # A completion has no template to give it to.
    "stream_interval": (0, 1),
    "web_search_options": (),  # {} turns the search on.
}


def unknown_fields(body: Body, path: str = "") -> JsonObject:
    unknown = {path + name: value for name, value in (body.model_extra or {}).items()}
    for name, value in vars(body).items():
        if isinstance(value, Body):
            unknown |= unknown_fields(value, f"{path}{name}.")
    return unknown
