"""Messages as clients send them, in the one form that templates expect."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple, NoReturn

from oddsmith.base import checks as check
from oddsmith.base.json_data import JsonObject, without_nulls
from oddsmith.errors import InvalidRequestError
from oddsmith.text.replies.syntax import CallSyntax

REASONING_KEYS = ("reasoning", "reasoning_content", "thinking")
"""Each template reads one of these."""
_DEEPEST_ARGUMENTS = 100
"""They come inside a string, where a body's limit on nesting does not reach."""
_MEDIA = {"image": "an image", "audio": "audio", "video": "a video"}


class Chat(NamedTuple):
    """Each message has one string of content. `tool_calls` is there only if it has any, with parsed arguments."""

    messages: list[JsonObject]
    tools: list[JsonObject] | None
    syntax: CallSyntax
    """For calls that the template cannot write."""


def read_chat(conversation: object, tools: object, syntax: CallSyntax) -> Chat:
    messages = [_message(message) for message in check.items("messages", conversation)]
    if not messages:
        check.refuse("messages", messages, "a list of at least one message")
    if tools is None:
        return Chat(messages, None, syntax)
    return Chat(messages, [check.mapping("tools", tool) for tool in check.items("tools", tools)], syntax)


def _message(given: object) -> JsonObject:
    if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
        check.refuse("messages", given, 'dicts with a "role" and a "content"')
    # The OpenAI client writes every field that a reply lacks as null, and templates ask only whether a key is there.
    message = without_nulls(dict(given))
    calls = check.items("messages", message.pop("tool_calls", ()))
    if "function_call" in message:  # The older form of a call.
        calls.append({"type": "function", "function": message.pop("function_call")})
    is_empty_reply = message["role"] == "assistant" and "content" in given
    if not (calls or is_empty_reply or message.keys() & {"content", "refusal", *REASONING_KEYS}):
        check.refuse("messages", given, 'dicts with a "role" and a "content"')
    message["content"] = message_text(message)
    message.pop("refusal", None)
    if reasoning := message.get("reasoning") or message.get("reasoning_content"):
        message |= dict.fromkeys(REASONING_KEYS, check.text("messages", reasoning))
    return {**message, "tool_calls": list(map(_tool_call, calls))} if calls else message


def message_text(message: Mapping[str, object]) -> str:
    content, refusal = message.get("content"), message.get("refusal")
    if isinstance(content, str | None):
        content = [content] if content else []
    parts = check.items("messages", content)
    return "\n".join(map(_text_of, [*parts, refusal] if refusal else parts))


def _text_of(part: object) -> str:
    if isinstance(part, Mapping) and part.get("type") in ("text", "refusal"):
        part = part.get(part["type"])
    elif isinstance(part, Mapping) and (medium := _medium_of(part)):
        refuse_media("messages", medium)
    elif not isinstance(part, str):
        check.refuse("messages", part, 'text, or parts of type "text" or "refusal"')
    return check.text("messages", part)


def refuse_media(param: str, what: str) -> NoReturn:
    raise InvalidRequestError(
        f"There is {what} in {param}, but Oddsmith takes only text: a multimodal model runs as its text model.", param
    )


def _medium_of(part: Mapping[str, object]) -> str | None:
    """Clients have many names for each, such as image_url and input_image."""
    words = str(part.get("type") or next(iter(part), "")).split("_")
    return next((_MEDIA[word] for word in words if word in _MEDIA), None)


def _tool_call(call: object) -> JsonObject:
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(call, Mapping) or not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        check.refuse("messages", call, 'tool calls whose "function" has a "name"')
    return {**call, "function": {**function, "arguments": _arguments(function.get("arguments"))}}


def _arguments(given: object) -> object:
    if not isinstance(given, str):
        return {} if given is None else given
    with suppress(ValueError, RecursionError):
        if check.nests_within(parsed := json.loads(given or "{}"), _DEEPEST_ARGUMENTS):
            return parsed
    return check.text("messages", given)  # A call that max_tokens cut short is shown as it was written.


def function_of(tool: JsonObject) -> JsonObject:
    """Transformers also takes a function without OpenAI's wrapping."""
    function = tool.get("function")
    return function if isinstance(function, dict) else tool


def with_function(holder: JsonObject, **fields: object) -> JsonObject:
    """A tool or a call, with these fields of its function replaced."""
    function = function_of(holder)
    return holder | fields if function is holder else {**holder, "function": function | fields}
