"""LoRA adapters on the CPU kernels."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from oddsmith.backends.interface import Linear
from oddsmith.backends.native.kernels import CACHE_LINE, Kernels
from oddsmith.backends.weights import LowRank
from oddsmith.base.arithmetic import ceil_div
from oddsmith.base.arrays import Floats


class NativeAdapter(NamedTuple):
    packed: object
    changes: Mapping[int, Sequence[LowRank]]


class NativeAdapters:
    def __init__(self, kernels: Kernels) -> None:
        self._module = kernels.module
        self._groups: Sequence[tuple[NativeAdapter, list[int]]] = ()
        self.selection: object = None
        """The groups, as the kernels take them."""

    def attach(self, linear: Any, site: int) -> Linear:
        return cast(Linear, linear.at_site(site))

    def load(self, changes: Mapping[int, Sequence[LowRank]]) -> NativeAdapter:
        packed = [
            (site, [(len(up), self._in_panels(down), self._in_panels(up)) for up, down in runs])
            for site, runs in changes.items()
        ]
        return NativeAdapter(self._module.Adapter(packed), changes)

    def select(self, groups: Sequence[tuple[NativeAdapter, list[int]]]) -> None:
        packed = [(adapter.packed, rows) for adapter, rows in groups]
        self._groups, self.selection = groups, self._module.Selection(packed) if groups else None

    def add_to_embedding(self, embedded: Floats, table: Any, ids: Sequence[int]) -> None:
        for adapter, rows in self._groups:
            for up, down in adapter.changes.get(table.site, ()):
                # Term by term, since BLAS would sum in another order on each CPU.
                terms = zip(up[np.take(ids, rows)].T, down, strict=True)
                embedded[rows] += sum(np.outer(weights, direction) for weights, direction in terms)

    def _in_panels(self, factor: Floats) -> Floats:
        """From [outputs, inputs] to [panels, inputs, outputs of a panel], starting on a cache line."""
        (outputs, inputs), width = factor.shape, self._module.FACTOR_PANEL
        panels = ceil_div(outputs, width)
        padded = np.pad(factor, [(0, panels * width - outputs), (0, 0)]).reshape(panels, width, inputs)
        memory = np.empty(padded.nbytes + CACHE_LINE, np.uint8)
        aligned = memory[-memory.ctypes.data % CACHE_LINE :][: padded.nbytes]
        packed = aligned.view(np.float32).reshape(panels, inputs, width)
        packed[...] = padded.swapaxes(1, 2)
        return packed
