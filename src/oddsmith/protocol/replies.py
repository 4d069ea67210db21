"""From outputs to response bodies. A whole response is built as a stream's one and only delta would be."""

import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from oddsmith.base.json_data import JsonObject, json_safe
from oddsmith.errors import GenerationError
from oddsmith.frontend.chat import ChatPrompt
from oddsmith.outputs import CompletionOutput, RequestOutput
from oddsmith.protocol.logprobs import LogprobWriter, as_base64, prompt_fields
from oddsmith.protocol.requests import ChatRequest, GenerationRequest
from oddsmith.sampling_params import SamplingParams
from oddsmith.text.messages import message_text
from oddsmith.text.replies.parser import (
    Part,
    ReplyParser,
    as_message,
    as_tool_call,
    reasoning_tokens,
    text_of,
    token_parts,
)
from oddsmith.text.replies.turn import Turn
from oddsmith.text.tokenizer import Tokenizer


def usage(prompts: Sequence[RequestOutput], completion_tokens: int = 0) -> JsonObject:
    prompt_tokens = sum(len(prompt.prompt_token_ids) for prompt in prompts)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": sum(prompt.num_cached_tokens for prompt in prompts)},
    }


def envelope(fingerprint: str, id: str, model: str) -> JsonObject:
    return {"id": id, "created": int(time.time()), "model": model, "system_fingerprint": fingerprint}


class ReplyContext(NamedTuple):
    envelope: JsonObject
    """The response's id, time, model and fingerprint, which may change until the first output."""
    tokenizer: Tokenizer
    tokens_as_ids: bool
    params: SamplingParams
    prompt: object

    @property
    def turn(self) -> Turn:
        assert isinstance(self.prompt, ChatPrompt)
        return self.prompt.turn

    def parser(self, output: RequestOutput, index: int) -> ReplyParser:
        return ReplyParser(self.turn, self.tokenizer, self.params, output, index)


class WholeReply(ABC):
    """Writes the response to one request."""

    @abstractmethod
    def whole(self, outputs: Sequence[RequestOutput]) -> JsonObject: ...


class Reply(WholeReply):
    """It can also write it as the chunks of a stream."""

    names_events = False
    """Whether each chunk is an event with the name of its `type`. If not, the stream ends with [DONE]."""

    def first_chunks(self) -> Iterator[JsonObject]:
        return iter(())

    @abstractmethod
    def chunks(self, prompt_index: int, output: RequestOutput) -> Iterator[JsonObject]: ...

    @abstractmethod
    def last_chunks(self) -> Iterator[JsonObject]: ...

    def failure_chunks(self, error: JsonObject) -> Iterator[JsonObject]:
        """In place of the last chunks. `error` has OpenAI's error shape."""
        yield error


class _ChoicesReply(Reply):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, request: GenerationRequest, context: ReplyContext) -> None:
        tokenizer, as_ids = context.tokenizer, context.tokens_as_ids
        self._options, self._context, self._tokenizer = request, context, tokenizer
        self._samples: int = request.sampling.get("n", 1)
        self._compact = request.logprobs_format == "base64"
        self._writers: dict[int, LogprobWriter] = defaultdict(lambda: LogprobWriter(tokenizer.token_bytes, as_ids))
        self._prompts: dict[int, RequestOutput] = {}
        """The first output for each prompt, which has its scores."""
        self._generated: dict[int, int] = {}
        """How many tokens each choice has had."""

    @property
    def _envelope(self) -> JsonObject:
        return self._context.envelope | {"id": f"{self.id_prefix}-{self._context.envelope['id']}"}

    @abstractmethod
    def _choice(self, index: int, prompt: RequestOutput, new: CompletionOutput, is_first: bool) -> JsonObject:
        """The fields in which the two routes differ."""

    def _opening(self, index: int) -> Iterator[JsonObject]:
        """Chunks that must come before a choice's first."""
        return iter(())

    def _top_level(self) -> JsonObject:
        return {}

    def _about_prompt(self, prompt: RequestOutput) -> JsonObject:
        fields: JsonObject = {"seed": prompt.seed, "prompt_logprobs": None}
        fields["prompt_token_ids"] = prompt.prompt_token_ids if self._options.return_token_ids else None
        if (scores := prompt.prompt_logprobs) is not None:
            fields |= {"prompt_logprobs_arrays": as_base64(scores)} if self._compact else prompt_fields(scores)
        return fields

    def _choices(self, prompt_index: int, output: RequestOutput) -> Iterator[JsonObject]:
        if output.error:
            raise GenerationError(output.error)
        prompt = self._prompts.setdefault(prompt_index, output)
        for new in output.outputs:
            index = prompt_index * self._samples + new.index
            is_first = index not in self._generated
            self._generated[index] = self._generated.get(index, 0) + len(new.token_ids)
            choice: JsonObject = {
                "index": index,
                "logprobs": None,
                "finish_reason": new.finish_reason,
                "stop_reason": new.stop_reason,
            }
            choice["token_ids"] = new.token_ids if self._options.return_token_ids else None
            if new.finish_reason:
                totals = {"cumulative_logprob": new.cumulative_logprob, "score": new.score}
                choice |= {name: json_safe(value) for name, value in totals.items() if value is not None}
            if new.sampling_mask is not None:
                choice["sampling_mask"] = new.sampling_mask.token_ids
            if self._compact and new.logprobs is not None:
                choice["logprobs_arrays"] = as_base64(new.logprobs)
            yield choice | self._choice(index, prompt, new, is_first)

    def _total_usage(self) -> JsonObject:
        return usage(list(self._prompts.values()), sum(self._generated.values()))

    def whole(self, outputs: Sequence[RequestOutput]) -> JsonObject:
        choices = [choice for index, output in enumerate(outputs) for choice in self._choices(index, output)]
        body = {**self._envelope, "object": self.whole_object, "choices": choices, "usage": self._total_usage()}
        return body | self._top_level()

    def chunks(self, prompt_index: int, output: RequestOutput) -> Iterator[JsonObject]:
        options, top_level_due = self._options.stream_options, not self._prompts
        for choice in self._choices(prompt_index, output):
            for one in (*self._opening(choice["index"]), choice):
                chunk = {**self._envelope, "object": self.chunk_object, "choices": [one]}
                if options and options.include_usage and options.continuous_usage_stats:
                    chunk["usage"] = usage([output], self._generated[one["index"]] if one is choice else 0)
                yield chunk | self._top_level() if top_level_due else chunk
                top_level_due = False

    def last_chunks(self) -> Iterator[JsonObject]:
        if self._options.stream_options and self._options.stream_options.include_usage:
            yield {**self._envelope, "object": self.chunk_object, "choices": [], "usage": self._total_usage()}


class CompletionReply(_ChoicesReply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def _choice(self, index: int, prompt: RequestOutput, new: CompletionOutput, is_first: bool) -> JsonObject:
        fields: JsonObject = {"text": new.text, **(self._about_prompt(prompt) if is_first else {})}
        echoes = is_first and self._options.echo
        if echoes and not self._options.return_token_ids:
            as_sent = prompt.prompt is not None and "truncate_prompt_tokens" not in self._options.sampling
            ids = prompt.prompt_token_ids + (prompt.healed_token_ids or [])
            fields["text"] = f"{prompt.prompt if as_sent else self._tokenizer.decode(ids)}{new.text}"
        if new.logprobs is not None and not self._compact:
            if is_first and not echoes:
                self._writers[index].leave_out(prompt.healed_token_ids or [])
            scores = [prompt.prompt_logprobs] if echoes and prompt.prompt_logprobs is not None else []
            fields["logprobs"] = self._writers[index].for_completion(*scores, new.logprobs)
        return fields


class ChatReply(_ChoicesReply):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, request: ChatRequest, context: ReplyContext) -> None:
        super().__init__(request, context)
        self._request, self._opened = request, 0
        self._parsers: dict[int, ReplyParser] = {}
        self._call_indexes: dict[int, dict[int, int]] = defaultdict(dict)
        """For each choice, the place of each call among its calls, by the part's number."""

    def _total_usage(self) -> JsonObject:
        thinking = sum(reasoning_tokens(parser.parts) for parser in self._parsers.values())
        return super()._total_usage() | {"completion_tokens_details": {"reasoning_tokens": thinking}}

    def _top_level(self) -> JsonObject:
        return self._about_prompt(self._prompts[0])

    def _opening(self, index: int) -> Iterator[JsonObject]:
        """Clients need choices to appear in order, each with its role alone."""
        start, self._opened = self._opened, max(self._opened, index + 1)
        for opened in range(start, self._opened):
            yield {
                "index": opened,
                "delta": {"role": "assistant", "content": ""},
                "logprobs": None,
                "finish_reason": None,
            }

    def _choice(self, index: int, prompt: RequestOutput, new: CompletionOutput, is_first: bool) -> JsonObject:
        request, fields = self._request, JsonObject()
        if is_first:
            self._parsers[index] = self._context.parser(prompt, index)
        parser = self._parsers[index]
        parts = [
            part for part in parser.feed(new) if part.kind != "reasoning" or request.include_reasoning is not False
        ]
        if is_first and request.echo and request.messages[-1]["role"] == "assistant":
            parts.insert(0, Part(-1, "content", message_text(request.messages[-1]), range(0)))
        has_calls = any(part.kind == "tool_call" for part in parser.parts)
        if has_calls and new.finish_reason == "stop" and not self._context.turn.tools.is_named:
            fields["finish_reason"] = "tool_calls"
        if request.logprobs and new.logprobs is not None and not self._compact:
            fields["logprobs"] = self._writers[index].for_chat(new.logprobs)
        if new.finished() and (request.logprobs or request.return_token_ids):
            fields["token_parts"] = token_parts(parser.parts)
        if request.stream:
            return {**fields, "delta": self._delta(parts, self._call_indexes[index])}
        return {**fields, "message": as_message(parts) | {"refusal": None}}

    def _delta(self, parts: list[Part], call_indexes: dict[int, int]) -> JsonObject:
        calls = []
        for part in (part for part in parts if part.kind == "tool_call"):
            call = {"function": {"arguments": part.text}} if part.number in call_indexes else as_tool_call(part)
            calls.append({"index": call_indexes.setdefault(part.number, len(call_indexes)), **call})
        delta = {"reasoning": text_of(parts, "reasoning"), "content": text_of(parts, "content"), "tool_calls": calls}
        return {name: value for name, value in delta.items() if value} or {"content": ""}
