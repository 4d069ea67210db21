"""Where each layer's memory of earlier tokens lies in the cache, whose pages all have one size.

A block of positions has a page for its hidden states and for the layers that attend to everything. Sliding layers are
packed into further pages for each block, and recurrent layers into further pages for each state.
"""

from dataclasses import dataclass
from typing import NamedTuple

from oddsmith.base.arithmetic import round_up

BLOCK_SIZE = 16
"""The positions in one block of the cache."""
WIDEST_VECTOR = 16
"""The native kernels pad each head to a multiple of so many values."""
_ALIGNMENT = 64
_FLOAT_BYTES = 4


class KVPages(NamedTuple):
    """A mixer's keys and values, which grow with each position."""

    kv_heads: int
    head_dim: int
    window: int | None = None


class State(NamedTuple):
    """A recurrent mixer's memory, whose size is fixed."""

    pieces: tuple[int, ...]
    """How many float32 values each has. A piece is never split between pages."""


LayerCache = KVPages | State | None
"""None for a layer that reads another's keys and values."""


class CacheLayout(NamedTuple):
    layers: tuple[LayerCache, ...]
    hidden_size: int
    """Of the final hidden state, from which logits can be made again."""


class Formats(NamedTuple):
    """How a backend stores them."""

    kv_bytes: int
    hidden_bytes: int
    head_multiple: int


class Place(NamedTuple):
    page: int
    """For keys and values, 0 is the block's own page, and its window's follow. For a state, one of its pages."""
    offset: int
    """In bytes."""


@dataclass(frozen=True)
class Paging:
    layout: CacheLayout
    page_bytes: int
    places: tuple[tuple[Place, ...], ...]
    """For each layer: one for its keys and values, or one for each piece of its state."""
    hidden_offset: int
    window: int
    """The widest that has pages of its own, or 0."""
    window_pages: int
    state_pages: int


class _Pages:
    """Pages that fill up as pieces are put into the first with room."""

    def __init__(self, page_bytes: int, first: int) -> None:
        self._page_bytes, self._first = page_bytes, first
        self.used: list[int] = []

    def put(self, size: int) -> Place:
        page = next((page for page, used in enumerate(self.used) if used + size <= self._page_bytes), len(self.used))
        if page == len(self.used):
            self.used.append(0)
        self.used[page] += size
        return Place(self._first + page, self.used[page] - size)


def _sizes(cache: LayerCache, formats: Formats) -> list[int]:
    """The bytes of each of its pieces."""
    if isinstance(cache, KVPages):
        return [2 * BLOCK_SIZE * cache.kv_heads * round_up(cache.head_dim, formats.head_multiple) * formats.kv_bytes]
    return [round_up(piece * _FLOAT_BYTES, _ALIGNMENT) for piece in cache.pieces] if cache else []


def lay_out(layout: CacheLayout, formats: Formats, slides: bool) -> Paging:
    """Unless it `slides`, layers with a window keep every position as the others do."""
    sizes = [_sizes(cache, formats) for cache in layout.layers]
    windows = [cache.window if isinstance(cache, KVPages) and slides else None for cache in layout.layers]
    lasting = [isinstance(cache, KVPages) and not window for cache, window in zip(layout.layers, windows, strict=True)]
    hidden_offset = sum(own[0] for own, lasts in zip(sizes, lasting, strict=True) if lasts)
    block_bytes = round_up(hidden_offset + BLOCK_SIZE * layout.hidden_size * formats.hidden_bytes, _ALIGNMENT)
    page_bytes = max([block_bytes, *(size for own in sizes for size in own)])

    block_page, window_pages, state_pages = _Pages(page_bytes, 0), _Pages(page_bytes, 1), _Pages(page_bytes, 0)
    places = []
    for own, lasts, window in zip(sizes, lasting, windows, strict=True):
        pages = state_pages
        if lasts or window:
            pages = block_page if lasts else window_pages
        places.append(tuple(map(pages.put, own)))
    widest = max(filter(None, windows), default=0)
    return Paging(
        layout, page_bytes, tuple(places), hidden_offset, widest, len(window_pages.used), len(state_pages.used)
    )
