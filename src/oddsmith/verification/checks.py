"""What each kind of file is turned into: for each row, requests and a way to judge their outputs."""

from collections.abc import Callable
from typing import NamedTuple

from oddsmith.decoding.request import Request
from oddsmith.frontend.local import LocalEngine
from oddsmith.outputs import RequestOutput
from oddsmith.verification.report import Difference

MODES = ("auto", "exact", "measure")


class Repeated(NamedTuple):
    tokens: int
    has_logprobs: bool
    difference: Difference | None


class ScoredToken(NamedTuple):
    output: int
    position: int
    claimed: float
    actual: float
    has_same_best: bool | None


class Measured(NamedTuple):
    tokens: list[ScoredToken]


class Check(NamedTuple):
    requests: list[Request]
    judge: Callable[[list[RequestOutput]], Repeated | Measured]
    notes: tuple[str, ...] = ()
    """Each is said once, however many rows have it."""


class ClaimedRow(NamedTuple):
    place: str
    check: Callable[[], Check | None]
    """Gives None for a row that holds an error, and raises for one that cannot be checked."""


def adapter_named(engine: LocalEngine, model: object) -> str | None:
    """A file may choose only among the adapters that the caller has named."""
    return model if isinstance(model, str) and model in engine.adapters.named else None


def other_maker(claimed: str | None, own: str) -> tuple[str, ...]:
    if claimed in (None, own):
        return ()
    return (f"The file names the fingerprint {claimed:.120}, and this model with these options has {own}.",)
