"""Pauses an engine process, resumes it and updates its weights."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from oddsmith.base import checks as check
from oddsmith.engine.messages import ForgetPrefixes
from oddsmith.engine.resolve import EngineConfig
from oddsmith.engine.supervisor import Supervisor
from oddsmith.engine.weight_stores import FileStore
from oddsmith.engine.weight_updates import next_version
from oddsmith.errors import EnginePausedError

PAUSE_MODES = ("abort", "wait", "keep")


class Control:
    def __init__(self, config: EngineConfig, supervisor: Supervisor) -> None:
        self._config, self._supervisor = config, supervisor
        self._store = FileStore()
        self._updater = ThreadPoolExecutor(1, "oddsmith-update")
        self._pause_mode: str | None = None
        self._updating = False

    @property
    def is_paused(self) -> bool:
        return self._pause_mode is not None

    def require_admitting(self) -> None:
        if self._pause_mode in ("abort", "wait"):
            raise EnginePausedError("Generation is paused. Send the request again once it has been resumed.")

    async def pause(self, mode: object, clear_cache: object) -> None:
        mode, clears = check.one_of("mode", mode, PAUSE_MODES), check.boolean("clear_cache", clear_cache)
        supervisor = self._supervisor
        with supervisor.lock:
            self._pause_mode = mode
            self._set_gate()
            if mode == "abort":
                supervisor.abort_all()
        if mode == "wait":
            await asyncio.wrap_future(supervisor.when_drained())
        if clears:
            self.reset_prefix_cache()
        await asyncio.wrap_future(supervisor.when_heard())

    def resume(self) -> None:
        with self._supervisor.lock:
            self._pause_mode = None
            self._set_gate()

    def reset_prefix_cache(self) -> None:
        """For every request that is submitted from now on."""
        self._supervisor.tell(ForgetPrefixes())

    async def update_weights(self, source: object) -> int:
        """Updates take turns. One that has begun goes on to its end, even if its caller is cancelled."""
        self._supervisor.require_alive()
        return await asyncio.wrap_future(self._updater.submit(self._update, source))

    def close(self) -> None:
        self._supervisor.close()
        self._updater.shutdown(wait=False)
        self._store.close()

    def _update(self, source: object) -> int:
        supervisor = self._supervisor
        try:
            version = next_version(self._config, supervisor.version, supervisor.parameters, source, self._store)
            _ = version.text  # It reads every tensor, so it is worked out while requests still run.
            self._set_updating(True)
            supervisor.when_drained().result()
            supervisor.load(version).result()
            return version.weights.version
        finally:
            self._set_updating(False)
            self._store.end_update(supervisor.version.weights)

    def _set_updating(self, updating: bool) -> None:
        with self._supervisor.lock:
            self._updating = updating
            self._set_gate()

    def _set_gate(self) -> None:
        """Requests that a pause has frozen must end under the weights that they began with, so an update thaws them."""
        freezes = self._pause_mode == "keep" and not self._updating
        self._supervisor.set_gate(holds_new=self.is_paused or self._updating, freezes_open=freezes)
