"""The one way from text that is to be scored to its tokens, for every front door."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from oddsmith.analysis.openings import added_ids, windows_after
from oddsmith.analysis.overlap import OverlapFinder
from oddsmith.analysis.passages import Labels, Passage
from oddsmith.analysis.turns import Render, assistant_turns
from oddsmith.analysis.windows import Window, behind, checked_stride, windows_along
from oddsmith.base import checks as check
from oddsmith.base.json_data import JsonObject
from oddsmith.engine.resolve import EngineConfig
from oddsmith.frontend.chat import ChatPrompt
from oddsmith.frontend.frontend import Ask
from oddsmith.frontend.local import LocalEngine
from oddsmith.outputs import PerplexityOutput, RequestOutput
from oddsmith.text.tokenizer import Tokenizer


class Scorer:
    def __init__(self, config: EngineConfig, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._length = tokenizer, config.context_length
        self._start = tokenizer.start_token_id
        self._overlaps = OverlapFinder(tokenizer, config.vocab_size)

    def text(self, text: object, stride: object = None) -> Passage:
        """Text or token ids, of any length."""
        step = checked_stride(stride, self._length)
        ids = self._encode(text) if isinstance(text, str) else check.token_ids("texts", text)
        whole = behind(self._start, ids)
        return Passage(whole, range(1, len(whole)), list(windows_along(self._start, ids, self._length, step)))

    def conversation(self, render: Render, messages: list[JsonObject], turns: object = None) -> Passage:
        return self.positions(*assistant_turns(self._tokenizer, render, messages, turns))

    def positions(self, ids: list[int], positions: Sequence[int]) -> Passage:
        """Some of these very tokens. `positions` rise, from 1 or more."""
        return Passage(ids, positions, [Window(ids[: positions[-1] + 1], positions[0])])

    def pair(self, context: object, continuation: object) -> Passage:
        """Each is text or token ids. The context may be a `ChatPrompt`, too."""
        _, (window,), overlap = self.labels(context, [continuation])
        start = overlap.starts[0] if overlap else window.context_length
        return Passage(window.token_ids, range(start, len(window.token_ids)), [window], overlap)

    def labels(self, context: object, labels: Sequence[object]) -> Labels:
        if not isinstance(context, str | ChatPrompt):
            return self._after_ids(check.token_ids("context", context), labels)
        opening, text = self._opening_and_text(context)
        context_ids = opening + self._encode(text)
        if isinstance(context, ChatPrompt) and len(labels) > 1:
            opening, text = self._with_short_text(context, context_ids)
        texts = [label for label in labels if isinstance(label, str)]
        if not text or len(texts) < len(labels):
            return self._after_ids(context_ids, labels)
        wholes = [opening + self._encode(text + label) for label in texts]
        if any(not context_ids or whole[:1] != context_ids[:1] for whole in wholes):  # No token to back up to.
            context_ids, *wholes = (behind(self._start, ids) for ids in (context_ids, *wholes))
        overlap = self._overlaps.find(context_ids, wholes)
        return Labels(context_ids, [Window(whole, overlap.shared) for whole in wholes], overlap)

    def _with_short_text(self, chat: ChatPrompt, ids: list[int]) -> tuple[list[int], str]:
        """No label changes the tokens before the last control token, so a long chat is not tokenized for each."""
        ending = chat.turn.format.controls.from_last(chat.marked)
        kept = len(ids) - len(own := self._encode(ending))
        return (ids[:kept], ending) if ids[kept:] == own else ([], chat.marked)

    def _after_ids(self, context: list[int], continuations: Sequence[object]) -> Labels:
        """The context's tokens stay as they are."""
        tails = [
            self._encode_after(context, one) if isinstance(one, str) else check.token_ids("continuation", one)
            for one in continuations
        ]
        if not context:
            return Labels(behind(self._start, []), [Window(behind(self._start, tail), 1) for tail in tails])
        return Labels(context, [Window(context + tail, len(context)) for tail in tails])

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode_marked(text)

    def _opening_and_text(self, context: str | ChatPrompt) -> tuple[list[int], str]:
        """The special tokens to put before a context, unless a chat template has written them."""
        if isinstance(context, ChatPrompt):
            return [], context.marked
        is_written = self._tokenizer.bos_token and context.startswith(self._tokenizer.bos_token)
        return [] if is_written else self._tokenizer.opening_ids, context

    def _encode_after(self, context: list[int], text: str) -> list[int]:
        """SentencePiece puts a space before a text, which must not appear in the middle of one."""
        adds_space = self._tokenizer.token_bytes(self._encode("a")[0]).startswith(b" ")
        if not (context and adds_space):
            return self._encode(text)
        # Behind a special token, or else behind a character that joins no other.
        is_special = not self._tokenizer.visible_bytes(context[-1])
        anchor = self._tokenizer.token_bytes(context[-1]).decode() if is_special else "\0"
        return self._encode(anchor + text)[len(self._encode(anchor)) :]


class ScoredText(NamedTuple):
    added_ids: list[int]
    unscored_ids: list[int]
    """The text's first token, if none was added before it."""
    rest: PerplexityOutput


def score_text(engine: LocalEngine, text: str, top: int, start_token: bool) -> ScoredText:
    """With so many alternatives for each token."""
    ids, length = engine.tokenizer.encode_marked(text), engine.config.context_length
    added = added_ids(engine.tokenizer, next(iter(ids), None), start_token or len(ids) < 2)
    windows, whole = list(windows_after(added, ids, length, length - 1)), added + ids
    passage = Passage(whole, range(windows[0].context_length, len(whole)), windows)
    return ScoredText(added, [] if added else ids[:1], passage.read_perplexity(outputs_of(engine, passage.asks(top))))


def outputs_of(engine: LocalEngine, asks: list[Ask]) -> Iterator[RequestOutput]:
    outputs = dict(engine.run(engine.admit_final(asks)))
    return (outputs[index] for index in sorted(outputs))
