"""What the scheduler works on, and what it gives."""

import math
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, Protocol, TypeVar

from oddsmith.engine.blocks import Block


class Rank(NamedTuple):
    """Lower goes first."""

    priority: int
    caller: int
    """Callers take turns. One caller's requests go in order of arrival."""
    request: int
    serial: int = 0

    @property
    def group(self) -> tuple[int, int]:
        return self.priority, self.caller


class HasTokens(Protocol):
    token_ids: list[int]


Source = TypeVar("Source", bound=HasTokens)


@dataclass(eq=False)
class Sequence(Generic[Source]):
    """A place in the cache for tokens that its source owns."""

    source: Source
    rank: Rank
    root: bytes
    """Sequences share blocks only if they have the same root."""
    cacheable: float = math.inf
    """Blocks that start within this many tokens stay in the prefix cache after it."""
    blocks: list[Block] = field(default_factory=list)
    computed: int = 0

    @property
    def token_ids(self) -> list[int]:
        return self.source.token_ids

    @property
    def gap(self) -> int:
        return len(self.source.token_ids) - self.computed


class Work(NamedTuple, Generic[Source]):
    sequence: Sequence[Source]
    start: int
    length: int
    """0 for a sequence that was found whole in the prefix cache."""
    draft: tuple[int, ...] = ()
    """Guessed tokens, computed after the real ones. They are no part of the sequence until they are accepted."""


@dataclass
class Schedule(Generic[Source]):
    budget: int
    work: list[Work[Source]] = field(default_factory=list)
    copies: list[tuple[int, int]] = field(default_factory=list)
    """(source, target) blocks, to copy in this order before anything is written."""
