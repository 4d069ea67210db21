"""The interface that sampling and beam search share."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from oddsmith.backends.native.sampler import Vocabulary
from oddsmith.decoding.continuation import Continuation, RequestSpec
from oddsmith.errors import GenerationError, first_line
from oddsmith.logprobs import Floats

NO_TOKEN_LEFT = "The request's controls leave no token to choose."


class Row(NamedTuple):
    """The logits for a continuation's next token or, once that is chosen, for its last."""

    continuation: Continuation
    raw: Floats
    processed: Floats
    """After the rules. The same array as `raw` where nothing changes it."""


class Move(NamedTuple):
    """A continuation is replaced by these, each a token longer. It may be among them itself."""

    parent: Continuation
    successors: list[Continuation]


@dataclass
class Choices:
    chosen: list[tuple["Search", Row]] = field(default_factory=list)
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
        return cls(continuation, len(continuation.token_ids), continuation.settled_length(), finished, score)


class Search(ABC):
    """How the continuations of one request grow."""

    def __init__(self, spec: RequestSpec, count: int) -> None:
        self.spec = spec
        self.first = [Continuation(spec, index) for index in range(count)]
        self.finished = False
        self.error: str | None = None

    @classmethod
    @abstractmethod
    def choose(cls, vocabulary: Vocabulary, rows: Sequence[tuple[Self, Row]], choices: Choices) -> None:
        """Takes the rows of all searches of its kind at once, so that the kernels see a batch."""

    @abstractmethod
    def settled(self) -> list[Settled]:
        """The outputs, by index."""

    def draft(self, continuation: Continuation, tokens: list[int], most: int) -> list[int]:
        """A guess at what will follow `tokens`, which are the prompt's and the continuation's."""
        return []

    def fail(self, message: str) -> None:
        self.finished, self.error = True, self.error or message

    @contextmanager
    def contained(self) -> Iterator[None]:
        """Whatever goes wrong inside fails this request, and no other."""
        try:
            yield
        except Exception as error:
            self.fail(
                str(error) if isinstance(error, GenerationError) else f"{type(error).__name__}: {first_line(error)}"
            )
