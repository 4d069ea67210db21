"""The backend on PyTorch tensors."""

from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor

from oddsmith.backends.interface import Activation, AttentionShape, CacheLayout, LayerFunction, Linear, Network
from oddsmith.backends.torch.attention import PagedAttention
from oddsmith.backends.torch.executor import TorchExecutor
from oddsmith.backends.torch.ops import TorchExperts, TorchLinear, TorchNorm
from oddsmith.backends.torch.sampler import TorchSampler
from oddsmith.backends.weights import Weight
from oddsmith.base.arrays import Floats


class TorchBackend:
    def __init__(self, device: str, dtype: str, cache_dtype: str, num_threads: int) -> None:
        self.device = torch.device(device)
        self.dtype: torch.dtype = getattr(torch, dtype)
        self.cache_dtype: torch.dtype = getattr(torch, cache_dtype)
        self.sampler = TorchSampler()
        self._attention = PagedAttention
        if self.device.type == "cuda":
            from oddsmith.backends.torch.triton_attention import TritonAttention

            self._attention = TritonAttention
        torch.set_num_threads(num_threads)

    def _loaded(self, weight: Weight) -> Tensor:
        if weight.format == "bfloat16":
            return torch.tensor(weight.data.view(np.int16)).view(torch.bfloat16).to(self.device, self.dtype)
        return torch.tensor(weight.data).to(self.device, self.dtype)

    def _vector(self, values: Floats | None, dtype: torch.dtype = torch.float32) -> Tensor | None:
        return None if values is None else torch.tensor(values, dtype=dtype, device=self.device)

    def linear(
        self,
        parts: Sequence[Weight],
        bias: Floats | None,
        activation: Activation = "none",
        gated: bool = False,
        exact: bool = False,
    ) -> TorchLinear:
        loaded = [self._loaded(part) for part in parts]
        weight = torch.cat(loaded) if len(loaded) > 1 else loaded[0]
        return TorchLinear(weight, self._vector(bias, self.dtype), activation, gated)

    def norm(self, weight: Floats, bias: Floats | None, epsilon: float, centered: bool) -> TorchNorm:
        return TorchNorm(torch.tensor(weight, device=self.device), self._vector(bias), epsilon, centered)

    def attention(self, shape: AttentionShape, layer: int) -> PagedAttention:
        return self._attention(shape, layer, self.device)

    def experts(
        self, router: Linear, experts: Sequence[tuple[Linear, Linear]], chosen: int, normalized: bool
    ) -> TorchExperts:
        return TorchExperts(router, experts, chosen, normalized)

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return torch.tanh(x.float() / cap) * cap

    def compile(self, function: LayerFunction, width: int) -> LayerFunction:
        return function

    def embed(self, table: Linear, ids: Sequence[int]) -> Tensor:
        return cast(TorchLinear, table).weight[ids].to(self.dtype)

    def executor(self, network: Network, layout: CacheLayout, blocks: int) -> TorchExecutor:
        return TorchExecutor(network, layout, blocks, self.device, self.dtype, self.cache_dtype)
