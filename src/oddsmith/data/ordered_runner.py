"""Keeps one engine full from any number of threads, and answers each thread in order, in bounded memory."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from oddsmith.decoding.request import Request
from oddsmith.frontend.local import LocalEngine
from oddsmith.outputs import RequestOutput

_Label = TypeVar("_Label")
# The most that may be held by items that are running, or done and waiting behind a slow one.
_HELD_BYTES, _HELD_ITEMS = 256 << 20, 2048


@dataclass(eq=False)
class _Item(Generic[_Label]):
    label: _Label
    requests: dict[str, Request]
    outputs: dict[str, RequestOutput] = field(default_factory=dict)

    @property
    def done(self) -> bool:
        return len(self.outputs) == len(self.requests)

    @property
    def size(self) -> int:
        return sum(request.result_bytes for request in self.requests.values())


class OrderedRunner(Generic[_Label]):
    def __init__(self, engine: LocalEngine, max_pending: int | None = None) -> None:
        self._stream = engine.stream()
        self._max_pending = max_pending or math.ceil(1.1 * engine.config.args.max_num_seqs)
        self._owners: dict[str, _Item[_Label]] = {}
        self._held_bytes = 0
        # All state is changed on this thread. Its queue is fair, where a lock would go back to whoever just held it.
        self._thread = ThreadPoolExecutor(1, "oddsmith-engine")

    def run(self, items: Iterable[tuple[_Label, list[Request]]]) -> Iterator[tuple[_Label, list[RequestOutput]]]:
        """Each item is a label and its FINAL_ONLY requests, of which there may be none."""
        source = (_Item(label, {str(request.id): request for request in requests}) for label, requests in items)
        window = deque[_Item[_Label]]()
        try:
            while (new := self._as_many_as_fit(source, len(window))) or window:
                window += new
                self._thread.submit(self._advance, new, window[0]).result()
                while window and window[0].done:
                    item = window.popleft()
                    self._thread.submit(self._forget, item)
                    yield item.label, [item.outputs[name] for name in item.requests]
        finally:
            for item in window:
                self._thread.submit(self._forget, item)

    def _as_many_as_fit(self, source: Iterator[_Item[_Label]], held: int) -> list[_Item[_Label]]:
        """A thread that holds nothing may always take one, so none can be starved."""
        new: list[_Item[_Label]] = []
        requests, size = len(self._owners), self._held_bytes
        while not held or (held < _HELD_ITEMS and requests < self._max_pending and size < _HELD_BYTES):
            if (item := next(source, None)) is None:
                break
            new.append(item)
            held, requests, size = held + 1, requests + len(item.requests), size + item.size
        return new

    def _advance(self, new: list[_Item[_Label]], awaited: _Item[_Label]) -> None:
        for item in new:
            self._held_bytes += item.size
            self._owners |= dict.fromkeys(item.requests, item)
            self._stream.add(item.requests)
        if not awaited.done:
            for output in self._stream.advance():
                self._owners.pop(output.request_id).outputs[output.request_id] = output

    def _forget(self, item: _Item[_Label]) -> None:
        self._held_bytes -= item.size
        if unfinished := [name for name in item.requests if self._owners.pop(name, None)]:
            self._stream.abort(unfinished)
