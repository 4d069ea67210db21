"""An engine whose core runs in a child process, which has its own GIL and can be replaced."""

import asyncio
import pickle
import weakref
from collections.abc import AsyncGenerator, Container, Mapping, Sequence
from contextlib import suppress

from oddsmith.config import EngineArgs
from oddsmith.decoding.request import Request
from oddsmith.engine.accumulator import Accumulator
from oddsmith.engine.fingerprint import Fingerprint
from oddsmith.engine.startup import configure, control_compiler
from oddsmith.engine.supervisor import Supervisor
from oddsmith.errors import EngineDeadError
from oddsmith.frontend.control import Control
from oddsmith.frontend.frontend import Ask, Frontend
from oddsmith.outputs import RequestOutput


class _Reader:
    """Carries word of readable accumulators from the supervisor's thread to an event loop."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self.woken = asyncio.Event()
        self.readable: dict[Accumulator, None] = {}

    def note(self, accumulator: Accumulator) -> None:
        if not self.readable:
            with suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self.woken.set)
        self.readable[accumulator] = None


class RemoteEngine:
    """It is ready to work once it has been made."""

    def __init__(self, args: EngineArgs) -> None:
        self.config, self.tokenizer = configure(args)
        compiler = control_compiler(self.config, self.tokenizer)
        compiler.grammars.warm_up()
        self._frontend = Frontend(self.config, self.tokenizer, compiler)
        self._open: set[Accumulator] = set()
        self.adapters = self._frontend.adapters
        fingerprint = Fingerprint(self.config, self.tokenizer, self.adapters.default_adapter)
        self.supervisor = Supervisor(self.config, fingerprint)
        self.control = Control(self.config, self.supervisor)
        self.shutdown = weakref.finalize(self, self.control.close)

    @property
    def weight_version(self) -> int:
        return self.supervisor.version.weights.version

    @property
    def fingerprint(self) -> str:
        return self.supervisor.fingerprints[self.weight_version]

    def check_health(self) -> None:
        if not self.supervisor.healthy:
            raise EngineDeadError("The engine process is not running.")

    def admit(self, asks: Sequence[Ask], tokenization: Mapping[str, object] | None = None) -> list[Request]:
        """This can take long, so it belongs on a thread."""
        self.control.require_admitting()
        requests = self._frontend.admit(asks, tokenization)
        for params in {id(request.params): request.params for request in requests}.values():
            pickle.dumps(params)  # What cannot be sent is refused now.
        return requests

    async def run(
        self, requests: Sequence[Request], name: str, aborted: bool = False
    ) -> AsyncGenerator[tuple[int, RequestOutput], None]:
        """Yields each output with its request's index. Requests that are `aborted` already only say so."""
        supervisor, reader = self.supervisor, _Reader()
        accumulators = [Accumulator(request, name, self.tokenizer.token_bytes, reader.note) for request in requests]
        unfinished = {accumulator: index for index, accumulator in enumerate(accumulators)}
        try:
            with supervisor.lock:
                self._open.update(accumulators)
                if aborted:
                    supervisor.abort(accumulators)
                else:
                    supervisor.submit(accumulators)
            while unfinished:
                await reader.woken.wait()
                reader.woken.clear()
                with supervisor.lock:
                    outputs = {accumulator: accumulator.read() for accumulator in reader.readable}
                    reader.readable.clear()
                for accumulator, output in outputs.items():
                    index = unfinished.pop(accumulator) if output.finished else unfinished[accumulator]
                    yield index, output
        finally:
            with supervisor.lock:
                self._open.difference_update(accumulators)
                supervisor.abort(accumulators)

    def abort(self, names: Container[str]) -> None:
        with self.supervisor.lock:
            self.supervisor.abort([accumulator for accumulator in self._open if accumulator.name in names])
