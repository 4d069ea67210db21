"""The core in a child process. Run as `python -m oddsmith.engine.process FD`, where FD is a socket to the parent.

The parent sends the engine's config and weights, then the commands of messages.py. The child answers with the model's
parameters once it is ready (or with the error that stopped it), then with an `Update` after each step.
"""

import dataclasses
import os
import pickle
import queue
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple, NoReturn

from oddsmith.checkpoints.overlay import Parameters, Weights
from oddsmith.decoding.request import Request
from oddsmith.engine.adapters import SentAdapters
from oddsmith.engine.core import EngineCore
from oddsmith.engine.deltas import Delta
from oddsmith.engine.loaded_model import LoadedModel
from oddsmith.engine.messages import Abort, ForgetPrefixes, Freeze, LoadWeights, Ping, Refuse, Submit, Update
from oddsmith.engine.resolve import EngineConfig
from oddsmith.engine.startup import control_compiler
from oddsmith.engine.weight_stores import files_of
from oddsmith.errors import ModelLoadError, OddsmithError, first_line
from oddsmith.models.adapter import Adapter

_update_folders: set[Path] = set()


class _Compiled(NamedTuple):
    requests: list[Request]


class _CoreServer:
    def __init__(
        self, config: EngineConfig, weights: Weights, connection: Connection, inbox: "queue.SimpleQueue[object]"
    ) -> None:
        self._compiler = control_compiler(config, config.model.checkpoint.load_tokenizer())
        self._config, self.model = config, LoadedModel(config, weights)
        self._core = self._new_core()
        self._compiler.grammars.warm_up()
        self._connection, self._inbox = connection, inbox
        self._compiling: set[int] = set()
        self._refusals: list[Delta] = []
        self._answers: list[object] = []
        self._frozen = False
        self._adapters = SentAdapters(config.args.max_cpu_loras)
        self._helpers = ThreadPoolExecutor(4)

    def serve(self) -> None:
        while True:
            if self._frozen or not len(self._core):
                self._handle(self._inbox.get())
            while not self._inbox.empty():
                self._handle(self._inbox.get())
            deltas = [] if self._frozen else self._core.step()
            self._connection.send(Update([*self._refusals, *deltas], self._core.stats(), self._answers))
            self._refusals, self._answers = [], []

    def _new_core(self) -> EngineCore:
        return EngineCore(self._config, self.model, self._compiler, always_streams=True)

    def _handle(self, message: object) -> None:
        match message:
            case Submit():
                self._compiling.update(message.request_ids)
                adapter = self._adapters.restored(message.adapter) if message.adapter else None
                if message.slow_to_compile:  # Meanwhile, the others keep stepping.
                    self._helpers.submit(lambda: self._inbox.put(self._compile(message, adapter)))
                else:
                    self._handle(self._compile(message, adapter))
            case _Compiled(requests):
                self._core.submit([request for request in requests if request.id in self._compiling])
                self._compiling.difference_update(request.id for request in requests)
            case Refuse(ids, reason):
                self._compiling.difference_update(ids)
                error = f"The engine process could not take the request: {reason}"
                self._refusals += [Delta(id, [], finished=True, error=error) for id in ids]
            case Abort(ids):
                self._compiling.difference_update(ids)
                self._core.abort(ids)
            case Freeze(frozen):
                self._frozen = frozen
            case ForgetPrefixes():
                self._core.forget_prefixes()
            case LoadWeights(weights):
                self._answers.append(self._load(weights))
            case Ping():
                self._answers.append(None)

    def _load(self, weights: Weights) -> Parameters | OddsmithError:
        _update_folders.update(file.parent for file in files_of(weights))
        try:
            self.model.replace_weights(weights)
        except Exception as error:
            return _as_load_error(error)
        finally:
            self._core = self._new_core()
        return self.model.parameters

    def _compile(self, message: Submit, adapter: Adapter | None) -> _Compiled | Refuse:
        """The compiler keeps the controls, for the core to find."""
        try:
            requests = [dataclasses.replace(request, adapter=adapter) for request in pickle.loads(message.requests)]
            list(self._compiler.compile(requests))
        except Exception as error:
            return Refuse(message.request_ids, first_line(error))
        return _Compiled(requests)


def _as_load_error(error: Exception) -> OddsmithError:
    return error if isinstance(error, OddsmithError) else ModelLoadError(first_line(error))


def _listen(connection: Connection, inbox: "queue.SimpleQueue[object]", parent: int) -> None:
    """Ends the process when the parent goes, whatever the engine is doing."""
    try:
        while os.getppid() == parent:  # A fork of the parent could keep the socket open.
            if connection.poll(1):
                inbox.put(connection.recv())
    finally:
        _end()


def _end() -> NoReturn:
    """The parent has gone. If it was killed, it has left its copies of updated weights behind."""
    for folder in list(_update_folders):
        shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


def main() -> None:
    # The engine takes the GIL back after every op; a helper thread must not keep it for the default 5 ms.
    sys.setswitchinterval(1e-4)
    connection, inbox = Connection(int(sys.argv[1])), queue.SimpleQueue[object]()
    sys.path[:], parent, config, weights = connection.recv()
    _update_folders.update(file.parent for file in files_of(weights))
    threading.Thread(target=_listen, args=(connection, inbox, parent), daemon=True).start()
    try:
        server = _CoreServer(pickle.loads(config), weights, connection, inbox)
    except Exception as error:
        connection.send(_as_load_error(error))
        return
    connection.send(server.model.parameters)
    server.serve()


if __name__ == "__main__":
    try:
        main()
    except (ConnectionError, EOFError):
        _end()
