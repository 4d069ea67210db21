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
Copies = list[tuple[int, int]]
"""(source, target) pages, to copy in this order before anything is written."""


@dataclass(eq=False)
class Sequence(Generic[Source]):
    """A place in the cache for tokens that its source owns."""

    source: Source
    rank: Rank
    root: bytes
    """Sequences share blocks only if they have the same root."""
    cacheable: float = math.inf
    """Blocks that start within this many tokens stay in the prefix cache after it."""
    prompt_length: int = 0
    computed: int = 0
    blocks: list[Block] = field(default_factory=list)
    table: list[int] = field(default_factory=list)
    """The ids of `blocks` at its last step. The runner keeps it up, so a backend can keep a copy."""
    windows: list[Block] = field(default_factory=list)
    """The sliding layers' part of its last blocks."""
    state: Block | None = None
    """The recurrent layers' state after the computed tokens."""
    saves: dict[int, Block] = field(default_factory=dict)
    """More states that the current step writes, by how many tokens they follow: snapshots, and a draft's."""
    stops: set[int] = field(default_factory=set)
    """The positions at which other sequences are likely to start from it."""

    @property
    def token_ids(self) -> list[int]:
        return self.source.token_ids

    @property
    def gap(self) -> int:
        return len(self.source.token_ids) - self.computed

    @property
    def first_window(self) -> int:
        """The index in `blocks` at which `windows` starts."""
        return len(self.blocks) - len(self.windows)

    @property
    def held(self) -> list[Block]:
        states = [] if self.state is None else [self.state]
        return [*self.blocks, *self.windows, *states, *self.saves.values()]

    def blocks_at(self, index: int) -> list[Block]:
        """A block, and its part in the sliding layers."""
        if not self.windows:
            return [self.blocks[index]]
        return [self.blocks[index], self.windows[index - self.first_window]]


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
    copies: Copies = field(default_factory=list)
