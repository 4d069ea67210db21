"""The native backend's cache, and the steps that run over it."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from oddsmith.backends.interface import BLOCK_SIZE, Batch, CacheLayout, KVPages, Network, Span
from oddsmith.backends.native.kernels import Kernels, Region
from oddsmith.base.arithmetic import round_up
from oddsmith.base.arrays import Floats
from oddsmith.base.machine import reserve

_WIDEST_VECTOR = 16


def page_items(pages: KVPages) -> int:
    """A layer's part of one block. The kernels pad each head to whole vectors."""
    return pages.kv_heads * 2 * BLOCK_SIZE * round_up(pages.head_dim, _WIDEST_VECTOR)


@dataclass
class NativeStep:
    token_ids: list[int]
    spans: list[Span]
    native: object

    @property
    def positions(self) -> list[int]:
        return [span.start + offset for span in self.spans for offset in range(span.length)]


class NativeExecutor:
    logits_bytes = 12 << 20

    def __init__(
        self, kernels: Kernels, network: Network, shapes: list[object], layout: CacheLayout, blocks: int, dtype: str
    ) -> None:
        self._module, self._network, self._shapes = kernels.module, network, shapes
        *self._offsets, items = itertools.accumulate(map(page_items, layout.layers), initial=0)
        item = np.dtype(np.uint16 if dtype == "float16" else np.float32)
        # Block by block, not layer by layer: the part in use is then one run of pages.
        self._region = Region(kernels, blocks * items * item.itemsize)
        self._pages = self._region.memory.view(item).reshape(blocks, items)
        hidden = reserve(blocks * BLOCK_SIZE * layout.hidden_size * 4).view(np.float32)
        self._hidden = hidden.reshape(-1, layout.hidden_size)
        self._hidden_by_block = hidden.reshape(blocks, -1)

    def prepare(self, blocks: int, copies: Sequence[tuple[int, int]]) -> None:
        self._region.touch_up_to(blocks * self._pages.strides[0])
        for source, target in copies:
            self._pages[target] = self._pages[source]
            self._hidden_by_block[target] = self._hidden_by_block[source]

    def step(self, batch: Batch) -> NativeStep:
        native = self._module.Step(self._shapes, batch.spans, self._pages, self._offsets)
        return NativeStep(batch.token_ids, batch.spans, native)

    def forward(self, batch: Batch) -> None:
        self._hidden[batch.slots] = self._network.hidden_states(self.step(batch))

    def logits(self, slots: Sequence[int]) -> list[Floats]:
        return list(self._network.logits(self._hidden[slots]))
