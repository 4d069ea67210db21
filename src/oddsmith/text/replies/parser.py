"""Parts a reply into reasoning, content and tool calls.

It reads one token at a time however many arrive together, so a stream gives just what the whole reply does.
"""

import hashlib
import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from oddsmith.base.json_data import JsonObject
from oddsmith.outputs import CompletionOutput, RequestOutput
from oddsmith.sampling_params import SamplingParams, constraint_of
from oddsmith.text.replies.scanner import Constraint, Scanner, Stretch
from oddsmith.text.replies.template import Kind
from oddsmith.text.replies.transcript import Piece, PieceDecoder, Transcript
from oddsmith.text.replies.turn import Turn
from oddsmith.text.tokenizer import Tokenizer


class Part(NamedTuple):
    """A stretch of reasoning, a stretch of content or one call, or what is new of one."""

    number: int
    kind: Kind
    text: str
    """For a call, its arguments as JSON."""
    tokens: range
    name: str | None = None
    call_id: str | None = None


class ReplyParser:
    def __init__(
        self, turn: Turn, tokenizer: Tokenizer, params: SamplingParams, output: RequestOutput, index: int
    ) -> None:
        """For one sample of an output. The ids of its calls follow from the prompt and the seed, and so repeat."""
        self._tools, self._params = turn.tools, params
        self._identity = output.prompt, output.seed, index
        controls = turn.format.controls
        hidden = tokenizer.special_ids if params.skip_special_tokens else frozenset()
        held = sum(len(tokenizer.token_bytes(token)) for token in output.healed_token_ids or ())
        self._decoder = PieceDecoder(tokenizer.token_bytes, controls.id_set, hidden, held)
        self._transcript = Transcript(turn.start, controls)
        self._scanner = Scanner(turn, self._transcript, _constraint_kind(params))
        self._waiting = deque[Piece]()
        self._unclaimed = 0
        """How much of the output's text no piece has accounted for."""
        self._tokens_read = self._calls = 0
        self._latest: Part | None = None
        self.parts: list[Part] = []

    def feed(self, new: CompletionOutput) -> list[Part]:
        """Takes what is new in an output, and gives what is new in its parts."""
        found = _joined(filter(None, map(self._as_part, self._stretches(new))))
        self.parts[-1:] = _joined([*self.parts[-1:], *found])
        return found

    def _stretches(self, new: CompletionOutput) -> Iterator[Stretch]:
        at_stop_token = new.finish_reason == "stop" and not isinstance(new.stop_reason, str)
        leaves_out_last = at_stop_token and not self._params.include_stop_str_in_output
        for number, token in enumerate(new.token_ids, 1):
            is_left_out = leaves_out_last and number == len(new.token_ids)
            self._waiting.append(self._decoder.piece(token, is_left_out=is_left_out))
        self._unclaimed += len(new.text)
        for piece in self._settled(new.finished()):
            self._transcript.add_token(piece)
            yield from self._scanner.scan()
        if new.finished():
            if not isinstance(new.stop_reason, str):
                self._transcript.add(Piece(self._decoder.rest(), is_control=False, is_hidden=False))
            yield from self._scanner.scan(last=True, is_cut=not at_stop_token)

    def _settled(self, last: bool) -> Iterator[Piece]:
        """The output's text lags behind its tokens while a stop string may be coming, and ends where one came."""
        while self._waiting:
            piece = self._waiting[0]
            length = 0 if piece.is_hidden else len(piece.text)
            if self._params.stop and length > self._unclaimed:
                if last:
                    yield piece._replace(text=piece.text[: self._unclaimed])
                return
            self._unclaimed -= length
            yield self._waiting.popleft()

    def _as_part(self, stretch: Stretch) -> Part | None:
        kind, text, name, latest = stretch.kind, stretch.text, stretch.name, self._latest
        tokens = self._transcript.tokens(stretch.start, stretch.end)
        if kind == "content" and self._tools.is_named:
            kind, name = "tool_call", next(iter(self._tools.functions))
        elif kind == "content" and self._tools.is_required and self._calls:
            return None  # It can only be a further call, cut off by max_tokens.
        elif kind == "tool_call" and self._calls and not self._tools.is_parallel:
            return None

        if latest and latest.kind == kind and stretch.kind != "tool_call":
            start = max(tokens.start, latest.tokens.stop)
            self._latest = latest._replace(text=text, tokens=range(start, max(start, tokens.stop)))
        elif text or (tokens and kind == "reasoning"):
            number = latest.number + 1 if latest else 0
            self._latest = Part(number, kind, text, tokens, name, self._new_call_id() if name else None)
        else:
            return None
        return self._latest

    def _new_call_id(self) -> str:
        self._calls += 1
        return f"chatcmpl-tool-{hashlib.sha256(ascii((self._identity, self._calls)).encode()).hexdigest()[:32]}"


def add_messages(output: RequestOutput, turn: Turn, tokenizer: Tokenizer, params: SamplingParams) -> None:
    """Gives each sample of a finished output its `message` and `token_parts`."""
    if not params.detokenize:
        return
    for sample in output.outputs:
        parts = ReplyParser(turn, tokenizer, params, output, sample.index).feed(sample)
        sample.message, sample.token_parts = as_message(parts), token_parts(parts)
        has_more_than_answer = turn.format.thinking or turn.format.answer_opening
        if constraint_of(params) and has_more_than_answer and "tool_calls" not in sample.message:
            sample.text = sample.message["content"]  # Callers count on the text to fit their constraint.


def _constraint_kind(params: SamplingParams) -> Constraint:
    if not (constraint := constraint_of(params)):
        return None
    return "json" if constraint.is_json else "other"


def _joined(parts: Iterable[Part]) -> list[Part]:
    joined = []
    for _, group in itertools.groupby(parts, key=lambda part: part.number):
        pieces = list(group)
        tokens = range(pieces[0].tokens.start, pieces[-1].tokens.stop)
        joined.append(pieces[0]._replace(text="".join(piece.text for piece in pieces), tokens=tokens))
    return joined


def text_of(parts: Iterable[Part], kind: Kind) -> str:
    return "".join(part.text for part in parts if part.kind == kind)


def reasoning_tokens(parts: Iterable[Part]) -> int:
    return sum(len(part.tokens) for part in parts if part.kind == "reasoning")


def token_parts(parts: Iterable[Part]) -> list[JsonObject]:
    return [{"type": part.kind, "start": part.tokens.start, "end": part.tokens.stop} for part in parts]


def as_tool_call(part: Part) -> JsonObject:
    return {"id": part.call_id, "type": "function", "function": {"name": part.name, "arguments": part.text}}


def as_message(parts: list[Part]) -> JsonObject:
    """In OpenAI's form, which a conversation takes back."""
    calls = [as_tool_call(part) for part in parts if part.kind == "tool_call"]
    message: JsonObject = {"role": "assistant", "content": text_of(parts, "content") or (None if calls else "")}
    if reasoning := text_of(parts, "reasoning"):
        message["reasoning"] = reasoning
    if calls:
        message["tool_calls"] = calls
    return message
