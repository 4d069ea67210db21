"""Picks a reply's format: the one that an option names, else the checkpoint's own, else by the chat template."""

import functools
import logging
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple

import regex

from oddsmith.base import checks as check
from oddsmith.base.json_data import JsonObject
from oddsmith.base.json_schema import list_in
from oddsmith.base.reply_formats import CHECKPOINTS_OWN, NO_PARSER, table
from oddsmith.errors import InvalidRequestError
from oddsmith.text.chat import literal_text
from oddsmith.text.control_tokens import ControlTokens, Marks
from oddsmith.text.replies.syntax import CallSyntax, Thinking
from oddsmith.text.replies.template import Field, ResponseTemplate, read_field, read_marker, read_response_template
from oddsmith.text.replies.values import MISFITS

_AS_WRITTEN = {"content_args": {"strip": False}, "join": ""}
_MOST_REMEMBERED = 16
_log = logging.getLogger("oddsmith")


class ReplyFormat(NamedTuple):
    template: ResponseTemplate
    thinking: Thinking | None
    calls: CallSyntax | None
    """None if the checkpoint's own template reads calls that no known syntax writes."""
    answer_opening: str
    """What comes before the answer, as gpt-oss's final channel does."""
    controls: ControlTokens

    @property
    def calls_in_prompts(self) -> CallSyntax:
        return self.calls or CallSyntax(**table()["calls"]["hermes"]["syntax"])


class ReplyFormats:
    """For one tokenizer. A request may bring a chat template, so each of those has its own format."""

    def __init__(self, special: Mapping[str, int], added: Mapping[str, int], config: JsonObject) -> None:
        self._special, self._added, self._config = special, added, config
        self.marks = Marks([*special, *added])
        self.sanitizes = config.get("sanitize_control_tokens") is True
        self._call_parser: str | None = None
        self._reasoning_parser: str | None = None
        self._picked: dict[str, ReplyFormat] = {}

    def for_template(self, chat_template: str) -> ReplyFormat:
        if (format := self._picked.get(chat_template)) is None:
            if len(self._picked) >= _MOST_REMEMBERED:
                self._picked = {}
            format = self._picked[chat_template] = self._pick(chat_template)
        return format

    def override(self, tool_call_parser: str | None, reasoning_parser: str | None, sanitize: bool | None) -> None:
        """Takes the engine's options."""
        for name, parser in (("tool_call_parser", tool_call_parser), ("reasoning_parser", reasoning_parser)):
            lacking = f"{name}={parser} needs a response_template in tokenizer_config.json. Leave it out."
            check.require(parser != CHECKPOINTS_OWN or self._own, name, lacking)
        self._call_parser, self._reasoning_parser = tool_call_parser, reasoning_parser
        self.sanitizes = self.sanitizes if sanitize is None else sanitize
        self._picked = {}

    @functools.cached_property
    def _own(self) -> ResponseTemplate | None:
        given = self._config.get("response_template")
        try:
            return None if given is None else read_response_template(given)
        except InvalidRequestError as error:
            _log.warning("The model's response_template is not used, so its chat template picks the format: %s", error)
            return None

    def _pick(self, chat_template: str) -> ReplyFormat:
        written = literal_text(chat_template)
        thinking_entry = self._entry("thinking", self._reasoning_parser, written)
        calls_entry = self._entry("calls", self._call_parser, written)
        answer = table()["answer"].get(thinking_entry.get("answer") or calls_entry.get("answer"), {})

        anchor = read_marker(table(), "start_anchor")
        assert anchor is not None
        content = [read_field("content", answer.get("field", {}) | _AS_WRITTEN)]
        thinking, thoughts = _thinking_of(thinking_entry)
        syntax: CallSyntax | None = CallSyntax(**calls_entry["syntax"])
        calls = [read_field("tool_calls", calls_entry["field"])]
        if own := self._own:
            anchor, content = own.anchor, own.of_kind("content") or content
            if self._reasoning_parser in (None, CHECKPOINTS_OWN) and own.of_kind("reasoning"):
                thoughts = own.of_kind("reasoning")
                thinking = _thinking_read_by(thoughts[0], thinking)
            if self._call_parser in (None, CHECKPOINTS_OWN) and own.of_kind("tool_call"):
                calls = own.of_kind("tool_call")
                syntax = _syntax_read_by(calls[0], calls_entry)

        markers = [marker for marker in (*(thinking or ()), *(syntax or ())) if isinstance(marker, str)]
        template = ResponseTemplate(anchor, (*thoughts, *calls, *content))
        return ReplyFormat(template, thinking, syntax, answer.get("opening", ""), self._controls([written, *markers]))

    def _entry(self, section: str, parser: str | None, written: str) -> JsonObject:
        """Empty if none fits. Mistral's two formats share a name, so the signs choose between those too."""
        if parser == NO_PARSER:
            return {}
        entries: list[JsonObject] = list(table()[section].values())
        named = [entry for entry in entries if parser in entry["names"]]
        for entry in named or entries:
            if any(all(sign in written for sign in signs) for signs in entry["signs"]):
                return entry
            if entry.get("sign_token") in {*self._special, *self._added}:
                return entry
        return named[0] if named else {}

    def _controls(self, texts: Iterable[str]) -> ControlTokens:
        """Gemma has added tokens for runs of whitespace, which control nothing."""
        text, listed = "\0".join(texts), list_in(self._config, "chat_control_tokens")
        used = {token: id for token, id in self._added.items() if token in listed or (token.strip() and token in text)}
        return ControlTokens({**self._special, **used}, self.marks)


def _thinking_of(entry: JsonObject) -> tuple[Thinking | None, list[Field]]:
    if not entry:
        return None, []
    thinking = Thinking(entry["opening"], entry["closing"], entry.get("resumption", ""))
    field = {
        "open_pattern": rf"(?:\A\s+)?{regex.escape(thinking.opening)}",
        "close_pattern": rf"{regex.escape(thinking.closing)}\s*",
    }
    return thinking, [read_field("reasoning", field)]


def _thinking_read_by(field: Field, likely: Thinking | None) -> Thinking | None:
    """A pattern does not say what to write, but it can confirm a guess."""
    if not field.closing:
        return None
    known = (_thinking_of(entry)[0] for entry in table()["thinking"].values())
    for thinking in filter(None, [likely, *known]):
        opens = not field.opening or field.opening.pattern.search(thinking.opening + thinking.closing)
        if opens and field.closing.pattern.search(thinking.closing + thinking.resumption):
            return thinking
    if field.opening and field.opening.literals and field.closing.literals:
        return Thinking(field.opening.literals[0], field.closing.literals[0])
    return None


def _syntax_read_by(field: Field, likely: JsonObject) -> CallSyntax | None:
    """The first syntax whose call the field reads back."""
    for entry in (likely, *table()["calls"].values()):
        syntax = CallSyntax(**entry["syntax"])
        forms = [syntax._replace(call=call, other_call=None) for call in (syntax.call, syntax.other_call) if call]
        readable = [form for form in forms if _reads_back(field, form, entry.get("stop", ""))]
        if readable:
            return syntax if readable == forms else readable[0]
    if field.opening and field.opening.literals and field.closing and field.closing.literals:
        opening, closing = field.opening.literals[0], field.closing.literals[0]
        syntax = CallSyntax(f'{opening}{{"name": "NAME", "arguments": ARGUMENTS}}{closing}', opening, between_calls="")
        return syntax if _reads_back(field, syntax, "") else None
    return None


def _reads_back(field: Field, syntax: CallSyntax, stop: str) -> bool:
    call = "weather", {"city": "Oslo"}
    text = syntax.write([call])
    if field.opening and (opened := field.opening.pattern.search(text)):
        closed = field.closing and field.closing.pattern.search(text + stop, opened.end())
        with suppress(*MISFITS):
            (read,) = field.values(text[opened.end() : closed.start() if closed else None], opened.groupdict())
            return (read["function"]["name"], read["function"]["arguments"]) == call
    return False
