"""The core in a child process. Run as `python -m oddsmith.engine.process FD`, where FD is a socket to the parent.

The parent sends the engine's config, then `Submit` and `Abort` commands. The child answers with None once it is ready
(or with the error that stopped it), then with an `Update` after each step.
"""

import os
import pickle
import queue
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import NamedTuple

from oddsmith.decoding.request import Request
from oddsmith.engine.core import EngineCore
from oddsmith.engine.deltas import Delta
from oddsmith.engine.messages import Abort, Refuse, Submit, Update
from oddsmith.engine.resolve import EngineConfig
from oddsmith.engine.startup import control_compiler, load_runner
from oddsmith.errors import ModelLoadError, OddsmithError, first_line


class _Compiled(NamedTuple):
    requests: list[Request]


class _CoreServer:
    def __init__(self, config: EngineConfig, connection: Connection, inbox: "queue.SimpleQueue[object]") -> None:
        self._compiler = control_compiler(config, config.model.checkpoint.load_tokenizer())
        self._core = EngineCore(config, load_runner(config), self._compiler, always_streams=True)
        self._compiler.grammars.warm_up()
        self._connection, self._inbox = connection, inbox
        self._compiling: set[int] = set()
        self._refusals: list[Delta] = []
        self._helpers = ThreadPoolExecutor(4)

    def serve(self) -> None:
        while True:
            if not len(self._core):
                self._handle(self._inbox.get())
            while not self._inbox.empty():
                self._handle(self._inbox.get())
            deltas, self._refusals = [*self._refusals, *self._core.step()], []
            self._connection.send(Update(deltas, self._core.stats()))

    def _handle(self, message: object) -> None:
        match message:
            case Submit():
                self._compiling.update(message.request_ids)
                if message.slow_to_compile:  # Meanwhile, the others keep stepping.
                    self._helpers.submit(lambda: self._inbox.put(self._compile(message)))
                else:
                    self._handle(self._compile(message))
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

    def _compile(self, message: Submit) -> _Compiled | Refuse:
        """The compiler keeps the controls, for the core to find."""
        try:
            requests: list[Request] = pickle.loads(message.requests)
            list(self._compiler.compile(requests))
        except Exception as error:
            return Refuse(message.request_ids, first_line(error))
        return _Compiled(requests)


def _listen(connection: Connection, inbox: "queue.SimpleQueue[object]", parent: int) -> None:
    """Ends the process when the parent goes, whatever the engine is doing."""
    try:
        while os.getppid() == parent:  # A fork of the parent could keep the socket open.
            if connection.poll(1):
                inbox.put(connection.recv())
    finally:
        os._exit(0)


def main() -> None:
    # The engine takes the GIL back after every op; a helper thread must not keep it for the default 5 ms.
    sys.setswitchinterval(1e-4)
    connection, inbox = Connection(int(sys.argv[1])), queue.SimpleQueue[object]()
    sys.path[:], parent, config = connection.recv()
    threading.Thread(target=_listen, args=(connection, inbox, parent), daemon=True).start()
    try:
        server = _CoreServer(pickle.loads(config), connection, inbox)
    except Exception as error:
        connection.send(error if isinstance(error, OddsmithError) else ModelLoadError(first_line(error)))
        return
    connection.send(None)
    server.serve()


if __name__ == "__main__":
    with suppress(ConnectionError, EOFError):  # The parent has gone.
        main()
