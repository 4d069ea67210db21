"""The body of a request, and the chat that it asks for."""

from typing import Literal

from pydantic import Field

from oddsmith.base.checks import require
from oddsmith.base.json_data import JsonObject, without_nulls
from oddsmith.protocol.requests import Body, ChatRequest, Effort, Function, GenerationRequest, Many, TemplateFields
from oddsmith.protocol.responses_api.items import Input, as_messages

_LOGPROBS = "message.output_text.logprobs"
_NOTHING_STORED = "Oddsmith stores nothing, so it cannot look up {}. Send the whole conversation in input."


class _FunctionType(Body):
    type: Literal["function"]


class FunctionTool(Function, _FunctionType):
    """The server runs no tools of its own, such as web_search."""

    def for_chat(self) -> JsonObject:
        return {"type": "function", "function": self.model_dump(exclude={"type"}, exclude_none=True)}


class AllowedFunctions(Body):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Many[FunctionTool]


class TextFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    json_schema: JsonObject | None = Field(None, alias="schema")
    strict: bool | None = Field(None, description="A schema is enforced whatever this says.")


class TextOptions(Body):
    format: TextFormat | None = None


class ReasoningOptions(Body):
    effort: Effort | None = None


class ResponsesRequest(GenerationRequest, TemplateFields):
    input: Input
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: Many[FunctionTool] | None = None
    tool_choice: Literal["none", "auto", "required"] | FunctionTool | AllowedFunctions | None = None
    parallel_tool_calls: bool | None = None
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    include_reasoning: bool | None = None
    include: Many[str] | None = Field(None, description=f"`{_LOGPROBS}` asks for logprobs.")
    top_logprobs: int | None = None
    metadata: dict[str, str] | None = Field(None, description="It is given back.")
    store: bool | None = Field(None, description="Nothing is stored, whatever this says.")
    previous_response_id: str | None = Field(None, description="Refused, since nothing is stored.")
    conversation: str | JsonObject | None = Field(None, description="Refused, since nothing is stored.")
    prompt: JsonObject | None = Field(None, description="Refused, since nothing is stored.")
    background: bool | None = Field(None, description="Refused, since nothing is stored.")
    truncation: Literal["disabled", "auto"] | None = Field(None, description="For auto, set truncate_prompt_tokens.")

    @property
    def wants_logprobs(self) -> bool:
        """A field that says which logprobs to give asks for them too."""
        asking = self.top_logprobs or self.sampling.get("logprob_token_ids") or self.sampling.get("entropy")
        return _LOGPROBS in (self.include or ()) or bool(asking)

    def as_chat(self) -> ChatRequest:
        self._refuse_what_cannot_be_given()
        opening = [{"role": "system", "content": self.instructions}] if self.instructions else []
        messages = as_messages(self.input)
        require(opening or messages, "input", "input must have at least one message.")
        shared = {name: getattr(self, name) for name in self.model_fields_set & _SHARED_FIELDS}
        own = {
            "messages": opening + messages,
            "max_completion_tokens": self.max_output_tokens,
            "logprobs": self.wants_logprobs,
            "tools": [tool.for_chat() for tool in self.tools or ()],
            "tool_choice": self._tool_choice(),
            "response_format": self._response_format(),
            "reasoning_effort": self.reasoning and self.reasoning.effort,
        }
        return ChatRequest.model_validate(shared | without_nulls(own))

    def _refuse_what_cannot_be_given(self) -> None:
        for name in ("previous_response_id", "conversation", "prompt"):
            require(not getattr(self, name), name, _NOTHING_STORED.format(name))
        require(not self.background, "background", "Oddsmith stores nothing, so it cannot answer in the background.")
        advice = 'Oddsmith does not support truncation="auto". Set truncate_prompt_tokens.'
        require(self.truncation != "auto", "truncation", advice)
        for_chats = {
            "n": self.sampling.get("n", 1) != 1,
            "prompt_logprobs": "prompt_logprobs" in self.sampling,
            "echo": self.echo,
            "logprobs_format": self.logprobs_format == "base64",
        }
        for name, is_set in for_chats.items():
            require(not is_set, name, f"A response has no place for what {name} asks. Use /v1/chat/completions.")

    def _tool_choice(self) -> object:
        choice = self.tool_choice
        if isinstance(choice, AllowedFunctions):
            subset = {"mode": choice.mode, "tools": [tool.for_chat() for tool in choice.tools]}
            return {"type": "allowed_tools", "allowed_tools": subset}
        return choice.for_chat() if isinstance(choice, FunctionTool) else choice

    def _response_format(self) -> JsonObject | None:
        form = self.text.format if self.text else None
        if form is None:
            return None
        require(not self.response_format, "response_format", "Set only one of text.format and response_format.")
        if form.type != "json_schema":
            return {"type": form.type}
        require(form.json_schema is not None, "text", 'A text.format of type "json_schema" needs a schema.')
        return {"type": form.type, "json_schema": {"schema": form.json_schema}}


_SHARED_FIELDS = ResponsesRequest.model_fields.keys() & ChatRequest.model_fields.keys() - {"tools", "tool_choice"}
