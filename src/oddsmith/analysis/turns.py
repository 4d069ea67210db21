"""Finds the assistant's tokens in a conversation, whatever its chat template does."""

import functools
import uuid
from collections.abc import Callable
from typing import NamedTuple

from oddsmith.base import checks as check
from oddsmith.base.json_data import JsonObject
from oddsmith.base.sequences import shared_length
from oddsmith.errors import InvalidRequestError
from oddsmith.frontend.chat import ChatPrompt
from oddsmith.text.messages import message_text
from oddsmith.text.tokenizer import Tokenizer

Render = Callable[..., ChatPrompt]
"""Takes messages and the keywords of `ChatOptions`."""
_MARKER = uuid.uuid4().hex


class Turns(NamedTuple):
    token_ids: list[int]
    positions: list[int]
    """Of the tokens that the assistant wrote, each end of turn included."""


def read_turns(turns: object) -> str | list[int]:
    """Which turns to score: "all", "last", or indexes into the messages, which may count from the end."""
    if isinstance(turns, str | None):
        return check.one_of("turns", "all" if turns is None else turns, ("all", "last"))
    indexes = [check.integer("turns", index, -check.INT32_MAX) for index in check.items("turns", turns)]
    return indexes or check.refuse("turns", turns, "all, last, or the index of at least one message")


def _chosen_turns(messages: list[JsonObject], turns: str | list[int]) -> list[int]:
    scorable = [index for index, message in enumerate(messages) if _is_scored(message) and index]
    if isinstance(turns, str):
        return scorable[-1:] if turns == "last" else scorable
    chosen = {index + len(messages) if index < 0 else index for index in turns}
    if not chosen <= {*scorable}:
        check.refuse("turns", turns, f"among the indexes of the assistant's turns, {check.shown(scorable)}")
    return sorted(chosen)


def assistant_turns(tokenizer: Tokenizer, render: Render, messages: list[JsonObject], turns: object = None) -> Turns:
    conversation, positions = _Conversation(tokenizer, render, messages), set[int]()
    for index in _chosen_turns(messages, read_turns(turns)):
        positions.update(range(max(1, conversation.start_of(index)), conversation.end_of(index)))
    if not positions:
        check.refuse("messages", messages, "a conversation with an assistant's turn to score, whose weight is not 0")
    return Turns(conversation.token_ids, sorted(positions))


def _is_scored(message: JsonObject) -> bool:
    """`weight` is from OpenAI's fine-tuning format."""
    is_assistant, weight = message["role"] == "assistant", message.get("weight")
    if weight not in (None, 0, 1) or (weight and not is_assistant):
        check.refuse("weight", weight, "0 to leave a turn unscored, or 1 on an assistant's turn")
    return is_assistant and weight != 0


class _Conversation:
    """A turn starts where the prompt for it ends, and ends where a conversation that stopped there would."""

    def __init__(self, tokenizer: Tokenizer, render: Render, messages: list[JsonObject]) -> None:
        self._tokenizer, self._render, self._messages = tokenizer, render, messages
        self._text = render(messages).marked
        self.token_ids = self._encode(self._text)

    def start_of(self, index: int) -> int:
        def prompt(messages: list[JsonObject]) -> str:
            return self._render(messages[:index], add_generation_prompt=True).marked

        if self._text.startswith(before := prompt(self._messages)):
            return shared_length(self._encode(before), self.token_ids)
        return self._align(prompt, index - 1, leeway=0)

    def end_of(self, index: int) -> int:
        def ending_there(messages: list[JsonObject]) -> str:
            return self._render(messages[: index + 1]).marked.rstrip().removesuffix(self._epilogue).rstrip()

        if self._text.startswith(through := ending_there(self._messages)):
            return min(len(self._encode(through)), len(self.token_ids))
        end = self._align(ending_there, index, leeway=1)  # gpt-oss closes its last turn with another token.
        # Gemma 4 writes a tool's answer inside the turn that called it.
        through_next, is_shown, _ = self._render(self._marked(index + 1)).marked.partition(_MARKER)
        if is_shown and len(self._encode(through_next)) < end:
            raise _rewritten(index)
        return end

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode_marked(text)

    @functools.cached_property
    def _epilogue(self) -> str:
        """What follows the last turn's end and is no part of it: an EOS on Phi, a header on some of Llama 3's."""
        question, answer = {"role": "user", "content": "?"}, {"role": "assistant", "content": _MARKER}
        last = self._render([question, answer]).marked.partition(_MARKER)[2].strip()
        earlier = self._render([question, answer, question]).marked.partition(_MARKER)[2].strip()
        if earlier.startswith(last) or not self._tokenizer.eos_token:
            return ""
        end_of_turn, eos, after_eos = last.partition(self._tokenizer.eos_token)
        return after_eos or (eos if end_of_turn else "")

    def _marked(self, index: int) -> list[JsonObject]:
        marked = list(self._messages)
        marked[index] = {**marked[index], "content": message_text(marked[index]) + _MARKER}
        return marked

    def _align(self, render_part: Callable[[list[JsonObject]], str], index: int, leeway: int) -> int:
        """Where the first part of the conversation ends in the whole, if the template writes the two differently.

        It may drop earlier reasoning, for one. So a marker is put behind message `index`, and the two are followed from
        there for as long as they agree, and for up to `leeway` tokens more.
        """
        marked = self._marked(index)
        whole = self._render(marked).marked
        head, in_whole, _ = whole.rpartition(_MARKER)
        _, in_part, tail = render_part(marked).rpartition(_MARKER)
        whole_ids, part_ids = self._encode(whole), self._encode(head + _MARKER + tail)
        rest = whole_ids[min(len(part_ids), shared_length(part_ids, whole_ids) + leeway) :]
        position = len(self.token_ids) - len(rest)
        if not (in_whole and in_part) or self.token_ids[position:] != rest:
            raise _rewritten(index)
        return position


def _rewritten(index: int) -> InvalidRequestError:
    return InvalidRequestError(
        f"The chat template rewrites message {index} later on. Score it as a context and a continuation.", "messages"
    )
