"""From outputs to response bodies. A whole response is built as a stream's one and only delta would be."""

import time
import uuid
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence

from oddsmith.base.json_data import JsonObject, json_safe
from oddsmith.errors import GenerationError
from oddsmith.outputs import CompletionOutput, RequestOutput
from oddsmith.protocol.logprobs import LogprobWriter, as_base64, prompt_fields
from oddsmith.protocol.requests import ChatRequest, GenerationRequest, Tool
from oddsmith.protocol.tools import callable_functions, must_call
from oddsmith.text.messages import message_text
from oddsmith.text.tokenizer import Tokenizer
from oddsmith.text.tools import ToolCallParser


def usage(prompt_tokens: int, completion_tokens: int, cached_tokens: int) -> JsonObject:
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": cached_tokens},
    }


def envelope(fingerprint: str, id: str, model: str) -> JsonObject:
    return {"id": id, "created": int(time.time()), "model": model, "system_fingerprint": fingerprint}


class Reply(ABC):
    """The response to one request. `envelope` has its id, time, model and fingerprint."""

    whole_object: str
    chunk_object: str

    def __init__(
        self, request: GenerationRequest, envelope: JsonObject, tokenizer: Tokenizer, tokens_as_ids: bool
    ) -> None:
        self._options, self._envelope, self._tokenizer = request, envelope, tokenizer
        self._samples: int = request.sampling.get("n", 1)
        self._compact = request.logprobs_format == "base64"
        as_ids = tokens_as_ids if request.return_tokens_as_token_ids is None else request.return_tokens_as_token_ids
        self._writers: dict[int, LogprobWriter] = defaultdict(lambda: LogprobWriter(tokenizer.token_bytes, as_ids))
        self._prompts: dict[int, RequestOutput] = {}
        """The first output for each prompt, which has its scores."""
        self._generated: dict[int, int] = {}
        """How many tokens each choice has had."""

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

    def _usage(self, prompts: Sequence[RequestOutput], generated: int) -> JsonObject:
        return usage(
            sum(len(p.prompt_token_ids) for p in prompts), generated, sum(p.num_cached_tokens for p in prompts)
        )

    def _total_usage(self) -> JsonObject:
        return self._usage(list(self._prompts.values()), sum(self._generated.values()))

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
                    chunk["usage"] = self._usage([output], self._generated[one["index"]] if one is choice else 0)
                yield chunk | self._top_level() if top_level_due else chunk
                top_level_due = False

    def last_chunks(self) -> Iterator[JsonObject]:
        if self._options.stream_options and self._options.stream_options.include_usage:
            yield {**self._envelope, "object": self.chunk_object, "choices": [], "usage": self._total_usage()}


class CompletionReply(Reply):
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


class ChatReply(Reply):
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def __init__(self, request: ChatRequest, envelope: JsonObject, tokenizer: Tokenizer, tokens_as_ids: bool) -> None:
        super().__init__(request, envelope, tokenizer, tokens_as_ids)
        self._request, self._opened = request, 0
        names = list(callable_functions(request))
        self._parsers: dict[int, ToolCallParser] | None = defaultdict(lambda: ToolCallParser(names)) if names else None
        self._calls: dict[int, int] = defaultdict(int)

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
        content, calls = self._content_and_calls(index, new, is_first)
        if is_first and request.echo and request.messages[-1]["role"] == "assistant":
            content = message_text(request.messages[-1]) + content
        if self._calls[index] and new.finish_reason == "stop":
            fields["finish_reason"] = "tool_calls"
        if request.logprobs and new.logprobs is not None and not self._compact:
            fields["logprobs"] = self._writers[index].for_chat(new.logprobs)
        if request.stream:
            delta: JsonObject = {"content": content} if content or not calls else {}
            if calls:
                delta["tool_calls"] = calls
            return {**fields, "delta": delta}
        message: JsonObject = {"role": "assistant", "content": content or (None if calls else ""), "refusal": None}
        if calls:
            message["tool_calls"] = [{key: value for key, value in call.items() if key != "index"} for call in calls]
        return {**fields, "message": message}

    def _content_and_calls(self, index: int, new: CompletionOutput, is_first: bool) -> tuple[str, list[JsonObject]]:
        def call(number: int, name: str, arguments: str) -> JsonObject:
            function = {"name": name, "arguments": arguments}
            return {
                "index": number,
                "id": f"chatcmpl-tool-{uuid.uuid4().hex}",
                "type": "function",
                "function": function,
            }

        choice = self._request.tool_choice
        if isinstance(choice, Tool):  # All of the text is its arguments.
            if is_first:
                return "", [call(0, choice.function.name, new.text)]
            return "", [{"index": 0, "function": {"arguments": new.text}}]
        if self._parsers is None:
            return new.text, []
        content, parsed = self._parsers[index].feed(new.text, last=new.finished())
        before = self._calls[index]
        if self._request.parallel_tool_calls is False:
            parsed = parsed[: 1 - before]
        self._calls[index] += len(parsed)
        if must_call(self._request) and self._calls[index]:
            content = ""  # It can only be a further call, cut off by max_tokens.
        return content, [call(before + i, *one) for i, one in enumerate(parsed)]


def reply_to(request: GenerationRequest, about: JsonObject, tokenizer: Tokenizer, tokens_as_ids: bool) -> Reply:
    """`about` is an envelope, whose id gets the route's prefix. Its fingerprint may change until the first output."""
    if isinstance(request, ChatRequest):
        about["id"] = f"chatcmpl-{about['id']}"
        return ChatReply(request, about, tokenizer, tokens_as_ids)
    about["id"] = f"cmpl-{about['id']}"
    return CompletionReply(request, about, tokenizer, tokens_as_ids)
