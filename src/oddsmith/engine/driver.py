"""The one driver of a core, whether that runs in this process or in another."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Protocol

from oddsmith.decoding.request import Request
from oddsmith.engine.accumulator import Accumulator
from oddsmith.engine.deltas import Delta
from oddsmith.outputs import EngineStats


class Core(Protocol):
    def submit(self, requests: list[Request]) -> None: ...

    def abort(self, request_ids: list[int]) -> None: ...

    def step(self) -> list[Delta]: ...

    def stats(self) -> EngineStats: ...


class Driver:
    """Hands each delta to its request's accumulator. For one thread at a time.

    Results repeat, so a core never needs repair: a new one is given the open requests again.
    """

    def __init__(self, new_core: Callable[[], Core], weight_version: Callable[[], int] = lambda: 0) -> None:
        self._new_core, self._core, self._weight_version = new_core, new_core(), weight_version
        self._interrupted = False
        self.open: dict[int, Accumulator] = {}
        """By request id, oldest first."""
        self.stats = self._core.stats()
        """As of the last change, so that reading them disturbs nothing."""

    def submit(self, accumulators: list[Accumulator]) -> None:
        with self._changing():
            for accumulator in accumulators:
                accumulator.weight_version = self._weight_version()
            self.open |= {accumulator.request.id: accumulator for accumulator in accumulators}
            self._core.submit([accumulator.request for accumulator in accumulators])

    def abort(self, accumulators: Iterable[Accumulator]) -> None:
        """Those that are not open are passed over."""
        with self._changing():
            self._withdraw([accumulator.request.id for accumulator in accumulators])

    def step(self) -> None:
        with self._changing():
            for delta in self._core.step():
                if accumulator := self.open.get(delta.request_id):
                    accumulator.record(delta)
                    if delta.finished:
                        del self.open[delta.request_id]
                    elif accumulator.finished:  # Its replay diverged.
                        self._withdraw([delta.request_id])

    def restart(self) -> None:
        """Goes on with a new core, and so with an empty cache."""
        self._interrupted = True
        for accumulator in self.open.values():
            accumulator.announce()
        self.open = {id: accumulator for id, accumulator in self.open.items() if not accumulator.finished}
        self._core = self._new_core()
        self._core.submit([accumulator.request for accumulator in self.open.values()])
        self.stats, self._interrupted = self._core.stats(), False

    @contextmanager
    def between_cores(self) -> Iterator[None]:
        """For a change after which the core is of no use, whether or not it succeeds."""
        self._interrupted = True
        try:
            yield
        finally:
            self.restart()

    def _withdraw(self, ids: list[int]) -> None:
        if ids := [id for id in ids if self.open.pop(id, None)]:
            self._core.abort(ids)

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """Ctrl-C can strike between any two lines. If it left a change half made, the next one starts afresh."""
        if self._interrupted:
            self.restart()
        self._interrupted = True
        yield
        self.stats, self._interrupted = self._core.stats(), False
