"""The one way from a conversation to a prompt."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self, TypedDict, Unpack

from oddsmith.base import checks as check
from oddsmith.base.json_data import JsonObject
from oddsmith.text.chat import choose_template, literal_text, variables_of
from oddsmith.text.replies.formats import ReplyFormat
from oddsmith.text.replies.tool_use import ToolUse, read_tool_use
from oddsmith.text.replies.turn import Turn, turn_after
from oddsmith.text.tokenizer import Tokenizer

_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
EFFORT_VARIABLES = frozenset(("reasoning_effort", "enable_thinking"))
_RESERVED = ("content_format", "tokenize", "conversation", "messages", "self")


class ChatOptions(TypedDict, total=False):
    chat_template: str | None
    """Its text. A name is never read as a file's here, since a client may have sent it."""
    content_format: str
    add_generation_prompt: bool
    continue_final_message: bool
    tools: Sequence[object] | None
    documents: Sequence[object] | None


class ReplyOptions(TypedDict, total=False):
    """As OpenAI's chat requests have them."""

    tool_choice: object
    parallel_tool_calls: object
    reasoning_effort: object


WITHOUT_THINKING: ReplyOptions = {"reasoning_effort": "none"}
"""For labels, which are weighed as the first words of a reply."""


@dataclass(frozen=True)
class ChatPrompt:
    """Admission adds no special tokens, since the template has written them, and gives beams a reply's length."""

    marked: str
    """For `Tokenizer.encode_marked`. It tells the template's control tokens from those that a message spells."""
    turn: Turn
    cache_salt: str | None = None

    @property
    def text(self) -> str:
        return self.turn.format.controls.marks.unmarked(self.marked)

    def at_answer(self) -> Self:
        """With any thinking closed, so that the next token is the first of an answer."""
        if self.turn.has_text:  # The caller has begun the reply, and knows where it stands.
            return self
        marked = self.marked + self.turn.way_to_answer
        turn = turn_after(marked, self.turn.format, self.turn.tools)._replace(may_think=self.turn.may_think)
        return replace(self, marked=marked, turn=turn)

    def __repr__(self) -> str:
        return f"ChatPrompt({self.text!r})"


def chat_prompt(
    tokenizer: Tokenizer,
    messages: object,
    variables: object = None,
    reply: ReplyOptions | None = None,
    **options: Unpack[ChatOptions],
) -> ChatPrompt:
    """`variables` are the caller's `chat_template_kwargs`, which set no option."""
    named, reply = check.mapping("chat_template_kwargs", variables or {}), reply or {}
    for name in named:
        if not isinstance(name, str) or name in options or name in _RESERVED:
            allowed = "variables of the template, not options that have a field of their own"
            check.refuse("chat_template_kwargs", name, allowed)
    given: JsonObject = {**options, **named}
    template = choose_template(given.pop("chat_template", None) or tokenizer.chat_template, given.get("tools"))
    format = tokenizer.reply_formats.for_template(template)
    tools = read_tool_use(given.get("tools"), reply.get("tool_choice"), reply.get("parallel_tool_calls"))
    effort = reply.get("reasoning_effort") or None
    given = _effort_variables(effort, template, format) | given
    marked = tokenizer.render_marked(template, messages, given)
    may_think = effort != "none" or bool(given["enable_thinking"])  # chat_template_kwargs have the last word.
    return ChatPrompt(marked, turn_after(marked, format, tools)._replace(may_think=may_think))


def _effort_variables(effort: object, template: str, format: ReplyFormat) -> JsonObject:
    if effort is None:
        return {}
    check.one_of("reasoning_effort", effort, _EFFORTS)
    can_think = format.thinking or variables_of(template) & EFFORT_VARIABLES
    check.require(
        can_think or effort == "none",
        "reasoning_effort",
        'This model does not think, so reasoning_effort can only be "none". Leave it out, or set reasoning_parser.',
    )
    if effort != "none":
        return {"reasoning_effort": effort, "enable_thinking": True}
    knows_none = "none" in literal_text(template).split("\0")  # gpt-oss does not, and would print it all the same.
    return {"reasoning_effort": "none" if knows_none else "low", "enable_thinking": False}


def turn_in(tokenizer: Tokenizer, prompt_ids: Sequence[int]) -> Turn:
    """For a conversation that the caller has rendered."""
    format = tokenizer.reply_formats.for_template(choose_template(tokenizer.chat_template, None))
    return turn_after(tokenizer.decode(prompt_ids), format, ToolUse({}))


def awaiting_reply(messages: Sequence[object]) -> ChatOptions:
    """The model starts a reply, or goes on with the one that ends the conversation."""
    last = messages[-1] if messages else None
    continues = isinstance(last, Mapping) and last.get("role") == "assistant"
    return {"add_generation_prompt": not continues, "continue_final_message": continues}
