"""Keeps an engine process alive, and replays the open requests when it has to be replaced."""

import dataclasses
import logging
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any, NamedTuple

import cloudpickle

from oddsmith.checkpoints.overlay import Parameters
from oddsmith.engine.accumulator import Accumulator
from oddsmith.engine.child import Child
from oddsmith.engine.driver import Driver
from oddsmith.engine.fingerprint import Fingerprint
from oddsmith.engine.messages import Freeze, LoadWeights, Ping
from oddsmith.engine.resolve import EngineConfig
from oddsmith.errors import EngineDeadError, InvalidRequestError, OddsmithError, first_line
from oddsmith.outputs import EngineStats

# After this many crashes with a request open, it runs alone, where a crash can be no one else's doing.
_CRASHES_TO_SUSPECT = 2
_ATTEMPTS_BEFORE_GIVING_UP = 3
_LONGEST_PAUSE_SECONDS = 30
_log = logging.getLogger("oddsmith")


class _Command(NamedTuple):
    message: object
    on_answer: Callable[[Any], None]
    done: Future[None]


def _running_future() -> Future[None]:
    """A caller that stops waiting cannot cancel it."""
    future = Future[None]()
    future.set_running_or_notify_cancel()
    return future


class Supervisor:
    """Accumulators change on its thread, so they are read under its `lock`."""

    def __init__(self, config: EngineConfig, fingerprint: Fingerprint) -> None:
        try:
            self._pickled_config = cloudpickle.dumps(config)
        except Exception as error:
            message = f"logits_processors cannot be sent to the engine process: {first_line(error)}."
            raise InvalidRequestError(message, "logits_processors") from error
        self._kept_adapters = config.args.max_cpu_loras
        self.lock = threading.RLock()
        self.restarts = 0
        self._idle = EngineStats(0, 0, config.num_blocks, 0, 0, 0)
        self._waiting: dict[int, Accumulator] = {}
        """By request id. They wait for a process, or for a suspect to end."""
        self._held: dict[int, Accumulator] = {}
        """These came while the gate was shut. Unlike the others, they are not yet bound to the present weights."""
        self._holds_new = self._frozen = False
        self._drain_waiters: list[Future[None]] = []
        self._commands = deque[_Command]()
        """Those that have not been answered, oldest first."""
        self._crashes = Counter[int]()
        self._dead: EngineDeadError | None = None
        self._closed = threading.Event()
        self._ready = False
        self.version = fingerprint
        """Has the weights that the process runs, and that its successor will load."""
        self.fingerprints: dict[int, str] = {}
        """Of each version so far."""
        self._child = self._new_child()
        self._driver = Driver(lambda: self._child, lambda: self.version.weights.version)
        try:
            self._wait_for_model()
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
        waiting = stats.num_waiting_requests + len(self._waiting) + len(self._held)
        return dataclasses.replace(stats, num_waiting_requests=waiting)

    def require_alive(self) -> None:
        if self._dead:
            raise EngineDeadError(*self._dead.args)

    def submit(self, accumulators: Iterable[Accumulator]) -> None:
        with self.lock:
            self.require_alive()
            queue = self._held if self._holds_new else self._waiting
            queue.update({accumulator.request.id: accumulator for accumulator in accumulators})
            self._dispatch()

    def abort(self, accumulators: Iterable[Accumulator]) -> None:
        with self.lock:
            unfinished = [accumulator for accumulator in accumulators if not accumulator.finished]
            for accumulator in unfinished:
                accumulator.end("abort")
                self._waiting.pop(accumulator.request.id, None)
                self._held.pop(accumulator.request.id, None)
            if unfinished:
                self._driver.abort(unfinished)
                self._dispatch()

    def abort_all(self) -> None:
        with self.lock:
            self.abort(self._unfinished())

    def set_gate(self, holds_new: bool, freezes_open: bool) -> None:
        with self.lock:
            self._holds_new, self._frozen = holds_new, freezes_open
            self._child.send(Freeze(freezes_open))
            if not holds_new:
                self._waiting, self._held = self._waiting | self._held, {}
                self._dispatch()

    def when_drained(self) -> Future[None]:
        """Done once only held requests are left, or the gate has opened again."""
        with self.lock:
            self._drain_waiters.append(future := _running_future())
            self._dispatch()
            return future

    def tell(self, message: object) -> None:
        """For a command with no answer, which a new process would not need."""
        with self.lock:
            self.require_alive()
            self._child.send(message)

    def when_heard(self) -> Future[None]:
        """Done once the process has acted on all that it has been sent."""
        return self._ask(Ping(), lambda answer: None)

    def load(self, version: Fingerprint) -> Future[None]:
        """For a drained engine. A process that ends meanwhile is replaced by one with the old weights."""

        def adopt(parameters: Parameters) -> None:
            self.fingerprints[version.weights.version] = version.text
            self.version, self.parameters = version, parameters

        return self._ask(LoadWeights(version.weights), adopt)

    def close(self) -> None:
        with self.lock:
            self._closed.set()
            self._ready = False
            self._give_up(EngineDeadError("The engine has been shut down."))
            self._child.process.kill()
        if self._thread is not threading.current_thread():
            self._thread.join(10)

    def _new_child(self) -> Child:
        return Child(self._pickled_config, self.version.weights, self._idle, self._has_work, self._kept_adapters)

    def _has_work(self) -> bool:
        return self._ready and bool(self._commands or (self._driver.open and not self._frozen))

    def _wait_for_model(self) -> None:
        """Its fingerprint is worked out while the child loads, so that no request waits for it."""
        text = self.version.text
        self.parameters = self._child.wait_until_ready()
        self.version.files.require_unchanged()
        self.fingerprints[self.version.weights.version] = text

    def _unfinished(self) -> list[Accumulator]:
        return [*self._driver.open.values(), *self._waiting.values(), *self._held.values()]

    def _ask(self, message: object, on_answer: Callable[[Any], None]) -> Future[None]:
        """`on_answer` runs under the lock, before anything else can happen. During a restart, the message waits."""
        with self.lock:
            self.require_alive()
            self._commands.append(command := _Command(message, on_answer, _running_future()))
            if self._ready:
                self._child.send(message)
            return command.done

    def _take_answers(self) -> None:
        for answer in self._child.answers():
            if not self._commands:  # The supervisor has been closed.
                return
            command = self._commands.popleft()
            if isinstance(answer, Exception):
                command.done.set_exception(answer)
            else:
                command.on_answer(answer)
                command.done.set_result(None)

    def _fail_commands(self, error: EngineDeadError) -> None:
        while self._commands:
            self._commands.popleft().done.set_exception(EngineDeadError(*error.args))

    def _is_suspect(self, request_id: int) -> bool:
        return self._crashes[request_id] >= _CRASHES_TO_SUSPECT

    def _dispatch(self) -> None:
        """Suspects are the oldest requests, so they are at the front."""
        if not (self._holds_new and (self._waiting or self._driver.open)):
            while self._drain_waiters:
                self._drain_waiters.pop().set_result(None)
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
                    self._take_answers()
                    self._dispatch()
            self._requeue()
            self._child.close()
            if not self._restart():
                return

    def _requeue(self) -> None:
        with self.lock:
            self._ready = False
            self._fail_commands(EngineDeadError("The engine process ended before it had carried out the command."))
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
                self.version = self.version.renewed()
                with self.lock:
                    if self._closed.is_set():
                        break
                    self._child = self._new_child()
                self._wait_for_model()
            except (OddsmithError, OSError) as error:
                self._child.close()
                if attempts >= _ATTEMPTS_BEFORE_GIVING_UP:
                    self._give_up(EngineDeadError(f"The engine could not be restarted. {error}"))
                continue
            with self.lock:
                if not self._closed.is_set():
                    self._child.send(Freeze(self._frozen))
                    for command in self._commands:
                        self._child.send(command.message)
                    self._driver.restart()
                    self._ready, self._dead = True, None
                    self.restarts += 1
                    self._dispatch()
            return True
        return False

    def _give_up(self, error: EngineDeadError) -> None:
        with self.lock:
            failed = self._unfinished()
            self._driver.abort(failed)
            self._dead, self._waiting, self._held = error, {}, {}
            for accumulator in failed:
                accumulator.fail(EngineDeadError(*error.args))
            self._fail_commands(error)
            self._dispatch()
