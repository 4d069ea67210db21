"""The parent's end of an engine process, which a driver uses as it would a core."""

import dataclasses
import itertools
import os
import pickle
import socket
import subprocess
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection

from oddsmith.checkpoints.overlay import Parameters, Weights
from oddsmith.decoding.request import Request
from oddsmith.engine.adapters import SentAdapters
from oddsmith.engine.deltas import Delta
from oddsmith.engine.messages import Abort, Refuse, Submit, Update
from oddsmith.engine.watchdog import Watchdog
from oddsmith.errors import EngineDeadError, InvalidRequestError
from oddsmith.outputs import EngineStats
from oddsmith.sampling_params import SamplingParams


def _is_slow_to_compile(params: SamplingParams) -> bool:
    constraint = params.structured_outputs or params.guided_decoding
    return bool(constraint or params.bad_words or params.logits_processors or params.extra_args)


class Child:
    def __init__(
        self, pickled_config: bytes, weights: Weights, idle: EngineStats, has_work: Callable[[], bool], adapters: int
    ) -> None:
        """The process keeps the latest so many `adapters`."""
        self._adapters = SentAdapters(adapters)
        ours, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-P", "-m", "oddsmith.engine.process", str(theirs.fileno())]
            # In a session of its own, Ctrl-C does not reach it: the parent decides when it ends.
            self.process = subprocess.Popen(
                command, pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL, start_new_session=True
            )
        self._watchdog = Watchdog(self.process, has_work)
        self._connection = Connection(ours.detach())
        self._sender = ThreadPoolExecutor(1)  # So that a full socket blocks no caller.
        self._update = Update([], idle)
        self.send((sys.path, os.getpid(), pickled_config, weights))

    @property
    def is_running(self) -> bool:
        return self.process.poll() is None and not self._watchdog.is_stopped()

    def wait_until_ready(self) -> Parameters:
        try:
            answer: Parameters | Exception = self._connection.recv()
        except (EOFError, OSError):
            answer = EngineDeadError(f"The engine process ended as it started, with status {self.process.wait()}.")
        if isinstance(answer, Exception):
            raise answer
        return answer

    def wait_for_step(self) -> bool:
        """False if the process has ended instead."""
        try:
            self._update = self._connection.recv()
        except (EOFError, OSError):
            return False
        self._watchdog.note_step()
        return True

    def submit(self, requests: list[Request]) -> None:
        # Requests that share their params travel together, so that those are sent and compiled once.
        for (_, adapter), sharing in itertools.groupby(requests, lambda request: (id(request.params), request.adapter)):
            group = [dataclasses.replace(request, adapter=None) for request in sharing]
            ids = [request.id for request in group]
            try:
                pickled = pickle.dumps(group)
            except InvalidRequestError as error:  # A processor's closure has changed since admission.
                self.send(Refuse(ids, str(error)))
                continue
            sent = self._adapters.shortened(adapter) if adapter else None
            self.send(Submit(ids, pickled, _is_slow_to_compile(group[0].params), sent))

    def abort(self, request_ids: list[int]) -> None:
        self.send(Abort(request_ids))

    def step(self) -> list[Delta]:
        """Of the step that was last waited for."""
        return self._update.deltas

    def answers(self) -> Sequence[object]:
        """That came with that step."""
        return self._update.answers

    def stats(self) -> EngineStats:
        return self._update.stats

    def close(self) -> None:
        self._watchdog.close()
        self.process.kill()
        self.process.wait()
        self._sender.shutdown(cancel_futures=True)
        self._connection.close()

    def send(self, message: object) -> None:
        with suppress(RuntimeError):  # The process has been closed, or the interpreter is exiting.
            self._sender.submit(self._connection.send, message)
