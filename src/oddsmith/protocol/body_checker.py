"""Refuses another model and unsupported fields, and reports unknown ones."""

import logging
from urllib.parse import quote

from oddsmith.base.checks import shown
from oddsmith.errors import InvalidRequestError
from oddsmith.frontend.adapters import AdapterStore
from oddsmith.protocol.errors import UnknownModelError
from oddsmith.protocol.requests import UNSUPPORTED, ModelRequest, unknown_fields

_log = logging.getLogger("oddsmith")


class BodyChecker:
    def __init__(self, names: list[str], adapters: AdapterStore) -> None:
        if taken := [name for name in names if name in adapters.named]:
            raise InvalidRequestError(f"{shown(taken[0])} names both the model and an adapter.", "lora_modules")
        self._names, self._adapters = names, adapters
        self._logged: set[str] = set()

    def check_model(self, name: str) -> None:
        if name not in self._names and name not in self._adapters.named:
            raise UnknownModelError(
                f"The model {shown(name)} is not served. Use {self._names[0]!r}, or set --served-model-name.", "model"
            )

    def lora_request(self, body: ModelRequest) -> str | None:
        """The adapter that a checked body names, if it names one."""
        return None if body.model in self._names else body.model or None

    def check(self, body: ModelRequest) -> list[str]:
        """Gives the names of unknown fields, made safe for a header and a log."""
        if body.model:
            self.check_model(body.model)
        unknown = unknown_fields(body)
        for name in sorted(UNSUPPORTED.keys() & unknown.keys()):
            if unknown.pop(name) not in (None, *UNSUPPORTED[name]):
                raise InvalidRequestError(f"Oddsmith does not support {name}. Leave it out.", name)
        names = [quote(name[:40], safe="") or "%00" for name in list(unknown)[:16]]
        for name in names:
            if name not in self._logged and len(self._logged) < 1000:
                self._logged.add(name)
                _log.warning("Requests have an unknown field, which has no effect: %s", name)
        return names
