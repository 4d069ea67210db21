"""The one way from a conversation to a prompt."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypedDict, Unpack

from oddsmith.base import checks as check
from oddsmith.text.tokenizer import Tokenizer

_RESERVED = ("content_format", "tokenize", "conversation", "messages", "self")


class ChatOptions(TypedDict, total=False):
    chat_template: str | None
    """Its text. A name is never read as a file's here, since a client may have sent it."""
    content_format: str
    add_generation_prompt: bool
    continue_final_message: bool
    tools: Sequence[object] | None
    documents: Sequence[object] | None


@dataclass(frozen=True)
class ChatPrompt:
    """Admission adds no special tokens, since the template has written them, and gives beams a reply's length."""

    text: str
    cache_salt: str | None = None


def chat_prompt(
    tokenizer: Tokenizer, messages: object, variables: object = None, **options: Unpack[ChatOptions]
) -> ChatPrompt:
    """`variables` are the caller's `chat_template_kwargs`, which set no option."""
    named = check.mapping("chat_template_kwargs", variables or {})
    for name in named:
        if not isinstance(name, str) or name in options or name in _RESERVED:
            allowed = "variables of the template, not options that have a field of their own"
            check.refuse("chat_template_kwargs", name, allowed)
    return ChatPrompt(tokenizer.apply_chat_template(messages, tokenize=False, **options, **named))


def awaiting_reply(messages: Sequence[object]) -> ChatOptions:
    """The model starts a reply, or goes on with the one that ends the conversation."""
    last = messages[-1] if messages else None
    continues = isinstance(last, Mapping) and last.get("role") == "assistant"
    return {"add_generation_prompt": not continues, "continue_final_message": continues}
