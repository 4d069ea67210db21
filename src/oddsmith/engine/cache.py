"""What each sequence holds of the cache, and what it leaves there for others.

Keys and values of full attention stay for every position. A sliding window and a recurrent state move on, and a later
sequence can only start where they were kept. So they are kept at a sequence's stops, the positions at which another
is likely to branch off it: where a waiting one does, where it branched off itself, and near the end of its prompt.
"""

from dataclasses import replace
from typing import Generic

from oddsmith.base.arithmetic import round_up
from oddsmith.engine.blocks import Block, PagePool
from oddsmith.engine.footprint import Footprint
from oddsmith.engine.prefixes import Match, PrefixCache
from oddsmith.engine.sequence import Copies, Rank, Sequence, Source

WORTH_SHARING = 8
"""Fewer tokens than this are not worth a wait, nor a snapshot."""
# The next turn of a chat repeats this one's prompt, but for a few tokens that opened the reply.
_REPLY_OPENING = 8
# Windows cost little more for a range of stops than for one, so any of so many tokens at a prompt's end may change.
_PROMPT_TAIL = 512
_LEAST_SNAPSHOT_INTERVAL = 256


class Cache(Generic[Source]):
    def __init__(self, pages: int, footprint: Footprint) -> None:
        self.pool, self.footprint = PagePool(pages), footprint
        self._prefixes, self._size = PrefixCache(footprint), footprint.block_size
        self._pages_per_block = 1 + footprint.window_pages
        # Regular snapshots take no more room than the blocks between them.
        self._snapshot_interval = max(_LEAST_SNAPSHOT_INTERVAL, footprint.state_pages * self._size)

    @property
    def needs_stops(self) -> bool:
        return bool(self.footprint.window or self.footprint.state_pages)

    def find(self, sequence: Sequence[Source]) -> Match:
        return self._prefixes.find(sequence.root, sequence.token_ids)

    def resume(self, sequence: Sequence[Source], match: Match) -> None:
        sequence.blocks, sequence.windows, sequence.state = match.blocks, match.windows, match.state
        sequence.computed, sequence.table = match.length, []
        self._hold_all(sequence)
        if not self.needs_stops:
            return
        sequence.stops.add(match.length)
        if match.seen >= match.length + WORTH_SHARING and match.seen <= sequence.cacheable:
            sequence.stops.add(match.seen)
        if WORTH_SHARING <= sequence.prompt_length - _REPLY_OPENING <= sequence.cacheable:
            sequence.stops.add(sequence.prompt_length - _REPLY_OPENING)

    def fork(self, sequence: Sequence[Source], source: Source, rank: Rank) -> Sequence[Source]:
        """Another sequence that holds the same."""
        blocks, windows, stops = sequence.blocks[:], sequence.windows[:], set(sequence.stops)
        fork = replace(sequence, source=source, rank=rank, blocks=blocks, windows=windows, stops=stops, saves={})
        fork.table = []
        self._hold_all(fork)
        return fork

    def pages_needed(self, sequence: Sequence[Source], end: int) -> int:
        """Beyond what it holds, to be computed up to `end`."""
        footprint = self.footprint
        blocks = footprint.blocks_for(end) - len(sequence.blocks)
        needed = blocks + footprint.window_pages * min(blocks, footprint.most_window_blocks - len(sequence.windows))
        if sequence.state is None or sequence.state.holders > 1:
            needed += footprint.state_pages
        for held in (sequence.blocks, sequence.windows):
            if self._has_other_tokens(sequence, held) and held[-1].holders > 1:
                needed += len(held[-1].pages)
        return needed

    def room_after(self, sequence: Sequence[Source], end: int) -> int:
        """How many more tokens it could claim."""
        return (len(sequence.blocks) + self.pool.available // self._pages_per_block) * self._size - end

    def make_writable(self, sequence: Sequence[Source], copies: Copies) -> None:
        """Gives it its own copy of whatever it would overwrite that is still of use."""
        used = sequence.computed % self._size
        for held in (sequence.blocks, sequence.windows):
            if self._has_other_tokens(sequence, held):
                held[-1] = self._own(held[-1], self._is_cacheable(sequence, len(sequence.blocks) - 1), copies)
                held[-1].index.forget(held[-1])
                held[-1].claimed = used
        if sequence.state is not None:
            sequence.state = self._own(sequence.state, self._is_stop(sequence, sequence.computed), copies)
        elif self.footprint.state_pages:
            sequence.state = self.pool.allocate(self._prefixes.states)

    def claim(self, sequence: Sequence[Source], start: int, end: int) -> None:
        """Takes the blocks for positions that the step will write."""
        while len(sequence.blocks) * self._size < end:
            sequence.blocks.append(self.pool.allocate(self._prefixes.blocks))
            if self.footprint.window:
                sequence.windows.append(self.pool.allocate(self._prefixes.windows))
        for index in range(start // self._size, len(sequence.blocks)):
            for block in sequence.blocks_at(index):
                block.claimed = max(block.claimed, min(self._size, end - index * self._size))

    def claim_draft(self, sequence: Sequence[Source], end: int, count: int) -> bool:
        """Takes room for guessed tokens after `end`, if there is any. A state is saved after each, to go back to."""
        blocks = self.footprint.blocks_for(end + count) - len(sequence.blocks)
        if blocks * self._pages_per_block + count * self.footprint.state_pages > self.pool.available:
            return False
        self.claim(sequence, end, end + count)
        if sequence.state is not None:
            for position in range(end + 1, end + count + 1):
                sequence.saves[position] = self.pool.allocate(self._prefixes.states)
        return True

    def claim_snapshots(self, sequence: Sequence[Source], start: int, end: int) -> None:
        """Has the step save its state at each stop that it passes, as far as there is room."""
        if sequence.state is None:
            return
        regular = range(round_up(start + 1, self._snapshot_interval), end, self._snapshot_interval)
        for position in sorted({*sequence.stops, *regular}):
            has_room = self.pool.available >= self.footprint.state_pages
            if start < position < end and self._is_stop(sequence, position) and has_room:
                sequence.saves[position] = self.pool.allocate(self._prefixes.states)

    def mark_computed(self, sequence: Sequence[Source], end: int) -> None:
        """Opens what it holds to other sequences, up to `end`, and lets go of what it has passed."""
        if end == sequence.computed:
            return
        self._prefixes.publish_blocks(sequence, sequence.computed, end)
        if sequence.state is not None:
            if drafted := sequence.saves.pop(end, None):
                self.pool.release(sequence.state, keep=self._is_stop(sequence, sequence.computed))
                sequence.state = drafted
            self._prefixes.publish_state(sequence, sequence.state, end)
            for position in [position for position in sequence.saves if position < end]:
                self._prefixes.publish_state(sequence, sequence.saves[position], position)
                self.pool.release(sequence.saves.pop(position), keep=True)
        sequence.computed = end
        if self.footprint.window:
            self._slide(sequence)

    def drop_draft(self, sequence: Sequence[Source]) -> None:
        """Gives back what was claimed beyond the computed tokens. No one else has seen it."""
        self._drop_saves(sequence)
        while len(sequence.blocks) > self.footprint.blocks_for(sequence.computed):
            self._release_last(sequence)
        for held in (sequence.blocks, sequence.windows):
            if held:
                held[-1].claimed = len(held[-1].tokens)

    def release(self, sequence: Sequence[Source]) -> None:
        self._drop_saves(sequence)
        if sequence.state is not None:
            keep = sequence.computed <= sequence.cacheable or sequence.computed in sequence.stops
            self.pool.release(sequence.state, keep=keep)
        # From the end, so that a block is evicted before the ones it follows.
        while sequence.blocks:
            self._release_last(sequence)
        sequence.computed, sequence.state = 0, None

    def _hold_all(self, sequence: Sequence[Source]) -> None:
        for block in sequence.held:
            self.pool.hold(block)

    def _has_other_tokens(self, sequence: Sequence[Source], held: list[Block]) -> bool:
        """Whether the last of these goes on with someone else's tokens, where the sequence is about to write."""
        used = sequence.computed % self._size
        return bool(used and held and sequence.gap) and held[-1].claimed > used

    def _own(self, block: Block, keep: bool, copies: Copies) -> Block:
        """The block itself, unless someone else holds it, or it should stay in the cache and there is room."""
        if block.holders == 1 and not (keep and block.tokens and self.pool.available >= len(block.pages)):
            return block
        copy = self.pool.allocate(block.index)
        copies += zip(block.pages, copy.pages, strict=True)
        self.pool.release(block, keep=keep)
        return copy

    def _is_cacheable(self, sequence: Sequence[Source], index: int) -> bool:
        return index * self._size < sequence.cacheable

    def _is_stop(self, sequence: Sequence[Source], position: int) -> bool:
        is_regular = position % self._snapshot_interval == 0 and position <= sequence.cacheable
        return is_regular or position in sequence.stops

    def _is_seen_from_a_stop(self, sequence: Sequence[Source], index: int) -> bool:
        first_seen, start = self.footprint.first_window_block, index * self._size
        tail = sequence.prompt_length - _PROMPT_TAIL
        if first_seen(tail) <= index and start < min(sequence.prompt_length, sequence.cacheable):
            return True
        return any(first_seen(stop) <= index and start < stop for stop in sequence.stops)

    def _slide(self, sequence: Sequence[Source]) -> None:
        for index in range(sequence.first_window, self.footprint.first_window_block(sequence.computed)):
            self.pool.release(sequence.windows.pop(0), keep=self._is_seen_from_a_stop(sequence, index))

    def _drop_saves(self, sequence: Sequence[Source]) -> None:
        while sequence.saves:
            self.pool.release(sequence.saves.popitem()[1], keep=False)

    def _release_last(self, sequence: Sequence[Source]) -> None:
        keep = self._is_cacheable(sequence, len(sequence.blocks) - 1)
        if sequence.windows:
            self.pool.release(sequence.windows.pop(), keep=keep)
        self.pool.release(sequence.blocks.pop(), keep=keep)
