"""What becomes of an option that vLLM has and Oddsmith lacks. The table is vllm_options.toml."""

import functools
import logging
import tomllib
from collections.abc import Mapping
from importlib import resources
from typing import NamedTuple

from oddsmith.errors import InvalidRequestError

_EMPTY: tuple[object, ...] = ("", [], (), {}, set())
_log = logging.getLogger("oddsmith")


class VllmOption(NamedTuple):
    is_switch: bool
    """On a command line, it takes no value."""
    accepts: list[object] | None
    """The values that change nothing here, besides None and empty ones. None if no value changes anything."""
    explanation: str


@functools.cache
def table() -> Mapping[str, VllmOption]:
    groups = tomllib.loads((resources.files("oddsmith.base") / "vllm_options.toml").read_text())
    found = {}
    for key, is_switch in (("options", False), ("switches", True)):
        for group in groups["ignored"]:
            for name in group.get(key, "").split():
                found[name] = VllmOption(is_switch, None, group["reason"])
        for group in groups["refused"]:
            for name in group.get(key, "").split():
                accepts = group.get("accepts", {}).get(name, [False] if is_switch else [])
                found[name] = VllmOption(is_switch, accepts, group["advice"])
    return found


def accept(name: str, value: object, spelled: str | None = None) -> None:
    """Refuses a value that would change something. No message quotes the value, which may hold credentials."""
    option = table()[name]
    if value is None or value in _EMPTY:
        return
    if option.accepts is None:
        _log.warning("%s has no effect: %s.", spelled or name, option.explanation)
    elif value not in option.accepts:
        allowed = " or ".join(repr(accepted) for accepted in option.accepts if accepted is not False)
        exception = f", except as {allowed}" if allowed else ""
        raise InvalidRequestError(f"vLLM's {spelled or name} is not supported{exception}. {option.explanation}", name)
