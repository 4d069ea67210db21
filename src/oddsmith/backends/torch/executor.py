"""The torch backend's cache, and the steps that run over it."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from oddsmith.backends.interface import BLOCK_SIZE, Batch, CacheLayout, Network
from oddsmith.backends.torch.step import TorchStep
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


class TorchExecutor:
    def __init__(
        self,
        network: Network,
        layout: CacheLayout,
        blocks: int,
        device: torch.device,
        dtype: torch.dtype,
        cache_dtype: torch.dtype,
    ) -> None:
        self._network, self._device = network, device
        self.logits_bytes = 128 << 20 if device.type == "cuda" else 12 << 20
        slots = blocks * BLOCK_SIZE
        # Layers of one shape share a tensor, so that a block is copied for all of them at once.
        shapes = {pages: layout.layers.count(pages) for pages in layout.layers}
        stores = {pages: _reserve((count, 2, slots, *pages), cache_dtype, device) for pages, count in shapes.items()}
        unused = {pages: iter(store) for pages, store in stores.items()}
        self._pages = [next(unused[pages]) for pages in layout.layers]
        self._hidden = _reserve((slots, layout.hidden_size), dtype, device)
        self._by_block = [store.view(-1, blocks, BLOCK_SIZE * math.prod(pages)) for pages, store in stores.items()]
        self._by_block.append(self._hidden.view(1, blocks, -1))

    def prepare(self, blocks: int, copies: Sequence[tuple[int, int]]) -> None:
        origins: dict[int, int] = {}
        for source, target in copies:  # A source may be the target of an earlier copy.
            origins[target] = origins.get(source, source)
        if origins:
            targets, sources = torch.tensor([list(origins), list(origins.values())], device=self._device)
            for store in self._by_block:
                store[:, targets] = store[:, sources]

    def step(self, batch: Batch) -> TorchStep:
        return TorchStep(batch, self._pages)

    def forward(self, batch: Batch) -> None:
        self.run(self.step(batch))

    def run(self, step: TorchStep) -> None:
        self._hidden[step.slots] = self._network.hidden_states(step)

    def logits(self, slots: Sequence[int]) -> Sequence[Tensor]:
        logits: Tensor = self._network.logits(self._hidden[torch.tensor(slots, device=self._device)])
        return logits.float().unbind()
