"""The torch backend's cache: one tensor of pages, which each layer sees through a view of its own part."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from oddsmith.backends.paging import BLOCK_SIZE, KVPages, Paging
from oddsmith.backends.torch.tables import BlockTables
from oddsmith.base.checks import in_bytes
from oddsmith.errors import ModelLoadError, first_line


class LayerPages(NamedTuple):
    keys: Tensor
    """[pages, positions, heads, dimensions]"""
    values: Tensor
    page: int
    """Which of a block's pages holds them."""


class TorchCache:
    def __init__(
        self, paging: Paging, pages: int, device: torch.device, dtype: torch.dtype, kv_dtype: torch.dtype
    ) -> None:
        self._places, self.pages_per_block = paging.places, 1 + paging.window_pages
        self.spare_page = pages
        """For rows that only pad a batch."""
        self.memory = _reserve((pages + 1, paging.page_bytes), device)
        self.tables = BlockTables(self.pages_per_block, self.spare_page, device)
        self.hidden = self._view(paging.hidden_offset, dtype, BLOCK_SIZE, paging.layout.hidden_size)
        self.layers: dict[int, LayerPages] = {}
        for layer, cache in enumerate(paging.layout.layers):
            if isinstance(cache, KVPages):
                ((page, offset),) = paging.places[layer]
                both = self._view(offset, kv_dtype, 2, BLOCK_SIZE, cache.kv_heads, cache.head_dim)
                self.layers[layer] = LayerPages(both[:, 0], both[:, 1], page)

    def _view(self, offset: int, dtype: torch.dtype, *shape: int) -> Tensor:
        """The same part of every page."""
        part = self.memory[:, offset : offset + math.prod(shape) * dtype.itemsize]
        return part.view(dtype).view(len(part), *shape)

    def state(self, layer: int, piece: int, pages: Sequence[int], *shape: int) -> Tensor:
        page, offset = self._places[layer][piece]
        return self._view(offset, torch.float32, *shape)[pages[page]]

    def copy(self, copies: Sequence[tuple[int, int]]) -> None:
        origins: dict[int, int] = {}
        for source, target in copies:  # A source may be the target of an earlier copy.
            origins[target] = origins.get(source, source)
        if origins:
            targets, sources = torch.tensor([list(origins), list(origins.values())], device=self.memory.device)
            self.memory[targets] = self.memory[sources]


def _reserve(size: tuple[int, int], device: torch.device) -> Tensor:
    """Nothing in it is read before it is written."""
    try:
        return torch.empty(size, dtype=torch.uint8, device=device)
    except RuntimeError as error:
        raise ModelLoadError(
            f"Could not reserve {in_bytes(math.prod(size))} on {device} "
            f"({first_line(error, 80)}). Lower kv_cache_memory_bytes or gpu_memory_utilization."
        ) from error
