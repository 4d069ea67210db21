"""The cache's entries: which pages each has, who holds it, and which prefix it continues.

A block only ever grows. Sequences can therefore share one that is partly full, each seeing as much
of it as is its own. The first to go on appends in place, and the others copy.
"""

import bisect
import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Protocol

from oddsmith.base.sequences import shared_length

_ORDER = attrgetter("tokens", "id")


@dataclass(eq=False, slots=True)
class Block:
    """The keys and values of some positions, or a recurrent state after them."""

    index: "Index"
    pages: list[int]
    id: int
    """Its first page."""
    holders: int = 1
    claimed: int = 0
    """The positions that are written, or that the current step will write."""
    prefix: bytes = b""
    """Names all that comes before the block."""
    tokens: tuple[int, ...] = ()
    """What is written, and so can be found."""
    key: bytes = b""
    """Once it is full, the prefix of the blocks that follow it."""


def _key(domain: bytes, value: bytes) -> bytes:
    """Each kind of value has a domain of its own, so no salt can spell the key of a block or of another root."""
    return hashlib.sha256(domain + b"\0" + value).digest()


def shared_root(salt: str | None, epoch: int = 0) -> bytes:
    """Nothing from one epoch can be found in another."""
    return _key(b"unsalted %d" % epoch, b"") if salt is None else _key(b"salt %d" % epoch, salt.encode())


def adapted_root(root: bytes, adapter_digest: str) -> bytes:
    return _key(b"adapter", root + adapter_digest.encode())


def private_root(request_id: int) -> bytes:
    return _key(b"request", str(request_id).encode())


def key_after(prefix: bytes, tokens: Sequence[int]) -> bytes:
    return _key(b"block", prefix + array("i", tokens).tobytes())


class Index(Protocol):
    """Finds the entries of one kind by what they hold."""

    pages_each: int

    def forget(self, block: Block) -> None: ...

    def is_worth_keeping(self, block: Block) -> bool:
        """Whether it can be found, and no other entry serves as well."""


class BlockIndex:
    """For keys and values, of which any start is of use."""

    def __init__(self, pages_each: int) -> None:
        self.pages_each = pages_each
        self._by_prefix: dict[bytes, list[Block]] = {}
        """Sorted, so the best match for any tokens is next to where they would go."""

    def publish(self, block: Block, prefix: bytes, tokens: Sequence[int]) -> None:
        """Says what a block now holds."""
        self.forget(block)
        block.prefix, block.tokens = prefix, tuple(tokens)
        bisect.insort(self._by_prefix.setdefault(prefix, []), block, key=_ORDER)

    def closest(self, prefix: bytes, tokens: Sequence[int]) -> tuple[Block | None, int]:
        """The block that holds the longest start of `tokens`, and that start's length."""
        siblings, wanted = self._by_prefix.get(prefix, []), tuple(tokens)
        at = bisect.bisect_left(siblings, (wanted, 0), key=_ORDER)
        best, longest = None, 0
        for block in siblings[max(0, at - 1) : at + 1]:
            if (shared := shared_length(wanted, block.tokens)) > longest:
                best, longest = block, shared
        return best, longest

    def is_worth_keeping(self, block: Block) -> bool:
        if not block.tokens:
            return False
        siblings = self._by_prefix[block.prefix]
        at = bisect.bisect_left(siblings, _ORDER(block), key=_ORDER)
        neighbours = siblings[max(0, at - 1) : at + 2]
        return not any(other is not block and other.tokens[: len(block.tokens)] == block.tokens for other in neighbours)

    def forget(self, block: Block) -> None:
        if block.tokens:
            siblings = self._by_prefix[block.prefix]
            del siblings[bisect.bisect_left(siblings, _ORDER(block), key=_ORDER)]
            if not siblings:
                del self._by_prefix[block.prefix]
            block.tokens = ()


class StateIndex:
    """For recurrent states, each of which is of use at just one position. Of two alike, it knows the first."""

    def __init__(self, pages_each: int) -> None:
        self.pages_each = pages_each
        self._by_prefix: dict[bytes, dict[tuple[int, ...], Block]] = {}

    def publish(self, state: Block, prefix: bytes, tokens: Sequence[int]) -> None:
        """Says which tokens a state now follows."""
        self.forget(state)
        if self._by_prefix.setdefault(prefix, {}).setdefault(tuple(tokens), state) is state:
            state.prefix, state.tokens = prefix, tuple(tokens)

    def within(self, prefix: bytes, tokens: Sequence[int]) -> list[Block]:
        """The states after each start of `tokens`, latest first."""
        if not (siblings := self._by_prefix.get(prefix)):
            return []
        starts = (tuple(tokens[:length]) for length in range(len(tokens), 0, -1))
        return [siblings[start] for start in starts if start in siblings]

    def is_worth_keeping(self, block: Block) -> bool:
        return bool(block.tokens)

    def forget(self, block: Block) -> None:
        if block.tokens:
            siblings = self._by_prefix[block.prefix]
            del siblings[block.tokens]
            if not siblings:
                del self._by_prefix[block.prefix]
            block.tokens = ()


class PagePool:
    """All pages have one size, so entries of every kind share one budget and one order of eviction."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.held = 0
        self.touched = 0
        """Pages below this have been used."""
        self._empty: list[int] = []
        self._cached: OrderedDict[Block, None] = OrderedDict()
        """Held by no one, and kept until the room is needed. Least recently used first."""

    @property
    def available(self) -> int:
        return self.capacity - self.held

    def allocate(self, index: Index) -> Block:
        pages = [self._empty_page() for _ in range(index.pages_each)]
        self.held += len(pages)
        return Block(index, pages, pages[0])

    def hold(self, block: Block) -> None:
        if not block.holders:
            del self._cached[block]
            self.held += len(block.pages)
        block.holders += 1

    def release(self, block: Block, *, keep: bool) -> None:
        block.holders -= 1
        if block.holders:
            return
        self.held -= len(block.pages)
        if keep and block.index.is_worth_keeping(block):
            self._cached[block] = None
        else:
            self._discard(block)

    def _empty_page(self) -> int:
        """One whose memory is touched already, else a new one, else one of the stalest entry in the cache."""
        if not self._empty and self.touched < self.capacity:
            self.touched += 1
            return self.touched - 1
        if not self._empty:
            self._discard(self._cached.popitem(last=False)[0])
        return self._empty.pop()

    def _discard(self, block: Block) -> None:
        block.index.forget(block)
        self._empty += reversed(block.pages)
