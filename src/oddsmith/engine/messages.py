"""What passes between a parent and its engine process."""

from collections.abc import Sequence
from typing import NamedTuple

from oddsmith.checkpoints.overlay import Weights
from oddsmith.engine.deltas import Delta
from oddsmith.models.adapter import Adapter
from oddsmith.outputs import EngineStats


class Submit(NamedTuple):
    request_ids: list[int]
    requests: bytes
    """Pickled apart, so that a processor which cannot be unpickled fails only the requests that bring it."""
    slow_to_compile: bool
    adapter: Adapter | str | None = None
    """Of them all, as `SentAdapters` has shortened it."""


class Abort(NamedTuple):
    request_ids: list[int]


class Refuse(NamedTuple):
    """These requests could not be pickled, unpickled or compiled."""

    request_ids: list[int]
    reason: str


class Freeze(NamedTuple):
    """A frozen engine takes commands, and computes nothing."""

    frozen: bool


class ForgetPrefixes(NamedTuple):
    pass


class LoadWeights(NamedTuple):
    """For when no request is open. It is answered with the model's parameters."""

    weights: Weights


class Ping(NamedTuple):
    """It is answered once all that came before it has been done."""


class Update(NamedTuple):
    deltas: list[Delta]
    stats: EngineStats
    answers: Sequence[object] = ()
    """For each command that has one, in order: its result or its error."""
