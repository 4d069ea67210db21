"""The backend on PyTorch tensors."""

from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor

from oddsmith.backends.interface import (
    Activation,
    AttentionShape,
    ConvolutionShape,
    DeltaShape,
    LayerFunction,
    Linear,
    Network,
    Routing,
)
from oddsmith.backends.paging import Paging
from oddsmith.backends.torch.adapters import AdaptedLinear, TorchAdapters
from oddsmith.backends.torch.attention import PagedAttention
from oddsmith.backends.torch.cache import TorchCache
from oddsmith.backends.torch.executor import TorchExecutor
from oddsmith.backends.torch.ops import TorchExperts, TorchLinear, TorchNorm
from oddsmith.backends.torch.recurrent import TorchConvolution, TorchDeltaRule
from oddsmith.backends.torch.sampler import TorchSampler
from oddsmith.backends.weights import FloatWeight, Weight, as_floats
from oddsmith.base.arrays import Floats


def as_tensor(weight: FloatWeight) -> Tensor:
    if weight.format == "bfloat16":
        return torch.tensor(weight.data.view(np.int16)).view(torch.bfloat16)
    return torch.tensor(weight.data)


class TorchBackend:
    linear_type = TorchLinear
    norm_type = TorchNorm
    attention_type = PagedAttention
    executor_type = TorchExecutor

    def __init__(self, device: str, dtype: str, cache_dtype: str, captures_graphs: bool = False) -> None:
        self.device = torch.device(device)
        self.dtype: torch.dtype = getattr(torch, dtype)
        self.cache_dtype: torch.dtype = getattr(torch, cache_dtype)
        self.captures_graphs = captures_graphs
        """An op that asks the host what to do next turns this off."""
        self.sampler = TorchSampler()
        self.adapters = TorchAdapters(self.linear_type, self.device, self.dtype)

    def weight_type(self, stored: torch.dtype) -> torch.dtype:
        return self.dtype

    def _loaded(self, weight: FloatWeight) -> Tensor:
        stored = as_tensor(weight)
        return stored.to(self.device, self.weight_type(stored.dtype))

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
        loaded = [self._loaded(as_floats(part)) for part in parts]
        weight = torch.cat(loaded) if len(loaded) > 1 else loaded[0]
        return self.linear_type(weight, self._vector(bias, self.dtype), activation, gated)

    def norm(self, weight: Floats, bias: Floats | None, epsilon: float, centered: bool) -> TorchNorm:
        return self.norm_type(torch.tensor(weight, device=self.device), self._vector(bias), epsilon, centered)

    def attention(self, shape: AttentionShape, layer: int, sinks: Floats | None = None) -> PagedAttention:
        return self.attention_type(shape, layer, self._vector(sinks), self.device)

    def convolution(self, shape: ConvolutionShape, layer: int, weight: Floats, bias: Floats | None) -> TorchConvolution:
        self.captures_graphs = False
        return TorchConvolution(shape, layer, torch.tensor(weight, device=self.device), self._vector(bias))

    def delta_rule(self, shape: DeltaShape, layer: int, rates: Floats, biases: Floats) -> TorchDeltaRule:
        self.captures_graphs = False
        return TorchDeltaRule(shape, layer, *(torch.tensor(each, device=self.device) for each in (rates, biases)))

    def experts(self, experts: Sequence[tuple[Linear, Linear]], routing: Routing) -> TorchExperts:
        self.captures_graphs = False
        return TorchExperts(experts, routing, self._vector(routing.bias), self._vector(routing.scales))

    def columns(self, x: Tensor, first: int, count: int) -> Tensor:
        return x[:, first : first + count].clone()

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return torch.tanh(x.float() / cap) * cap

    def compile(self, function: LayerFunction, *widths: int) -> LayerFunction:
        return function

    def embed(self, table: Linear, ids: Sequence[int]) -> Tensor:
        if isinstance(table, AdaptedLinear):
            return table.add_to_embedding(self.embed(table.base, ids), ids)
        return cast(TorchLinear, table).weight[ids].to(self.dtype)

    def executor(self, network: Network, paging: Paging, pages: int) -> TorchExecutor:
        cache = TorchCache(paging, pages, self.device, self.dtype, self.cache_dtype)
        return self.executor_type(network, cache, self.captures_graphs and not self.adapters.are_attached)
