"""Response bodies, for the OpenAPI document. The server writes plain dicts, and the tests hold them to these."""

from collections.abc import Mapping
from typing import Literal

from pydantic import BaseModel, ConfigDict


class Closed(BaseModel):
    model_config = ConfigDict(extra="forbid")


class ErrorDetail(Closed):
    message: str
    type: str
    param: str | None
    code: int


class ErrorResponse(Closed):
    error: ErrorDetail


class PromptTokensDetails(Closed):
    cached_tokens: int


class CompletionTokensDetails(Closed):
    reasoning_tokens: int


class Usage(Closed):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails
    completion_tokens_details: CompletionTokensDetails | None = None


class EncodedArray(Closed):
    """Little-endian, in row-major order, as base64."""

    dtype: Literal["float32", "int32"]
    shape: list[int]
    data: str


class PromptLogprob(Closed):
    logprob: float
    rank: int
    decoded_token: str


class _AboutPrompt(Closed):
    prompt_token_ids: list[int] | None = None
    prompt_logprobs: list[dict[str, PromptLogprob] | None] | None = None
    prompt_entropy: list[float | None] | None = None
    prompt_logprobs_arrays: dict[str, EncodedArray] | None = None
    seed: int | None = None


class _Choice(Closed):
    index: int
    finish_reason: Literal["stop", "length", "tool_calls", "abort"] | None
    stop_reason: int | str | None
    token_ids: list[int] | None = None
    cumulative_logprob: float | None = None
    score: float | None = None
    logprobs_arrays: dict[str, EncodedArray] | None = None
    sampling_mask: list[list[int]] | None = None


class _Envelope(Closed):
    id: str
    created: int
    model: str
    system_fingerprint: str
    usage: Usage


class CompletionLogprobs(Closed):
    text_offset: list[int]
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    entropy: list[float | None] | None = None


class CompletionChoice(_Choice, _AboutPrompt):
    text: str
    logprobs: CompletionLogprobs | None


class Completion(_Envelope):
    object: Literal["text_completion"]
    choices: list[CompletionChoice]


class TopLogprob(Closed):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]
    entropy: float | None = None


class ChatLogprobs(Closed):
    content: list[TokenLogprob]


class FunctionCall(Closed):
    name: str
    arguments: str


class ToolCall(Closed):
    id: str
    type: Literal["function"]
    function: FunctionCall


class Message(Closed):
    role: Literal["assistant"]
    content: str | None
    refusal: None
    reasoning: str | None = None
    tool_calls: list[ToolCall] | None = None


class TokenPart(Closed):
    """Where a part of a reply lies among the generated tokens."""

    type: Literal["reasoning", "content", "tool_call"]
    start: int
    end: int


class ChatChoice(_Choice):
    token_parts: list[TokenPart] | None = None
    message: Message
    logprobs: ChatLogprobs | None


class ChatCompletion(_Envelope, _AboutPrompt):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]


class Loglikelihood(Closed):
    index: int
    logprob: float
    is_greedy: bool
    token_ids: list[int]
    token_logprobs: list[float]


class LoglikelihoodList(_Envelope):
    object: Literal["list"]
    data: list[Loglikelihood]


class Surprisal(Closed):
    text: str
    start: int
    end: int
    logprob: float
    surprisal: float
    entropy: float


class TextSurprisals(Closed):
    index: int
    units: list[Surprisal]


class SurprisalList(_Envelope):
    object: Literal["list"]
    data: list[TextSurprisals]


class ModelCard(Closed):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    root: str
    parent: str | None
    max_model_len: int
    permission: list[str]


class ModelList(Closed):
    object: Literal["list"]
    data: list[ModelCard]


class Tokenized(Closed):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class Detokenized(Closed):
    prompt: str


class TokenizerInfo(Closed):
    tokenizer_class: str
    bos_token: str | None
    eos_token: str | None
    pad_token: str | None
    chat_template: str | Mapping[str, str] | None


class Version(Closed):
    version: str
