"""Keeps an engine process alive, and replays the open requests when it has to be replaced."""

import dataclasses
import logging
import threading
from collections import Counter
from collections.abc import Iterable

import cloudpickle

from oddsmith.engine.accumulator import Accumulator
from oddsmith.engine.child import Child
from oddsmith.engine.driver import Driver
from oddsmith.engine.fingerprint import Fingerprint
from oddsmith.engine.resolve import EngineConfig
from oddsmith.errors import EngineDeadError, InvalidRequestError, OddsmithError, first_line
from oddsmith.outputs import EngineStats

# After this many crashes with a request open, it runs alone, where a crash can be no one else's doing.
_CRASHES_TO_SUSPECT = 2
_ATTEMPTS_BEFORE_GIVING_UP = 3
_LONGEST_PAUSE_SECONDS = 30
_log = logging.getLogger("oddsmith")


class Supervisor:
    """Accumulators change on its thread, so they are read under its `lock`."""

    def __init__(self, config: EngineConfig, fingerprint: Fingerprint) -> None:
        try:
            self._pickled_config = cloudpickle.dumps(config)
        except Exception as error:
            message = f"logits_processors cannot be sent to the engine process: {first_line(error)}."
            raise InvalidRequestError(message, "logits_processors") from error
        self.lock = threading.RLock()
        self.restarts = 0
        self._idle = EngineStats(0, 0, config.num_blocks, 0, 0, 0)
        self._waiting: dict[int, Accumulator] = {}
        """By request id. They wait for a process, or for a suspect to end."""
        self._crashes = Counter[int]()
        self._dead: EngineDeadError | None = None
        self._closed = threading.Event()
        self._ready = False
        self._fingerprint = fingerprint
        self._child = self._new_child()
        self._driver = Driver(lambda: self._child)
        try:
            self.fingerprint = self._wait_for_model()
        except BaseException:
            self._child.close()
            raise
        self._ready = True
        self._thread = threading.Thread(target=self._supervise, name="oddsmith-supervisor", daemon=True)
        self._thread.start()

    @property
    def healthy(self) -> bool:
        return self._ready and self._child.is_running

    @property
    def stats(self) -> EngineStats:
        stats = self._driver.stats if self._ready else self._idle
        return dataclasses.replace(stats, num_waiting_requests=stats.num_waiting_requests + len(self._waiting))

    def submit(self, accumulators: Iterable[Accumulator]) -> None:
        with self.lock:
            if self._dead:
                raise EngineDeadError(*self._dead.args)
            self._waiting |= {accumulator.request.id: accumulator for accumulator in accumulators}
            self._dispatch()

    def abort(self, accumulators: Iterable[Accumulator]) -> None:
        with self.lock:
            unfinished = [accumulator for accumulator in accumulators if not accumulator.finished]
            for accumulator in unfinished:
                accumulator.end("abort")
                self._waiting.pop(accumulator.request.id, None)
            if unfinished:
                self._driver.abort(unfinished)
                self._dispatch()

    def close(self) -> None:
        with self.lock:
            self._closed.set()
            self._ready = False
            self._give_up(EngineDeadError("The engine has been shut down."))
            self._child.process.kill()
        if self._thread is not threading.current_thread():
            self._thread.join(10)

    def _new_child(self) -> Child:
        return Child(self._pickled_config, self._idle, has_requests=lambda: self._ready and bool(self._driver.open))

    def _wait_for_model(self) -> str:
        """Gives its fingerprint, which is worked out while the child loads, so that no request waits for it."""
        text = self._fingerprint.text
        self._child.wait_until_ready()
        self._fingerprint.files.require_unchanged()
        return text

    def _is_suspect(self, request_id: int) -> bool:
        return self._crashes[request_id] >= _CRASHES_TO_SUSPECT

    def _dispatch(self) -> None:
        """Suspects are the oldest requests, so they are at the front."""
        if not (self._ready and self._waiting):
            return
        oldest, running = next(iter(self._waiting)), self._driver.open
        if running and (self._is_suspect(oldest) or self._is_suspect(next(iter(running)))):
            return
        starting = [oldest] if self._is_suspect(oldest) else list(self._waiting)
        self._driver.submit([self._waiting.pop(request_id) for request_id in starting])

    def _supervise(self) -> None:
        while True:
            while self._child.wait_for_step():
                with self.lock:
                    self._driver.step()
                    self._dispatch()
            self._requeue()
            self._child.close()
            if not self._restart():
                return

    def _requeue(self) -> None:
        with self.lock:
            self._ready = False
            interrupted = dict(self._driver.open)
            self._driver.abort(interrupted.values())
            for request_id in [request_id for request_id in interrupted if self._is_suspect(request_id)]:
                message = "The request crashed the engine or made it hang, even when it ran alone."
                interrupted.pop(request_id).end("error", message)
            self._waiting = interrupted | self._waiting
            self._crashes.update(interrupted.keys())
            self._crashes = Counter({request_id: self._crashes[request_id] for request_id in self._waiting})

    def _restart(self) -> bool:
        """Tries until there is a new process, or until the supervisor is closed."""
        attempts, pause = 0, 0.0
        while not self._closed.wait(pause):
            _log.warning("The engine process ended with status %s. Starting another.", self._child.process.returncode)
            attempts, pause = attempts + 1, min(_LONGEST_PAUSE_SECONDS, 2 * pause + 0.5)
            try:
                self._fingerprint = self._fingerprint.renewed()
                with self.lock:
                    if self._closed.is_set():
                        break
                    self._child = self._new_child()
                self.fingerprint = self._wait_for_model()
            except (OddsmithError, OSError) as error:
                self._child.close()
                if attempts >= _ATTEMPTS_BEFORE_GIVING_UP:
                    self._give_up(EngineDeadError(f"The engine could not be restarted. {error}"))
                continue
            with self.lock:
                if not self._closed.is_set():
                    self._driver.restart()
                    self._ready, self._dead = True, None
                    self.restarts += 1
                    self._dispatch()
            return True
        return False

    def _give_up(self, error: EngineDeadError) -> None:
        with self.lock:
            failed = [*self._driver.open.values(), *self._waiting.values()]
            self._driver.abort(failed)
            self._dead, self._waiting = error, {}
            for accumulator in failed:
                accumulator.fail(EngineDeadError(*error.args))
