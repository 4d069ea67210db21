"""The engine in a child process. Run as `python -m oddsmith.engine.process FD`, where FD is a socket to the parent.

The parent sends the engine's options, then `Add` and `Abort` commands. The child answers with None once
it is ready (or with the error that stopped it), then with an `Update` after each step.
"""

import os
import pickle
import queue
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection

from oddsmith.decoding.continuation import RequestSpec
from oddsmith.engine.messages import Abort, Add, Progress, Update
from oddsmith.errors import ModelLoadError, OddsmithError, first_line
from oddsmith.llm_engine import LLMEngine


class _Worker:
    def __init__(self, engine: LLMEngine, connection: Connection, inbox: "queue.SimpleQueue[object]") -> None:
        self._engine, self._connection, self._inbox = engine, connection, inbox
        self._admitting: set[str] = set()
        self._refused: list[Progress] = []
        self._helpers = ThreadPoolExecutor(4)

    def run(self) -> None:
        engine = self._engine
        while True:
            if not engine.has_unfinished_requests():
                self._handle(self._inbox.get())
            while not self._inbox.empty():
                self._handle(self._inbox.get())
            progress = [*self._refused, *map(Progress.of, engine.step())]
            self._refused.clear()
            self._connection.send(Update(progress, engine.get_stats()))

    def _handle(self, message: object) -> None:
        match message:
            case Abort(ids):
                self._admitting.difference_update(ids)
                self._engine.abort_request(ids)
            case Add():
                self._admitting.add(message.id)
                if message.slow_to_admit:  # Meanwhile, the others keep stepping.
                    self._helpers.submit(lambda: self._inbox.put((message, self._admit(message))))
                else:
                    self._handle((message, self._admit(message)))
            case (Add() as add, admitted) if add.id in self._admitting:
                self._admitting.remove(add.id)
                if isinstance(admitted, RequestSpec):
                    self._engine._submit(add.id, admitted, add.priority, add.arrival_time)
                else:
                    self._refused.append(Progress(add.id, [], finished=True, error=str(admitted)))

    def _admit(self, add: Add) -> RequestSpec | str:
        try:
            return self._engine._admission.admit(add.prompt, pickle.loads(add.params))
        except Exception as error:
            return f"The engine process could not take the request: {first_line(error)}"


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
    sys.path[:], parent, options = connection.recv()
    threading.Thread(target=_listen, args=(connection, inbox, parent), daemon=True).start()
    try:
        engine = LLMEngine.from_engine_args(pickle.loads(options))
    except Exception as error:
        connection.send(error if isinstance(error, OddsmithError) else ModelLoadError(first_line(error)))
        return
    engine._admission.warm_up()
    connection.send(None)
    _Worker(engine, connection, inbox).run()


if __name__ == "__main__":
    with suppress(ConnectionError, EOFError):  # The parent has gone.
        main()
