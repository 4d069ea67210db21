"""The native backend's cache, and the steps that run over it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from oddsmith.backends.interface import Batch, Network, Span
from oddsmith.backends.native.kernels import Kernels, Region
from oddsmith.backends.paging import BLOCK_SIZE, Paging
from oddsmith.base.arrays import Floats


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
        self, kernels: Kernels, network: Network, shapes: list[object], paging: Paging, pages: int, dtype: str
    ) -> None:
        self._module, self._pool, self._network, self._shapes = kernels.module, kernels.pool, network, shapes
        # Page by page, not layer by layer: the part in use is then one run of memory.
        self._region = Region(kernels, pages * paging.page_bytes)
        self._pages = self._region.memory.reshape(pages, paging.page_bytes)
        self._cache = self._module.Cache(self._pages, dtype == "float16", paging.places)
        width = paging.layout.hidden_size
        hidden = self._pages[:, paging.hidden_offset :].view(np.float32)
        self._hidden = hidden[:, : BLOCK_SIZE * width].reshape(pages, BLOCK_SIZE, width)

    def prepare(self, pages: int, copies: Sequence[tuple[int, int]]) -> None:
        self._region.touch_up_to(pages * self._pages.strides[0])
        for source, target in copies:
            self._pages[target] = self._pages[source]

    def step(self, batch: Batch) -> NativeStep:
        native = self._module.Step(self._shapes, batch.spans, self._cache, self._pool)
        return NativeStep(batch.token_ids, batch.spans, native)

    def forward(self, batch: Batch) -> None:
        self._hidden[np.divmod(batch.slots, BLOCK_SIZE)] = self._network.hidden_states(self.step(batch))

    def logits(self, slots: Sequence[int]) -> list[Floats]:
        return list(self._network.logits(self.hidden_states(slots)))

    def hidden_states(self, slots: Sequence[int]) -> Floats:
        states: Floats = self._hidden[np.divmod(slots, BLOCK_SIZE)]
        return states
