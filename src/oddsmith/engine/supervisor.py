"""Keeps an engine process alive, and replays the open requests when it has to be replaced."""

import dataclasses
import logging
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection

import cloudpickle

from oddsmith.config import EngineArgs
from oddsmith.engine.accumulator import Transcript
from oddsmith.engine.messages import Abort, Update
from oddsmith.errors import EngineDeadError, InvalidRequestError, OddsmithError, first_line
from oddsmith.outputs import EngineStats

# After this many crashes with a request open, it runs alone, where a crash can be no one else's doing.
_CRASHES_TO_SUSPECT = 2
_ATTEMPTS_BEFORE_GIVING_UP = 3
_log = logging.getLogger("oddsmith")


class _Child:
    def __init__(self, options: bytes) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-P", "-m", "oddsmith.engine.process", str(theirs.fileno())]
            # In a session of its own, Ctrl-C does not reach it: the parent decides when it ends.
            self.process = subprocess.Popen(
                command, pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL, start_new_session=True
            )
        self.connection = Connection(ours.detach())
        self._sender = ThreadPoolExecutor(1)  # So that a full socket blocks no caller.
        self.send((sys.path, os.getpid(), options))

    def wait_until_ready(self) -> None:
        try:
            error = self.connection.recv()
        except (EOFError, OSError):
            error = EngineDeadError(f"The engine process ended as it started, with status {self.process.wait()}.")
        if error:
            raise error

    def send(self, message: object) -> None:
        with suppress(RuntimeError):  # The interpreter is exiting.
            self._sender.submit(self.connection.send, message)

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self._sender.shutdown(cancel_futures=True)
        self.connection.close()


class Supervisor:
    """`lock` guards the transcripts. `notify` is called, under it, with those that have changed."""

    def __init__(self, args: EngineArgs, stats: EngineStats, notify: Callable[[list[Transcript]], None]) -> None:
        try:
            self._options = cloudpickle.dumps(args)
        except Exception as error:
            message = f"logits_processors cannot be sent to the engine process: {first_line(error)}."
            raise InvalidRequestError(message, "logits_processors") from error
        self.lock = threading.RLock()
        self.restarts = 0
        self._idle_stats = self._stats = stats
        self._notify = notify
        self._waiting: dict[str, Transcript] = {}
        self._running: dict[str, Transcript] = {}
        self._dead: EngineDeadError | None = None
        self._closed = threading.Event()
        self._child = _Child(self._options)
        try:
            self._child.wait_until_ready()
        except BaseException:
            self._child.close()
            raise
        self._ready = True
        self._thread = threading.Thread(target=self._supervise, name="oddsmith-supervisor", daemon=True)
        self._thread.start()

    @property
    def healthy(self) -> bool:
        return self._ready and self._child.process.poll() is None

    @property
    def stats(self) -> EngineStats:
        return dataclasses.replace(
            self._stats, num_waiting_requests=self._stats.num_waiting_requests + len(self._waiting)
        )

    def submit(self, transcripts: Iterable[Transcript]) -> None:
        with self.lock:
            if self._dead:
                raise EngineDeadError(*self._dead.args)
            self._waiting |= {transcript.add.id: transcript for transcript in transcripts}
            self._dispatch()

    def abort(self, transcripts: Iterable[Transcript]) -> None:
        with self.lock:
            unfinished = [transcript for transcript in transcripts if not transcript.finished]
            for transcript in unfinished:
                transcript.end("abort")
                self._waiting.pop(transcript.add.id, None)
            self._withdraw([transcript.add.id for transcript in unfinished])
            self._notify(unfinished)

    def close(self) -> None:
        with self.lock:
            self._closed.set()
            self._ready = False
            self._give_up(EngineDeadError("The engine has been shut down."))
            self._child.process.kill()
        if self._thread is not threading.current_thread():
            self._thread.join(10)

    def _withdraw(self, ids: list[str]) -> None:
        if ids := [id for id in ids if self._running.pop(id, None)]:
            self._child.send(Abort(ids))
            self._dispatch()

    def _dispatch(self) -> None:
        """Suspects are the oldest requests, so they are at the front."""
        while self._ready and self._waiting:
            transcript, oldest_running = next(iter(self._waiting.values())), next(iter(self._running.values()), None)
            if oldest_running and max(transcript.crashes, oldest_running.crashes) >= _CRASHES_TO_SUSPECT:
                return
            self._running[transcript.add.id] = self._waiting.pop(transcript.add.id)
            self._child.send(transcript.add)

    def _supervise(self) -> None:
        while True:
            with suppress(EOFError, OSError):
                while True:
                    self._record(self._child.connection.recv())
            self._requeue()
            self._child.close()
            if not self._restart():
                return

    def _record(self, update: Update) -> None:
        with self.lock:
            self._stats, changed = update.stats, []
            for progress in update.progress:
                if transcript := self._running.get(progress.id):
                    transcript.record(progress)
                    changed.append(transcript)
                    if progress.finished:
                        del self._running[progress.id]
                    elif transcript.finished:
                        self._withdraw([progress.id])
            self._dispatch()
            self._notify(changed)

    def _requeue(self) -> None:
        with self.lock:
            self._ready, self._stats = False, self._idle_stats
            interrupted, self._running = list(self._running.values()), {}
            for transcript in interrupted:
                if transcript.crashes >= _CRASHES_TO_SUSPECT:
                    transcript.end("error", "The request crashed the engine, even when it ran alone.")
                transcript.crashes += 1
                transcript.rewind()
            self._waiting = {t.add.id: t for t in interrupted if not t.finished} | self._waiting
            self._notify(interrupted)

    def _restart(self) -> bool:
        """Tries until there is a new process, or until the supervisor is closed."""
        attempts = 0
        while not self._closed.wait(min(30, (2**attempts - 1) / 2)):
            _log.warning("The engine process ended with status %s. Starting another.", self._child.process.returncode)
            attempts = min(attempts + 1, 10)
            try:
                with self.lock:
                    if self._closed.is_set():
                        break
                    self._child = _Child(self._options)
                self._child.wait_until_ready()
            except (OddsmithError, OSError) as error:
                self._child.close()
                if attempts >= _ATTEMPTS_BEFORE_GIVING_UP:
                    self._give_up(EngineDeadError(f"The engine could not be restarted. {error}"))
                continue
            with self.lock:
                if not self._closed.is_set():
                    self._ready, self._dead = True, None
                    self.restarts += 1
                    self._dispatch()
            return True
        return False

    def _give_up(self, error: EngineDeadError) -> None:
        with self.lock:
            failed = [*self._running.values(), *self._waiting.values()]
            self._dead, self._running, self._waiting = error, {}, {}
            for transcript in failed:
                transcript.finished, transcript.failure = True, EngineDeadError(*error.args)
            self._notify(failed)
