"""From the bodies of the scoring routes to what they ask of the engine, and to their results."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Unpack

from oddsmith.analysis.scoring import Scorer
from oddsmith.analysis.surprisal import SurprisalOptions, SurprisalScorer
from oddsmith.base.json_data import JsonObject, without_nulls
from oddsmith.engine.resolve import EngineConfig
from oddsmith.frontend.chat import ChatOptions, ChatPrompt, chat_prompt
from oddsmith.frontend.frontend import Ask
from oddsmith.outputs import RequestOutput
from oddsmith.protocol.replies import WholeReply, usage
from oddsmith.protocol.requests import LoglikelihoodRequest, Pair, ScoredChat, SurprisalRequest
from oddsmith.server.token_limits import TokenLimits
from oddsmith.text.tokenizer import Tokenizer

ScoringRequest = LoglikelihoodRequest | SurprisalRequest


class Entry(NamedTuple):
    """One item of a body's list."""

    asks: list[Ask]
    read: Callable[[Iterator[RequestOutput]], JsonObject]
    records: int = 0
    """How many objects its result lists."""


class ScoringReply(WholeReply):
    def __init__(self, entries: Sequence[Entry], envelope: JsonObject) -> None:
        self._entries, self._envelope = entries, envelope

    def whole(self, outputs: Sequence[RequestOutput]) -> JsonObject:
        unread = iter(outputs)
        data = [{"index": index, **entry.read(unread)} for index, entry in enumerate(self._entries)]
        head = self._envelope | {"id": f"score-{self._envelope['id']}", "object": "list"}
        return head | {"data": data, "usage": usage(outputs)}


def listed_field(body: ScoringRequest) -> str:
    return "texts" if isinstance(body, SurprisalRequest) else "requests"


def least_sequences(body: ScoringRequest) -> int:
    """Known before any work. Each turn of a conversation counts, since finding it costs a pass over the whole."""
    if isinstance(body, SurprisalRequest):
        return 1 if isinstance(body.texts, str) else len(body.texts)
    chats = [entry for entry in body.requests if isinstance(entry, ScoredChat)]
    replies = [message for chat in chats for message in chat.messages if message.get("role") == "assistant"]
    return len(body.requests) - len(chats) + max(len(chats), len(replies))


class ScoringTranslator:
    def __init__(self, config: EngineConfig, tokenizer: Tokenizer, limits: TokenLimits, variables: JsonObject) -> None:
        """`variables` are the chat template's defaults."""
        self._tokenizer, self._limits, self._variables = tokenizer, limits, variables
        self.scorer, self._surprisal = Scorer(config, tokenizer), SurprisalScorer(config, tokenizer)

    def entries(self, body: ScoringRequest) -> Iterator[Entry]:
        if isinstance(body, LoglikelihoodRequest):
            temperature = 1.0 if body.temperature is None else body.temperature
            return (self._passage(entry, temperature) for entry in body.requests)
        settings = SurprisalOptions(
            **without_nulls(body.model_dump(include={"unit", "boundary_correction", "separator"}))
        )
        texts = [body.texts] if isinstance(body.texts, str) else body.texts
        self._limits.check_texts(texts, settings.separator)
        return (self._units(text, settings, body.start_token is not False) for text in texts)

    def _units(self, text: object, settings: SurprisalOptions, start_token: bool) -> Entry:
        units = self._surprisal.text(text, settings, start_token)
        return Entry(units.asks(), lambda outputs: {"units": units.read(outputs)}, len(units.spans))

    def _passage(self, entry: Pair | ScoredChat, temperature: float) -> Entry:
        if isinstance(entry, Pair):
            self._limits.check_scored(entry.context, entry.continuation)
            passage = self.scorer.pair(entry.context, entry.continuation)
        else:
            variables = self._variables | (entry.chat_template_kwargs or {})

            def render(messages: list[JsonObject], **options: Unpack[ChatOptions]) -> ChatPrompt:
                return chat_prompt(self._tokenizer, messages, variables, **options)

            self._limits.check_scored(render(entry.messages).text)
            passage = self.scorer.conversation(render, entry.messages, entry.turns)
        return Entry(passage.asks(temperature=temperature), lambda outputs: dataclasses.asdict(passage.read(outputs)))
