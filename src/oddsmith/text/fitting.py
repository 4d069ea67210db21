"""Fits a conversation to a template, so that every message's text, every tool and every call reaches the prompt.

Templates skip what they do not know without a word, and trim or escape the rest. So a copy of the conversation is
rendered first, with a numbered mark in each of its parts, and the marks are counted.
"""

import functools
import re
from collections.abc import Callable, Sequence

from oddsmith.base.checks import shown
from oddsmith.base.json_data import JsonObject
from oddsmith.errors import InvalidRequestError
from oddsmith.text.messages import Chat, function_of, with_function
from oddsmith.text.rewrites import REWRITES, Rewrite

# Digits, which no escaping or change of case touches.
_MARK_START = "7390518264"
_MARK = re.compile(_MARK_START + "[0-9]{8}")


class _MarkedChat:
    def __init__(self, chat: Chat) -> None:
        self._parts: dict[str, tuple[str, str]] = {}
        """For each mark, the field and the part that it stands for."""
        messages = [self._message(index, message) for index, message in enumerate(chat.messages)]
        self.chat = chat._replace(messages=messages, tools=chat.tools and list(map(self._tool, chat.tools)))

    def _mark(self, field: str, part: str) -> str:
        mark = f"{_MARK_START}{len(self._parts):08}"
        self._parts[mark] = field, part
        return mark

    def _message(self, index: int, message: JsonObject) -> JsonObject:
        marked = dict(message)
        if "tool_calls" in message:
            marked["tool_calls"] = [
                self._call(f"a tool call of message {index}", call) for call in message["tool_calls"]
            ]
        if message["content"].strip() or "tool_calls" not in message:
            marked["content"] += self._mark("messages", f"message {index}, whose role is {shown(message['role'])}")
        return marked

    def _call(self, part: str, call: JsonObject) -> JsonObject:
        arguments = call["function"]["arguments"]
        if arguments != {}:
            mark = self._mark("messages", part)
            if isinstance(arguments, dict):
                arguments = {**arguments, "mark": mark}
            else:
                arguments = mark if isinstance(arguments, str) else [mark]
        return with_function(call, name=call["function"]["name"] + self._mark("messages", part), arguments=arguments)

    def _tool(self, tool: JsonObject) -> JsonObject:
        name = function_of(tool).get("name", "")
        return with_function(tool, name=f"{name}{self._mark('tools', f'the tool {shown(name)}')}")

    def check(self, prompt: str) -> None:
        found = set(_MARK.findall(prompt))
        for mark, (field, part) in self._parts.items():
            if mark not in found:
                remedy = "Use the roles system, user, assistant and tool, or pass another chat_template."
                raise InvalidRequestError(f"The chat template leaves out {part}. {remedy}", field)


def _rewritten(chat: Chat, rewrites: Sequence[Rewrite]) -> Chat:
    return functools.reduce(lambda so_far, rewrite: rewrite(so_far), rewrites, chat)


def fit(chat: Chat, render: Callable[[Chat], str]) -> Chat:
    """The chat itself if the template shows all of it, and otherwise the chat with only the rewrites that it needs."""
    marked = _MarkedChat(chat)

    def fault_of(attempt: Chat) -> InvalidRequestError | None:
        try:
            marked.check(render(attempt))
        except InvalidRequestError as error:
            return InvalidRequestError(_MARK.sub("", str(error)), error.param)
        return None

    attempt, untried, used = marked.chat, list(REWRITES), list[Rewrite]()
    fault = fault_of(attempt)
    while fault:
        if not untried:
            raise fault
        rewrite = untried.pop(0)
        if (changed := rewrite(attempt)) != attempt:
            attempt, fault = changed, fault_of(changed)
            used.append(rewrite)
    for index in reversed(range(len(used) - 1)):  # The last one is what made it fit.
        fewer = used[:index] + used[index + 1 :]
        if not fault_of(_rewritten(marked.chat, fewer)):
            used = fewer
    return _rewritten(chat, used)
