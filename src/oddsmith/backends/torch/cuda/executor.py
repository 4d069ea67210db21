"""Steps on CUDA. Launching a model's kernels from Python takes longer than running them, so steps replay graphs."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from oddsmith.backends.interface import Batch
from oddsmith.backends.torch.executor import TorchExecutor
from oddsmith.backends.torch.step import TorchStep, packed

# A batch is padded to the next of these sizes. Larger ones keep the GPU busy without a graph.
GRAPH_ROWS = (16, 32, 48, 64, 96, 128, 192, 256, 384, 512)


class _Graph(NamedTuple):
    inputs: Tensor
    graph: torch.cuda.CUDAGraph


class CudaExecutor(TorchExecutor):
    logits_bytes = 128 << 20

    @cached_property
    def _graphs(self) -> dict[tuple[int, int], _Graph]:
        """By their rows, and by the length of the block tables, whose address they hold."""
        return {}

    def forward(self, batch: Batch) -> None:
        with torch.cuda.device(self.cache.memory.get_device()):  # Triton launches on the current device.
            rows = next((size for size in GRAPH_ROWS if size >= len(batch.token_ids)), None)
            if self.captures_graphs and rows:
                self._replay(batch, rows)
            else:
                super().forward(batch)

    def logits(self, slots: Sequence[int]) -> Sequence[Tensor]:
        with torch.cuda.device(self.cache.memory.get_device()):
            return super().logits(slots)

    def _replay(self, batch: Batch, rows: int) -> None:
        array = torch.from_numpy(packed(batch, rows, self.cache))
        key = rows, len(self.cache.tables.entries)
        if known := self._graphs.get(key):
            known.inputs.copy_(array, non_blocking=True)
            known.graph.replay()
            return
        inputs = array.to(self.device)
        self.run(TorchStep(inputs, self.cache, ()))  # This does the step's work, and compiles the kernels.
        self._graphs[key] = _Graph(inputs, self._captured(inputs))

    def _captured(self, inputs: Tensor) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, *self._capturing, capture_error_mode="thread_local"):
            self.run(TorchStep(inputs, self.cache, ()))
        return graph

    @cached_property
    def _capturing(self) -> tuple["torch.cuda._POOL_HANDLE", torch.cuda.Stream]:
        """Graphs share their memory, since only one runs at a time."""
        return torch.cuda.graph_pool_handle(), torch.cuda.Stream()  # type: ignore[no-untyped-call]
