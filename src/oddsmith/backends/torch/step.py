"""A batch on the device: its tokens, and where they lie in the paged cache."""

import itertools
from collections.abc import Callable, Hashable
from typing import TypeVar, cast

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from oddsmith.backends.interface import Batch

_Shared = TypeVar("_Shared")


class TorchStep:
    def __init__(self, token_ids: Tensor, positions: Tensor, slots: Tensor, pages: list[Tensor]) -> None:
        """`pages` has [keys and values, slots, heads, dimensions] for each layer."""
        self.token_ids, self.positions, self.slots, self.pages = token_ids, positions, slots, pages
        self._shared: dict[Hashable, object] = {}

    def shared(self, key: Hashable, build: Callable[[], _Shared]) -> _Shared:
        """What the first layer to need it builds for all."""
        if key not in self._shared:
            self._shared[key] = build()
        return cast(_Shared, self._shared[key])


class SpanStep(TorchStep):
    """Keeps its spans on the host, for attention in plain PyTorch."""

    def __init__(self, batch: Batch, pages: list[Tensor]) -> None:
        self.spans, self._device = batch.spans, pages[0].device
        self.first_rows = list(itertools.accumulate((span.length for span in batch.spans), initial=0))
        positions = [position for span in batch.spans for position in range(span.start, span.start + span.length)]
        super().__init__(self.tensor(batch.token_ids), self.tensor(positions), self.tensor(batch.slots), pages)

    def tensor(self, values: npt.ArrayLike) -> Tensor:
        return torch.as_tensor(np.asarray(values), device=self._device)
