"""A response's body, for the OpenAPI document. The server writes plain dicts, and the tests hold them to this."""

from typing import Literal

from oddsmith.base.json_data import JsonObject
from oddsmith.protocol.responses import Closed, CompletionTokensDetails, TokenLogprob, TokenPart


class InputTokensDetails(Closed):
    cached_tokens: int
    cache_write_tokens: int


class ResponseUsage(Closed):
    input_tokens: int
    input_tokens_details: InputTokensDetails
    output_tokens: int
    output_tokens_details: CompletionTokensDetails
    total_tokens: int


class _Item(Closed):
    id: str
    status: Literal["completed", "incomplete"]


class OutputText(Closed):
    type: Literal["output_text"]
    text: str
    annotations: list[JsonObject]
    logprobs: list[TokenLogprob]


class OutputMessage(_Item):
    type: Literal["message"]
    role: Literal["assistant"]
    content: list[OutputText]


class ReasoningText(Closed):
    type: Literal["reasoning_text"]
    text: str


class OutputReasoning(_Item):
    type: Literal["reasoning"]
    summary: list[JsonObject]
    content: list[ReasoningText]


class OutputCall(_Item):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class IncompleteDetails(Closed):
    reason: Literal["max_output_tokens"] | None


class Response(Closed):
    id: str
    object: Literal["response"]
    created_at: int
    model: str
    system_fingerprint: str
    status: Literal["completed", "incomplete"]
    error: None
    incomplete_details: IncompleteDetails | None
    output: list[OutputReasoning | OutputMessage | OutputCall]
    usage: ResponseUsage
    instructions: str | None
    max_output_tokens: int | None
    metadata: dict[str, str]
    parallel_tool_calls: bool
    previous_response_id: None
    store: Literal[False]
    temperature: float
    top_p: float
    top_logprobs: int
    tools: list[JsonObject]
    tool_choice: str | JsonObject
    text: JsonObject
    reasoning: JsonObject | None
    seed: int
    stop_reason: int | str | None
    sampling_mask: list[list[int]] | None = None
    prompt_token_ids: list[int] | None = None
    token_ids: list[int] | None = None
    logprobs: list[TokenLogprob] | None = None
    token_parts: list[TokenPart] | None = None
    cumulative_logprob: float | None = None
    score: float | None = None
