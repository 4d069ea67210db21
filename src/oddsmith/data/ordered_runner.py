"""Keeps one engine full from any number of streams, and answers each stream in order, in bounded memory."""

import itertools
import math
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

from oddsmith.decoding.continuation import RequestSpec
from oddsmith.llm_engine import LLMEngine
from oddsmith.outputs import RequestOutput
from oddsmith.sampling_params import RequestOutputKind

_Label = TypeVar("_Label")
# The most that may be held by items that are running, or done and waiting behind a slow one.
_HELD_BYTES, _HELD_ITEMS = 256 << 20, 2048


@dataclass(eq=False)
class _Item:
    label: Any
    specs: list[RequestSpec]
    outputs: dict[str, RequestOutput | None] = field(default_factory=dict)

    @property
    def done(self) -> bool:
        return len(self.outputs) == len(self.specs) and all(self.outputs.values())

    @property
    def size(self) -> int:
        return sum(spec.result_bytes for spec in self.specs)


class OrderedRunner:
    def __init__(self, engine: LLMEngine, max_pending: int | None = None) -> None:
        self._engine = engine
        self._max_pending = max_pending or math.ceil(1.1 * engine._setup.args.max_num_seqs)
        self._ids = map(str, itertools.count())
        self._owners: dict[str, _Item] = {}
        self._held_bytes = 0
        # All state is changed on this thread. Its queue is fair, where a lock would go back to whoever just held it.
        self._thread = ThreadPoolExecutor(1, "oddsmith-engine")

    def run(self, items: Iterable[tuple[_Label, list[RequestSpec]]]) -> Iterator[tuple[_Label, list[RequestOutput]]]:
        """Each item is a label and its requests, of which there may be none."""
        source, window = itertools.starmap(_Item, items), deque[_Item]()
        try:
            while (new := self._as_many_as_fit(source, len(window))) or window:
                window += new
                self._thread.submit(self._advance, new, window[0]).result()
                while window and window[0].done:
                    item = window.popleft()
                    self._thread.submit(self._forget, item)
                    yield item.label, [output for output in item.outputs.values() if output]
        finally:
            for item in window:
                self._thread.submit(self._forget, item)

    def _as_many_as_fit(self, source: Iterator[_Item], held: int) -> list[_Item]:
        """A stream that holds nothing may always take one, so none can be starved."""
        new: list[_Item] = []
        requests, size = len(self._owners), self._held_bytes
        while not held or (held < _HELD_ITEMS and requests < self._max_pending and size < _HELD_BYTES):
            if (item := next(source, None)) is None:
                break
            new.append(item)
            held, requests, size = held + 1, requests + len(item.specs), size + item.size
        return new

    def _advance(self, new: list[_Item], awaited: _Item) -> None:
        self._held_bytes += sum(item.size for item in new)
        for item in new:
            for spec, request_id in zip(item.specs, self._ids, strict=False):
                spec.params.output_kind = RequestOutputKind.FINAL_ONLY
                item.outputs[request_id], self._owners[request_id] = None, item
                self._engine._submit(request_id, spec)
        for output in () if awaited.done else self._engine.step():
            self._owners.pop(output.request_id).outputs[output.request_id] = output

    def _forget(self, item: _Item) -> None:
        self._held_bytes -= item.size
        self._engine.abort_request([id for id in item.outputs if self._owners.pop(id, None)])
