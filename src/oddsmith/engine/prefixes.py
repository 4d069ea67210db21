"""The prefix cache's lookup: how much of a text need not be computed again."""

from collections.abc import Iterator
from typing import NamedTuple

from oddsmith.engine.blocks import Block, BlockIndex, StateIndex, key_after
from oddsmith.engine.footprint import Footprint
from oddsmith.engine.sequence import Sequence, Source


class Match(NamedTuple):
    """What a sequence needs in order to go on after `length` tokens."""

    length: int
    blocks: list[Block]
    windows: list[Block]
    state: Block | None
    seen: int
    """How many of the tokens have been computed before. A state or a window may be lacking for that many."""


class _Window(NamedTuple):
    block: Block | None
    matched: int
    """How many of its tokens match."""
    unbroken_from: int
    """The first of the whole blocks that lead up to it."""


class PrefixCache:
    def __init__(self, footprint: Footprint) -> None:
        self._footprint, self._size = footprint, footprint.block_size
        self.blocks = BlockIndex(1)
        self.windows = BlockIndex(footprint.window_pages)
        self.states = StateIndex(footprint.state_pages)

    def publish_blocks(self, sequence: Sequence[Source], start: int, end: int) -> None:
        """Opens the blocks that hold these positions to other sequences."""
        for index in range(start // self._size, self._footprint.blocks_for(end)):
            block, (prefix, tokens) = sequence.blocks[index], self._contents(sequence, index, end)
            self.blocks.publish(block, prefix, tokens)
            if len(tokens) == self._size:
                block.key = key_after(prefix, tokens)
            if sequence.windows:
                self.windows.publish(sequence.windows[index - sequence.first_window], prefix, tokens)

    def publish_state(self, sequence: Sequence[Source], state: Block, position: int) -> None:
        self.states.publish(state, *self._contents(sequence, (position - 1) // self._size, position))

    def _contents(self, sequence: Sequence[Source], index: int, end: int) -> tuple[bytes, list[int]]:
        prefix = sequence.blocks[index - 1].key if index else sequence.root
        return prefix, sequence.token_ids[index * self._size : min(end, (index + 1) * self._size)]

    def find(self, root: bytes, tokens: list[int]) -> Match:
        """The longest start of `tokens` after which a sequence can go on."""
        blocks, seen = self._longest_chain(root, tokens)
        if not (self._footprint.window or self._footprint.state_pages):
            return Match(seen, blocks, [], None, seen)
        tokens = tokens[:seen]
        windows = list(self._windows_of(blocks, tokens)) if self._footprint.window else []
        for index in reversed(range(len(blocks))):
            for count, state in self._resumable_within(index, blocks[index].prefix, tokens, windows):
                length = index * self._size + count
                in_view = windows[self._footprint.first_window_block(length) : index + 1]
                return Match(length, blocks[: index + 1], [each.block for each in in_view if each.block], state, seen)
        return Match(0, [], [], None, seen)

    def _longest_chain(self, prefix: bytes, tokens: list[int]) -> tuple[list[Block], int]:
        blocks: list[Block] = []
        length = 0
        while length == len(blocks) * self._size:
            block, shared = self.blocks.closest(prefix, tokens[length : length + self._size])
            if block is None:
                break
            blocks.append(block)
            length, prefix = length + shared, block.key
        return blocks, length

    def _tokens_of(self, index: int, tokens: list[int]) -> list[int]:
        return tokens[index * self._size : (index + 1) * self._size]

    def _windows_of(self, blocks: list[Block], tokens: list[int]) -> Iterator[_Window]:
        unbroken_from = 0
        for index, block in enumerate(blocks):
            window, count = self.windows.closest(block.prefix, self._tokens_of(index, tokens))
            yield _Window(window, count, unbroken_from)
            if count < self._size:
                unbroken_from = index + 1

    def _resumable_within(
        self, index: int, prefix: bytes, tokens: list[int], windows: list[_Window]
    ) -> Iterator[tuple[int, Block | None]]:
        """After how many tokens of this block a sequence could go on, and from which state. Latest first."""
        places: list[tuple[int, Block | None]]
        if self._footprint.state_pages:
            places = [
                (len(state.tokens), state) for state in self.states.within(prefix, self._tokens_of(index, tokens))
            ]
        else:
            places = [(windows[index].matched, None)]
        for count, state in places:
            if not windows or self._window_covers(windows[index], index, count):
                yield count, state

    def _window_covers(self, window: _Window, index: int, count: int) -> bool:
        first_needed = self._footprint.first_window_block(index * self._size + count)
        return 0 < count <= window.matched and window.unbroken_from <= first_needed
