"""The linear layers that adapters can change, and which of the checkpoint's modules each output came from."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from oddsmith.backends.interface import Adapters, Linear, LoadedAdapter
from oddsmith.backends.weights import LowRank
from oddsmith.base.arrays import Indexes


class Origin(NamedTuple):
    """Consecutive outputs of a layer, which are these rows of one module."""

    module: str
    rows: Indexes


class _Site(NamedTuple):
    origins: list[Origin]
    inputs: int


class AdapterSites:
    def __init__(self, adapters: Adapters) -> None:
        self._adapters = adapters
        self._sites: list[_Site] = []
        self.select = adapters.select

    def attach(self, linear: Linear, origins: list[Origin], inputs: int) -> Linear:
        self._sites.append(_Site(origins, inputs))
        return self._adapters.attach(linear, len(self._sites) - 1)

    def load(self, factors: Mapping[str, LowRank]) -> LoadedAdapter:
        changes = {
            number: list(_runs(site, factors))
            for number, site in enumerate(self._sites)
            if any(origin.module in factors for origin in site.origins)
        }
        return self._adapters.load(changes)


def _runs(site: _Site, factors: Mapping[str, LowRank]) -> Iterator[LowRank]:
    for module, rows in site.origins:
        if module in factors:
            yield LowRank(factors[module].up[rows], factors[module].down)
        else:
            yield LowRank(np.empty((len(rows), 0), np.float32), np.empty((0, site.inputs), np.float32))
