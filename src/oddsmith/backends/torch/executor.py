"""The steps that run over the torch backend's cache."""

from collections.abc import Sequence

import torch
from torch import Tensor

from oddsmith.backends.interface import Batch, Network
from oddsmith.backends.paging import BLOCK_SIZE
from oddsmith.backends.torch.cache import TorchCache
from oddsmith.backends.torch.step import TorchStep, packed
from oddsmith.base.arrays import Floats


class TorchExecutor:
    logits_bytes = 12 << 20

    def __init__(self, network: Network, cache: TorchCache, captures_graphs: bool) -> None:
        self.network, self.cache, self.captures_graphs = network, cache, captures_graphs
        self.device = cache.memory.device

    def prepare(self, pages: int, copies: Sequence[tuple[int, int]]) -> None:
        self.cache.copy(copies)

    def step(self, batch: Batch) -> TorchStep:
        array = packed(batch, len(batch.token_ids), self.cache)
        return TorchStep(torch.from_numpy(array).to(self.device), self.cache, batch.spans)

    def forward(self, batch: Batch) -> None:
        self.run(self.step(batch))

    def run(self, step: TorchStep) -> None:
        self.cache.hidden[step.slots // BLOCK_SIZE, step.slots % BLOCK_SIZE] = self.network.hidden_states(step)

    def logits(self, slots: Sequence[int]) -> Sequence[Tensor]:
        logits: Tensor = self.network.logits(self._stored(slots))
        return logits.float().unbind()

    def hidden_states(self, slots: Sequence[int]) -> Floats:
        return self._stored(slots).float().cpu().numpy()

    def _stored(self, slots: Sequence[int]) -> Tensor:
        pages, places = torch.tensor([divmod(slot, BLOCK_SIZE) for slot in slots], device=self.device).T
        return self.cache.hidden[pages, places]
