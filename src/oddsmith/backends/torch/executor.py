"""The torch backend's cache, and the steps that run over it."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from oddsmith.backends.interface import BLOCK_SIZE, Batch, CacheLayout, Network
from oddsmith.backends.torch.step import SpanStep, TorchStep
from oddsmith.base.checks import in_bytes
from oddsmith.errors import ModelLoadError, first_line


def _reserve(size: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """No slot is read before it is written."""
    try:
        return torch.empty(size, dtype=dtype, device=device)
    except RuntimeError as error:
        raise ModelLoadError(
            f"Could not reserve {in_bytes(math.prod(size) * dtype.itemsize)} on {device} "
            f"({first_line(error, 80)}). Lower kv_cache_memory_bytes or gpu_memory_utilization."
        ) from error


@dataclass
class TorchExecutor:
    network: Network
    layout: CacheLayout
    blocks: int
    device: torch.device
    dtype: torch.dtype
    cache_dtype: torch.dtype
    captures_graphs: bool

    logits_bytes = 12 << 20

    def __post_init__(self) -> None:
        self.spare_slot = self.blocks * BLOCK_SIZE
        """It lies in a block of its own, for rows that only pad a batch."""
        blocks, slots, layers = self.blocks + 1, self.spare_slot + BLOCK_SIZE, self.layout.layers
        # Layers of one shape share a tensor, so that a block is copied for all of them at once.
        stores = {
            pages: _reserve((count, 2, slots, *pages), self.cache_dtype, self.device)
            for pages, count in Counter(layers).items()
        }
        unused = {pages: iter(store) for pages, store in stores.items()}
        self.pages = [next(unused[pages]) for pages in layers]
        self._hidden = _reserve((slots, self.layout.hidden_size), self.dtype, self.device)
        self._by_block = [store.view(-1, blocks, BLOCK_SIZE * math.prod(pages)) for pages, store in stores.items()]
        self._by_block.append(self._hidden.view(1, blocks, -1))

    def prepare(self, blocks: int, copies: Sequence[tuple[int, int]]) -> None:
        origins: dict[int, int] = {}
        for source, target in copies:  # A source may be the target of an earlier copy.
            origins[target] = origins.get(source, source)
        if origins:
            targets, sources = torch.tensor([list(origins), list(origins.values())], device=self.device)
            for store in self._by_block:
                store[:, targets] = store[:, sources]

    def step(self, batch: Batch) -> TorchStep:
        return SpanStep(batch, self.pages)

    def forward(self, batch: Batch) -> None:
        self.run(self.step(batch))

    def run(self, step: TorchStep) -> None:
        self._hidden[step.slots] = self.network.hidden_states(step)

    def logits(self, slots: Sequence[int]) -> Sequence[Tensor]:
        logits: Tensor = self.network.logits(self._hidden[torch.tensor(slots, device=self.device)])
        return logits.float().unbind()
