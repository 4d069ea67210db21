"""An engine in this process: a frontend, and a driver on a core."""

import itertools
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing

from oddsmith.base.machine import RecycledMemory
from oddsmith.config import EngineArgs
from oddsmith.decoding.request import Request
from oddsmith.engine.core import EngineCore
from oddsmith.engine.driver import Driver
from oddsmith.engine.fingerprint import Fingerprint
from oddsmith.engine.loaded_model import LoadedModel
from oddsmith.engine.startup import configure, control_compiler
from oddsmith.engine.stream import Stream
from oddsmith.engine.weight_stores import MemoryStore
from oddsmith.engine.weight_updates import next_version
from oddsmith.errors import InvalidRequestError
from oddsmith.frontend.frontend import Ask, Frontend
from oddsmith.outputs import RequestOutput
from oddsmith.sampling_params import RequestOutputKind


class LocalEngine:
    """For one thread at a time."""

    def __init__(self, args: EngineArgs, longest: int | None = None) -> None:
        self.config, self.tokenizer = config, tokenizer = configure(args, longest)
        compiler = control_compiler(config, tokenizer)
        self.frontend = Frontend(config, tokenizer, compiler)
        self.adapters = self.frontend.adapters
        self._fingerprint = self._next_fingerprint = Fingerprint(config, tokenizer, self.adapters.default_adapter)
        self._model = model = LoadedModel(config, self._fingerprint.weights)
        self.driver = Driver(lambda: EngineCore(config, model, compiler), lambda: model.weights.version)
        self._update_memory = RecycledMemory()
        self._bulk_caller = self.frontend.new_caller()
        self._names = map(str, itertools.count())

    @property
    def fingerprint(self) -> Fingerprint:
        """Of the weights that are loaded, wherever Ctrl-C has struck an update."""
        is_loaded = self._next_fingerprint.weights is self._model.weights
        return self._next_fingerprint if is_loaded else self._fingerprint

    def update_weights(self, source: object) -> int:
        if self.driver.open:
            raise InvalidRequestError(
                "Requests are unfinished, and none may see two versions of the weights. Finish or abort them first."
            )
        self._fingerprint = self.fingerprint
        store = MemoryStore(self._update_memory, self.config.backend.num_threads)
        new = next_version(self.config, self._fingerprint, self._model.parameters, source, store)
        try:
            self._next_fingerprint = new
            with self.driver.between_cores():
                self._model.replace_weights(new.weights)
        finally:
            self._fingerprint = self._next_fingerprint = self.fingerprint  # The other's tensors are freed.
        return new.weights.version

    def stream(self) -> Stream:
        return Stream(self.driver, self.tokenizer.token_bytes)

    def admit_final(self, asks: Sequence[Ask], tokenization: Mapping[str, object] | None = None) -> list[Request]:
        """For bulk work, which wants only each request's last output, and is quickest done in order."""
        return self.frontend.admit(asks, tokenization, RequestOutputKind.FINAL_ONLY, self._bulk_caller)

    def run(
        self, requests: Sequence[Request], at_once: int | None = None
    ) -> Generator[tuple[int, RequestOutput], None, None]:
        """Yields each output with its request's index. Closing the iterator aborts what is left."""
        indexes = {next(self._names): index for index in range(len(requests))}
        queue = zip(indexes, requests, strict=True)
        with closing(self.stream()) as stream:
            stream.add(dict(itertools.islice(queue, at_once)))
            for output in stream:
                if output.finished and at_once:
                    stream.add(dict(itertools.islice(queue, 1)))
                yield indexes[output.request_id], output

    def reset_prefix_cache(self) -> bool:
        """Forgets every cached prefix, unless requests are running. Says whether it did."""
        if self.driver.open:
            return False
        self.driver.restart()
        return True
