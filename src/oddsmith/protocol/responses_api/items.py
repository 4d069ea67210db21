"""The items of an `input`, and the messages that they amount to."""

import json
from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import Discriminator, Tag

from oddsmith.base.json_data import JsonObject
from oddsmith.protocol.requests import Body, Many


class TextPart(Body):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str


class RefusalPart(Body):
    type: Literal["refusal"]
    refusal: str


class JsonPart(Body):
    type: Literal["input_json"]
    data: JsonObject | Many[JsonObject]


def _kind_of_part(given: object) -> str | None:
    kind = str(given.get("type")) if isinstance(given, dict) else ""
    return "input_text" if kind.endswith("text") else kind


_Part = Annotated[
    Annotated[TextPart, Tag("input_text")]
    | Annotated[RefusalPart, Tag("refusal")]
    | Annotated[JsonPart, Tag("input_json")],
    Discriminator(
        _kind_of_part,
        custom_error_type="not_text",
        custom_error_message="Oddsmith takes only text: input_text, output_text, refusal or input_json",
    ),
]
Content = str | Many[_Part]


class MessageItem(Body):
    type: Literal["message"] | None = None
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class ReasoningItem(Body):
    type: Literal["reasoning"]
    content: Many[TextPart] | None = None
    summary: Many[TextPart] | None = None


class CallItem(Body):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class ResultItem(Body):
    type: Literal["function_call_output"]
    call_id: str
    output: Content


def _kind_of_item(given: object) -> str | None:
    return str(given.get("type") or "message") if isinstance(given, dict) else None


_Item = Annotated[
    Annotated[MessageItem, Tag("message")]
    | Annotated[ReasoningItem, Tag("reasoning")]
    | Annotated[CallItem, Tag("function_call")]
    | Annotated[ResultItem, Tag("function_call_output")],
    Discriminator(
        _kind_of_item,
        custom_error_type="unknown_item",
        custom_error_message="An item must be a whole message, reasoning, function_call or function_call_output",
    ),
]
Input = str | Many[_Item]


def content_text(content: str | Sequence[TextPart | RefusalPart | JsonPart]) -> str:
    return content if isinstance(content, str) else "\n".join(map(_part_text, content))


def _part_text(part: TextPart | RefusalPart | JsonPart) -> str:
    if isinstance(part, JsonPart):
        return json.dumps(part.data, ensure_ascii=False)
    return part.text if isinstance(part, TextPart) else part.refusal


def as_messages(items: Input) -> list[JsonObject]:
    """A reply's reasoning, text and calls are items of their own, and become one message again."""
    if isinstance(items, str):
        return [{"role": "user", "content": items}]
    messages: list[JsonObject] = []
    called: dict[str, str] = {}

    def reply(*, unless_it_has: Sequence[str] = ()) -> JsonObject:
        if not messages or messages[-1]["role"] != "assistant" or any(map(messages[-1].get, unless_it_has)):
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    for item in items:
        match item:
            case ReasoningItem():
                if text := content_text(item.content or item.summary or ""):
                    reply(unless_it_has=("reasoning", "content", "tool_calls"))["reasoning"] = text
            case MessageItem(role="assistant"):
                reply(unless_it_has=("content",))["content"] = content_text(item.content)
            case MessageItem():
                messages.append({"role": item.role, "content": content_text(item.content)})
            case CallItem():
                called[item.call_id] = item.name
                function = {"name": item.name, "arguments": item.arguments}
                reply().setdefault("tool_calls", []).append(
                    {"id": item.call_id, "type": "function", "function": function}
                )
            case ResultItem():
                result = {"role": "tool", "tool_call_id": item.call_id, "content": content_text(item.output)}
                messages.append(result | {"name": called[item.call_id]} if item.call_id in called else result)
    return messages
