"""One caller's requests on a driver in this process."""

from collections.abc import Callable, Iterable, Iterator

from oddsmith.decoding.request import Request
from oddsmith.engine.accumulator import Accumulator
from oddsmith.engine.driver import Driver
from oddsmith.outputs import RequestOutput


class Stream:
    """Several may share a driver. Each sees only its own outputs, whichever of them took the step."""

    def __init__(self, driver: Driver, token_bytes: Callable[[int], bytes]) -> None:
        self._driver, self._token_bytes = driver, token_bytes
        self._open: dict[str, Accumulator] = {}
        self._readable: dict[str, Accumulator] = {}

    def __len__(self) -> int:
        """How many requests have not had their last output."""
        return len(self._open)

    def __contains__(self, name: str) -> bool:
        return name in self._open

    def add(self, requests: dict[str, Request], arrival_time: float | None = None) -> None:
        """Each name becomes the `request_id` of its outputs."""
        accumulators = [
            Accumulator(request, name, self._token_bytes, self._note_readable, arrival_time)
            for name, request in requests.items()
        ]
        self._open |= zip(requests, accumulators, strict=True)
        self._driver.submit(accumulators)

    def abort(self, names: Iterable[str]) -> None:
        """There is no further output. A name that is not open is passed over."""
        aborted = [accumulator for name in names if (accumulator := self._open.pop(name, None))]
        self._driver.abort(aborted)
        for accumulator in aborted:
            self._readable.pop(accumulator.name, None)

    def advance(self) -> list[RequestOutput]:
        """The outputs that are due, after one step if there were none."""
        if not self._readable:
            self._driver.step()
        outputs = [accumulator.read() for accumulator in self._readable.values() if accumulator.readable]
        for name, accumulator in self._readable.items():
            if accumulator.finished:
                self._open.pop(name, None)
        self._readable = {}
        return outputs

    def __iter__(self) -> Iterator[RequestOutput]:
        """Until every request has finished. More may be added meanwhile."""
        while self._open:
            yield from self.advance()

    def close(self) -> None:
        self.abort(list(self._open))

    def _note_readable(self, accumulator: Accumulator) -> None:
        self._readable[accumulator.name] = accumulator
