"""What passes between a parent and its engine process."""

from typing import NamedTuple

from oddsmith.engine.deltas import Delta
from oddsmith.outputs import EngineStats


class Submit(NamedTuple):
    request_ids: list[int]
    requests: bytes
    """Pickled apart, so that a processor which cannot be unpickled fails only the requests that bring it."""
    slow_to_compile: bool


class Abort(NamedTuple):
    request_ids: list[int]


class Refuse(NamedTuple):
    """These requests could not be pickled, unpickled or compiled."""

    request_ids: list[int]
    reason: str


class Update(NamedTuple):
    deltas: list[Delta]
    stats: EngineStats
