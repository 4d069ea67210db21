"""Ways to say the same in terms that more templates know. None loses a text, a tool or a call."""

import hashlib
import itertools
import json
from collections.abc import Callable

from oddsmith.base import checks as check
from oddsmith.base.json_data import JsonObject
from oddsmith.text.messages import Chat, function_of, with_function

Rewrite = Callable[[Chat], Chat]
_OTHER_NAMES = {"developer": "system", "function": "tool"}


def _for_each_message(rewrite: Callable[[JsonObject], list[JsonObject]]) -> Rewrite:
    return lambda chat: chat._replace(messages=[new for message in chat.messages for new in rewrite(message)])


def _joined(messages: list[JsonObject]) -> JsonObject:
    return {**messages[-1], "content": "\n\n".join(message["content"] for message in messages if message["content"])}


def _without_calls(message: JsonObject) -> JsonObject:
    return {key: value for key, value in message.items() if key != "tool_calls"}


def _as_json(name: str, value: object) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError):
        check.refuse(name, value, "JSON data")


def _arguments_text(call: JsonObject) -> str:
    arguments = call["function"]["arguments"]
    return arguments if isinstance(arguments, str) else _as_json("messages", arguments)


@_for_each_message
def _usual_roles(message: JsonObject) -> list[JsonObject]:
    return [{**message, "role": _OTHER_NAMES.get(message["role"], message["role"])}]


def _one_system_message(chat: Chat) -> Chat:
    system = [message for message in chat.messages if message["role"] == "system"]
    others = [message for message in chat.messages if message["role"] != "system"]
    return chat._replace(messages=[_joined(system), *others]) if system else chat


def _system_as_user(chat: Chat) -> Chat:
    """An instruction opens the user's message after it, or else is one itself."""
    messages: list[JsonObject] = []
    for message in reversed(chat.messages):
        if message["role"] != "system":
            messages.append(message)
        elif messages and messages[-1]["role"] == "user":
            messages[-1] = _joined([message, messages[-1]])
        else:
            messages.append({**message, "role": "user"})
    return chat._replace(messages=messages[::-1])


def _complete_tools(chat: Chat) -> Chat:
    """OpenAI lets a function leave these out."""
    blank = {"description": "", "parameters": {"type": "object", "properties": {}}}

    def completed(tool: JsonObject) -> JsonObject:
        return with_function(tool, **{key: value for key, value in blank.items() if not function_of(tool).get(key)})

    return chat._replace(tools=chat.tools and list(map(completed, chat.tools)))


@_for_each_message
def _short_call_ids(message: JsonObject) -> list[JsonObject]:
    """Mistral takes only nine letters and digits."""

    def shortened(holder: JsonObject, key: str) -> JsonObject:
        given = str(holder.get(key))
        fits = len(given) == 9 and given.isalnum()
        return {**holder, key: given if fits else hashlib.sha256(ascii(given).encode()).hexdigest()[:9]}

    if "tool_calls" in message:
        return [{**message, "tool_calls": [shortened(call, "id") for call in message["tool_calls"]]}]
    return [shortened(message, "tool_call_id") if message["role"] == "tool" else message]


@_for_each_message
def _text_before_calls(message: JsonObject) -> list[JsonObject]:
    if "tool_calls" not in message or not message["content"].strip():
        return [message]
    return [_without_calls(message), {"role": message["role"], "content": "", "tool_calls": message["tool_calls"]}]


@_for_each_message
def _one_call_a_message(message: JsonObject) -> list[JsonObject]:
    if "tool_calls" not in message:
        return [message]
    first, *rest = message["tool_calls"]
    further = [{"role": message["role"], "content": "", "tool_calls": [call]} for call in rest]
    return [{**message, "tool_calls": [first]}, *further]


@_for_each_message
def _arguments_as_text(message: JsonObject) -> list[JsonObject]:
    calls = [with_function(call, arguments=_arguments_text(call)) for call in message.get("tool_calls", ())]
    return [{**message, "tool_calls": calls} if calls else message]


def _calls_as_text(chat: Chat) -> Chat:
    def rewritten(message: JsonObject) -> JsonObject:
        if "tool_calls" not in message:
            return message
        functions = [call["function"] for call in message["tool_calls"]]
        _as_json("messages", functions)  # Refuses what cannot be written.
        calls = chat.syntax.write((function["name"], function["arguments"]) for function in functions)
        return {**_without_calls(message), "content": "\n".join(filter(None, [message["content"], calls]))}

    return chat._replace(messages=list(map(rewritten, chat.messages)))


def _tools_as_text(chat: Chat) -> Chat:
    """Earlier calls are written as the model is told to write its own."""
    if not chat.tools:
        return chat
    listing = "\n".join(_as_json("tools", tool) for tool in chat.tools)
    text = f"You can call these functions:\n<tools>\n{listing}\n</tools>\n\nTo call one, write:\n"
    arguments = "{...}" if chat.syntax.argument is None else {"...": "..."}
    guide = {"role": "system", "content": text + chat.syntax.write([("...", arguments)])}
    first, *rest = _calls_as_text(chat).messages
    if first["role"] == "system":
        return Chat([{**first, "content": f"{first['content']}\n\n{guide['content']}"}, *rest], None, chat.syntax)
    return Chat([guide, first, *rest], None, chat.syntax)


@_for_each_message
def _results_as_user(message: JsonObject) -> list[JsonObject]:
    if message["role"] != "tool":
        return [message]
    return [{"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}]


def _alternating(chat: Chat) -> Chat:
    """Neighbours of one role become one message. Calls and results are text by now, or else are left apart."""
    messages: list[JsonObject] = []
    for role, group in itertools.groupby(chat.messages, key=lambda message: message["role"]):
        neighbours = list(group)
        stay_apart = role == "tool" or any("tool_calls" in message for message in neighbours)
        messages += neighbours if stay_apart else [_joined(neighbours)]
    return chat._replace(messages=messages)


# In the order in which they are tried, and applied. The later ones take the model further from its own format.
REWRITES: tuple[Rewrite, ...] = (
    _usual_roles,
    _one_system_message,
    _system_as_user,
    _complete_tools,
    _short_call_ids,
    _text_before_calls,
    _one_call_a_message,
    _arguments_as_text,
    _calls_as_text,
    _tools_as_text,
    _system_as_user,  # For the message that describes the tools.
    _results_as_user,
    _alternating,
)
