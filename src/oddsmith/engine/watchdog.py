"""Kills an engine process that makes no progress, so that its supervisor replaces it."""

import logging
import subprocess
import threading
from collections.abc import Callable
from contextlib import suppress

import psutil

# Patience is counted in checks and not by a clock, so the time that this process spends suspended does not count.
_CHECK_SECONDS = 1.0
_CHECKS_WHILE_STOPPED = 5  # A profiler stops a process for a moment.
_CHECKS_WHILE_STALLED = 60
_LEAST_WORK_SECONDS = 0.05  # A process that only waits still wakes now and then.
_log = logging.getLogger("oddsmith")


class Watchdog:
    """A step may take any time, as long as the process computes or reads a disk meanwhile."""

    def __init__(self, process: "subprocess.Popen[bytes]", has_requests: Callable[[], bool]) -> None:
        self._process, self._has_requests = process, has_requests
        self._observed = psutil.Process(process.pid)
        self._stepped, self._cpu_seconds = False, 0.0
        self._closed = threading.Event()
        threading.Thread(target=self._watch, name="oddsmith-watchdog", daemon=True).start()

    def note_step(self) -> None:
        self._stepped = True

    def is_stopped(self) -> bool:
        """By a signal."""
        try:
            return self._observed.status() == psutil.STATUS_STOPPED
        except psutil.NoSuchProcess:
            return False

    def close(self) -> None:
        self._closed.set()

    def _watch(self) -> None:
        stopped = stalled = 0
        with suppress(psutil.NoSuchProcess):
            while not self._closed.wait(_CHECK_SECONDS):
                stopped = stopped + 1 if self.is_stopped() else 0
                stalled = 0 if self._made_progress() or not self._has_requests() else stalled + 1
                if stopped >= _CHECKS_WHILE_STOPPED or stalled >= _CHECKS_WHILE_STALLED:
                    _log.warning("The engine process %s. Ending it.", "is stopped" if stopped else "makes no progress")
                    self._process.kill()
                    return

    def _made_progress(self) -> bool:
        """Since it last did."""
        times = self._observed.cpu_times()
        cpu_seconds = times.user + times.system + times.children_user + times.children_system
        computed = cpu_seconds >= self._cpu_seconds + _LEAST_WORK_SECONDS
        if not (self._stepped or computed or self._observed.status() == psutil.STATUS_DISK_SLEEP):
            return False
        self._stepped, self._cpu_seconds = False, cpu_seconds
        return True
