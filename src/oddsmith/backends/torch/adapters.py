"""LoRA adapters in PyTorch. Their factors are linear layers, so they repeat wherever those do."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

import torch
from torch import Tensor

from oddsmith.backends.interface import Linear
from oddsmith.backends.torch.ops import TorchLinear
from oddsmith.backends.weights import LowRank
from oddsmith.base.arrays import Floats


class _Run(NamedTuple):
    outputs: slice
    up: TorchLinear
    down: TorchLinear


TorchAdapter = dict[int, list[_Run]]


class TorchAdapters:
    def __init__(self, linear_type: type[TorchLinear], device: torch.device, dtype: torch.dtype) -> None:
        self._linear_type, self._device, self._dtype = linear_type, device, dtype
        self._groups: list[tuple[TorchAdapter, Tensor]] = []
        self.are_attached = False

    def attach(self, linear: Linear, site: int) -> "AdaptedLinear":
        self.are_attached = True
        return AdaptedLinear(cast(TorchLinear, linear), site, self)

    def load(self, changes: Mapping[int, Sequence[LowRank]]) -> TorchAdapter:
        return {site: list(self._runs(runs)) for site, runs in changes.items()}

    def select(self, groups: Sequence[tuple[TorchAdapter, list[int]]]) -> None:
        self._groups = [(adapter, torch.tensor(rows, device=self._device)) for adapter, rows in groups if adapter]

    def selected(self, site: int) -> Iterator[tuple[_Run, Tensor]]:
        """Each with its rows."""
        return ((run, rows) for adapter, rows in self._groups for run in adapter.get(site, ()))

    def _runs(self, runs: Sequence[LowRank]) -> Iterator[_Run]:
        bounds = itertools.pairwise(itertools.accumulate((len(run.up) for run in runs), initial=0))
        for (first, end), (up, down) in zip(bounds, runs, strict=True):
            if len(down):
                yield _Run(slice(first, end), self._layer(up), self._layer(down))

    def _layer(self, weight: Floats) -> TorchLinear:
        return self._linear_type(torch.tensor(weight, dtype=self._dtype, device=self._device), None, "none", False)


@dataclass
class AdaptedLinear:
    base: TorchLinear
    site: int
    adapters: TorchAdapters

    def __call__(self, x: Tensor) -> Tensor:
        return self.base(x, self._terms(x))

    def add_to(self, total: Tensor, x: Tensor) -> Tensor:
        return self.base.add_to(total, x, self._terms(x))

    def _terms(self, x: Tensor) -> Tensor | None:
        """The layer's own kernel adds them, so a row without an adapter keeps the bits of the plain model."""
        if not (selected := list(self.adapters.selected(self.site))):
            return None
        terms = x.new_zeros((len(x), len(self.base.weight)))
        for run, rows in selected:
            terms[rows, run.outputs] = run.up(run.down(x[rows]))
        return terms

    def multiply_into(self, product: Tensor, x: Tensor) -> Tensor:
        return product.mul_(self(x))

    def add_to_embedding(self, embedded: Tensor, ids: Sequence[int]) -> Tensor:
        for run, rows in self.adapters.selected(self.site):
            weights = run.up.weight[torch.as_tensor(ids, device=rows.device)[rows]]
            embedded[rows] += type(run.down)(run.down.weight.T, None, "none", False)(weights)
        return embedded
