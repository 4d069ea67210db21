"""The interface that sampling and beam search share."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from oddsmith.backends.sampler import Logits, Sampler
from oddsmith.decoding.continuation import Continuation, Controls
from oddsmith.decoding.request import Request
from oddsmith.errors import GenerationError, first_line

NO_TOKEN_LEFT = "The request's controls leave no token to choose."


class NextLogits(NamedTuple):
    """The logits for a continuation's next token or, once that is chosen, for its last."""

    continuation: Continuation
    raw: Logits
    processed: Logits
    """After the controls. The same row as `raw` where nothing changes it."""


class Move(NamedTuple):
    """A continuation is replaced by these, each a token longer. It may be among them itself."""

    parent: Continuation
    successors: list[Continuation]


@dataclass
class Choices:
    chosen: list[tuple["Search", NextLogits]] = field(default_factory=list)
    """The continuations that gained a token, with the logits that it came from."""
    moves: list[Move] = field(default_factory=list)


class Settled(NamedTuple):
    """The part of one output that is final."""

    continuation: Continuation
    tokens: int
    characters: int
    finished: bool
    score: float | None = None

    @classmethod
    def of(cls, continuation: Continuation, score: float | None = None) -> Self:
        finished = continuation.finish_reason is not None
        return cls(continuation, continuation.num_generated, continuation.settled_length(), finished, score)


class Search(ABC):
    """How the continuations of one request grow."""

    def __init__(self, request: Request, controls: Controls, count: int) -> None:
        self.request, self.controls = request, controls
        self.first = [Continuation(request, controls, index) for index in range(count)]
        self.finished = False
        self.error: str | None = None

    @classmethod
    @abstractmethod
    def choose(cls, sampler: Sampler, rows: Sequence[tuple[Self, NextLogits]], choices: Choices) -> None:
        """Takes the rows of all searches of its kind at once, so that the kernels see a batch."""

    @abstractmethod
    def settled(self) -> list[Settled]:
        """The outputs, by index."""

    def fail(self, message: str) -> None:
        self.finished, self.error = True, self.error or message

    @contextmanager
    def contained(self) -> Iterator[None]:
        """Whatever goes wrong inside fails this request, and no other."""
        try:
            yield
        except GenerationError as error:
            self.fail(str(error))
        except Exception as error:
            self.fail(f"{type(error).__name__}: {first_line(error)}")
