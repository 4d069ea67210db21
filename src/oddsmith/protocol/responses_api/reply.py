"""From outputs to a response and its events. A whole response is the one that a stream's last event holds."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import orjson

from oddsmith.base.json_data import JsonObject, json_safe
from oddsmith.errors import GenerationError
from oddsmith.outputs import CompletionOutput, RequestOutput
from oddsmith.protocol.logprobs import LogprobWriter
from oddsmith.protocol.replies import Reply, ReplyContext
from oddsmith.protocol.responses_api.request import ResponsesRequest
from oddsmith.text.replies.parser import Part, ReplyParser, reasoning_tokens, token_parts

_ID_PREFIXES = {"reasoning": "rs", "content": "msg", "tool_call": "fc"}
_EVENT_STEMS = {"reasoning": "reasoning_text", "content": "output_text", "tool_call": "function_call_arguments"}


def usage(prompts: Sequence[RequestOutput], output_tokens: int = 0, reasoning_tokens: int = 0) -> JsonObject:
    input_tokens = sum(len(prompt.prompt_token_ids) for prompt in prompts)
    cached_tokens = sum(prompt.num_cached_tokens for prompt in prompts)
    return {
        "input_tokens": input_tokens,
        "input_tokens_details": {"cached_tokens": cached_tokens, "cache_write_tokens": 0},
        "output_tokens": output_tokens,
        "output_tokens_details": {"reasoning_tokens": reasoning_tokens},
        "total_tokens": input_tokens + output_tokens,
    }


def _echoed(request: ResponsesRequest) -> JsonObject:
    """The settings that a response gives back. orjson cannot write all that they may hold, such as 10**30."""
    fields = {
        "instructions",
        "max_output_tokens",
        "metadata",
        "reasoning",
        "text",
        "tool_choice",
        "tools",
        "top_logprobs",
    }
    given = request.model_dump(include=fields, by_alias=True, exclude_none=True, mode="json")
    return {name: orjson.Fragment(json.dumps(value)) for name, value in given.items()}


@dataclass
class _Item:
    """One part of the reply, as it grows."""

    id: str
    index: int
    first: Part
    tokens_end: int
    texts: list[str] = field(default_factory=list)
    logprobs: list[object] = field(default_factory=list)
    status: str = "in_progress"

    @property
    def place(self) -> JsonObject:
        place = {"item_id": self.id, "output_index": self.index}
        return place if self.first.kind == "tool_call" else place | {"content_index": 0}

    def content_part(self) -> JsonObject:
        if self.first.kind == "reasoning":
            return {"type": "reasoning_text", "text": "".join(self.texts)}
        return {"type": "output_text", "text": "".join(self.texts), "annotations": [], "logprobs": self.logprobs[:]}

    def as_json(self) -> JsonObject:
        part, common = self.first, {"id": self.id, "status": self.status}
        if part.kind == "tool_call":
            call = {"call_id": part.call_id, "name": part.name, "arguments": "".join(self.texts)}
            return {"type": "function_call", **common, **call}
        content = [self.content_part()] if self.texts else []
        if part.kind == "reasoning":
            return {"type": "reasoning", **common, "summary": [], "content": content}
        return {"type": "message", **common, "role": "assistant", "content": content}


class ResponsesReply(Reply):
    names_events = True

    def __init__(self, request: ResponsesRequest, context: ReplyContext) -> None:
        self._request, self._context, self._echoed = request, context, _echoed(request)
        self._writer = LogprobWriter(context.tokenizer.token_bytes, context.tokens_as_ids)
        self._parser: ReplyParser | None = None
        self._items: list[_Item] = []
        self._token_ids: list[int] = []
        self._logprobs: list[object] = []
        self._masks: list[list[int]] = []
        self._ending: JsonObject = {}
        self._events = 0

    def whole(self, outputs: Sequence[RequestOutput]) -> JsonObject:
        (output,) = outputs
        list(self.chunks(0, output))
        return self._response()

    def first_chunks(self) -> Iterator[JsonObject]:
        yield self._event("created", response=self._response())
        yield self._event("in_progress", response=self._response())

    def chunks(self, prompt_index: int, output: RequestOutput) -> Iterator[JsonObject]:
        if output.error:
            raise GenerationError(output.error)
        self._parser = parser = self._parser or self._context.parser(output, 0)
        for new in output.outputs:
            self._token_ids += new.token_ids
            if new.logprobs is not None:
                self._logprobs += self._writer.for_chat(new.logprobs)["content"]
            if new.sampling_mask is not None:
                self._masks += new.sampling_mask.token_ids
            for part in parser.feed(new):
                if part.kind != "reasoning" or self._request.include_reasoning is not False:
                    yield from self._grow(part)
            if new.finished():
                self._ending = self._ending_of(output, new, parser.parts)
                yield from self._close(self._last_status())

    def last_chunks(self) -> Iterator[JsonObject]:
        yield self._event(self._ending["status"], response=self._response())

    def failure_chunks(self, error: JsonObject) -> Iterator[JsonObject]:
        detail = error["error"]
        code = "invalid_prompt" if detail["code"] < 500 else "server_error"
        self._ending = {"status": "failed", "error": {"code": code, "message": detail["message"]}}
        yield from self._close("incomplete")
        yield from self.last_chunks()

    def _event(self, name: str, /, **fields: object) -> JsonObject:
        self._events += 1
        return {"type": f"response.{name}", "sequence_number": self._events - 1, **fields}

    def _grow(self, part: Part) -> Iterator[JsonObject]:
        if not self._items or self._items[-1].first.number != part.number:
            if not part.text:
                return
            yield from self._close("completed")
            yield from self._open(part)
        item = self._items[-1]
        logprobs = self._logprobs[item.tokens_end : part.tokens.stop] if part.kind == "content" else []
        item.texts.append(part.text)
        item.logprobs += logprobs
        item.tokens_end = max(item.tokens_end, part.tokens.stop)
        if part.text or logprobs:
            fields = {"logprobs": logprobs} if part.kind == "content" else {}
            yield self._event(f"{_EVENT_STEMS[part.kind]}.delta", **item.place, delta=part.text, **fields)

    def _open(self, part: Part) -> Iterator[JsonObject]:
        index = len(self._items)
        item = _Item(
            f"{_ID_PREFIXES[part.kind]}_{self._context.envelope['id']}_{index}", index, part, part.tokens.start
        )
        self._items.append(item)
        yield self._event("output_item.added", output_index=index, item=item.as_json())
        if part.kind != "tool_call":
            yield self._event("content_part.added", **item.place, part=item.content_part())

    def _close(self, status: str) -> Iterator[JsonObject]:
        if not self._items or self._items[-1].status != "in_progress":
            return
        item = self._items[-1]
        item.status, kind, text = status, item.first.kind, "".join(item.texts)
        done = f"{_EVENT_STEMS[kind]}.done"
        if kind == "tool_call":
            yield self._event(done, **item.place, name=item.first.name, arguments=text)
        else:
            fields = {"logprobs": item.logprobs} if kind == "content" else {}
            yield self._event(done, **item.place, text=text, **fields)
            yield self._event("content_part.done", **item.place, part=item.content_part())
        yield self._event("output_item.done", output_index=item.index, item=item.as_json())

    def _last_status(self) -> str:
        """A call is given only when it is whole, unless it is the one that tool_choice names."""
        is_call = bool(self._items) and self._items[-1].first.kind == "tool_call"
        is_whole = is_call and not self._context.turn.tools.is_named
        return "completed" if is_whole else str(self._ending["status"])

    def _ending_of(self, output: RequestOutput, last: CompletionOutput, parts: list[Part]) -> JsonObject:
        ending: JsonObject = {"status": "completed"}
        if last.finish_reason != "stop":  # OpenAI has no reason for a request that a pause has aborted.
            reason = "max_output_tokens" if last.finish_reason == "length" else None
            ending = {"status": "incomplete", "incomplete_details": {"reason": reason}}
        ending["usage"] = usage([output], len(self._token_ids), reasoning_tokens(parts))
        ending |= {"seed": output.seed, "stop_reason": last.stop_reason}
        if self._masks:
            ending["sampling_mask"] = self._masks
        if self._request.return_token_ids:
            ending |= {"prompt_token_ids": output.prompt_token_ids, "token_ids": self._token_ids}
        if last.logprobs is not None:
            ending["logprobs"] = self._logprobs
        if self._request.return_token_ids or last.logprobs is not None:
            ending["token_parts"] = token_parts(parts)
        totals = {"cumulative_logprob": last.cumulative_logprob, "score": last.score}
        return ending | {name: json_safe(value) for name, value in totals.items() if value is not None}

    def _response(self) -> JsonObject:
        request, params, envelope = self._request, self._context.params, self._context.envelope
        return {
            "id": f"resp_{envelope['id']}",
            "object": "response",
            "created_at": envelope["created"],
            "model": envelope["model"],
            "system_fingerprint": envelope["system_fingerprint"],
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [item.as_json() for item in self._items],
            "usage": None,
            "instructions": None,
            "max_output_tokens": None,
            "metadata": {},
            "parallel_tool_calls": request.parallel_tool_calls is not False,
            "previous_response_id": None,
            "store": False,
            "temperature": params.temperature,
            "top_p": params.top_p,
            "top_logprobs": 0,
            "tools": [],
            "tool_choice": "auto",
            "text": {"format": {"type": "text"}},
            "reasoning": None,
            **self._echoed,
            **self._ending,
        }
