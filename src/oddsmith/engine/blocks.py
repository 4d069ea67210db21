"""The blocks of the KV cache: who holds them, and which prefix each continues.

A block only ever grows. Sequences can therefore share one that is partly full, each seeing as much
of it as is its own. The first to go on appends in place, and the others copy.
"""

import bisect
import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

from oddsmith.base.arithmetic import ceil_div
from oddsmith.base.sequences import shared_length


@dataclass(eq=False, slots=True)
class Block:
    id: int
    holders: int = 0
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


def shared_root(salt: str | None) -> bytes:
    return _key(b"unsalted", b"") if salt is None else _key(b"salt", salt.encode())


def private_root(request_id: int) -> bytes:
    return _key(b"request", str(request_id).encode())


class BlockPool:
    def __init__(self, capacity: int, block_size: int) -> None:
        self.capacity, self.block_size = capacity, block_size
        self._blocks: list[Block] = []
        self._empty: list[Block] = []
        self._cached: OrderedDict[Block, None] = OrderedDict()
        """Held by no one, and kept until the room is needed. Least recently used first."""
        self._by_prefix: dict[bytes, list[tuple[tuple[int, ...], int]]] = {}
        """Sorted (tokens, id), so the best match for any tokens is next to where they would go."""

    @property
    def held(self) -> int:
        return self.touched - len(self._empty) - len(self._cached)

    @property
    def touched(self) -> int:
        return len(self._blocks)

    @property
    def available(self) -> int:
        return self.capacity - self.held

    def blocks_for(self, tokens: int) -> int:
        return ceil_div(tokens, self.block_size)

    def allocate(self) -> Block:
        """An empty block: one whose memory is touched already, else a new one, else the stalest in the cache."""
        if self._empty:
            block = self._empty.pop()
        elif self.touched < self.capacity:
            block = Block(self.touched)
            self._blocks.append(block)
        else:
            block, _ = self._cached.popitem(last=False)
            self._forget(block)
        block.holders, block.claimed = 1, 0
        return block

    def hold(self, block: Block) -> None:
        if not block.holders:
            del self._cached[block]
        block.holders += 1

    def release(self, block: Block, *, keep: bool) -> None:
        block.holders -= 1
        if block.holders:
            return
        if keep and block.tokens and not self._is_redundant(block):
            self._cached[block] = None
        else:
            self._forget(block)
            self._empty.append(block)

    def publish(self, block: Block, prefix: bytes, tokens: Sequence[int]) -> None:
        """Says what a block now holds."""
        self._forget(block)
        block.prefix, block.tokens = prefix, tuple(tokens)
        bisect.insort(self._by_prefix.setdefault(prefix, []), (block.tokens, block.id))
        if len(tokens) == self.block_size:
            block.key = _key(b"block", prefix + array("i", tokens).tobytes())

    def find(self, prefix: bytes, tokens: Sequence[int]) -> tuple[list[Block], int]:
        """The blocks that hold the longest known start of `tokens`, and its length."""
        blocks, length = [], 0
        while siblings := self._by_prefix.get(prefix):
            wanted = tuple(tokens[length : length + self.block_size])
            at = bisect.bisect_left(siblings, (wanted,))
            shared, best = max((shared_length(wanted, held), id) for held, id in siblings[max(0, at - 1) : at + 1])
            if shared:
                blocks.append(self._blocks[best])
                length += shared
            if shared < self.block_size:
                break
            prefix = blocks[-1].key
        return blocks, length

    def _is_redundant(self, block: Block) -> bool:
        siblings = self._by_prefix[block.prefix]
        at = bisect.bisect_left(siblings, (block.tokens, block.id))
        neighbours = siblings[max(0, at - 1) : at + 2]
        return any(id != block.id and held[: len(block.tokens)] == block.tokens for held, id in neighbours)

    def _forget(self, block: Block) -> None:
        if block.tokens:
            siblings = self._by_prefix[block.prefix]
            del siblings[bisect.bisect_left(siblings, (block.tokens, block.id))]
            if not siblings:
                del self._by_prefix[block.prefix]
            block.tokens = ()
