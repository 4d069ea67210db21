"""The ops protocol on PyTorch tensors."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor
from torch.nn import functional

from oddsmith.backends.interface import BFLOAT16, Activation, AttentionShape, CacheShape, LayerFunction, Span
from oddsmith.backends.torch.attention import BLOCK_SIZE, Layout, Plan, attend, rotated
from oddsmith.base.checks import in_bytes
from oddsmith.base.machine import available_memory
from oddsmith.errors import ModelLoadError, first_line
from oddsmith.logprobs import Floats

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "relu": functional.relu,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
}


class _Linear(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    activation: Callable[[Tensor], Tensor]
    gated: bool


class _Norm(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    epsilon: float
    centered: bool


class TorchOps:
    block_size = BLOCK_SIZE

    def __init__(self, device: str, dtype: str, cache_dtype: str, num_threads: int, gpu_share: float) -> None:
        self.device, self.dtype = torch.device(device), getattr(torch, dtype)
        self.name, self.on_gpu = f"torch-{self.device.type}-{dtype}", self.device.type == "cuda"
        self._cache_dtype = self.dtype if cache_dtype == "auto" else getattr(torch, cache_dtype)
        self._gpu_share = gpu_share
        self._attend: Callable[[Tensor, Plan, Tensor, Tensor], Tensor] = attend
        if self.on_gpu:
            from oddsmith.backends.torch import triton_attention

            self._attend = triton_attention.attend
        torch.set_num_threads(num_threads)

    def memory(self) -> int:
        if not self.on_gpu:
            return available_memory()
        # Of the total, so that a server's two processes agree on it.
        return int(torch.cuda.get_device_properties(self.device).total_memory * self._gpu_share)

    def weight_bytes(self, count: int, stored_bytes: int) -> int:
        return int(count * self.dtype.itemsize)

    def _loaded(self, weights: npt.NDArray[Any]) -> Tensor:
        bits = weights.dtype == BFLOAT16
        tensor = torch.tensor(weights.view(np.int16) if bits else weights)
        return (tensor.view(torch.bfloat16) if bits else tensor).to(self.device, self.dtype)

    def load_linear(
        self,
        parts: Sequence[npt.NDArray[Any]],
        bias: Floats | None,
        activation: Activation = "none",
        gated: bool = False,
        exact: bool = False,
    ) -> _Linear:
        weight = torch.cat([self._loaded(part) for part in parts]) if len(parts) > 1 else self._loaded(parts[0])
        return _Linear(weight, None if bias is None else self._loaded(bias), _ACTIVATIONS[activation], gated)

    def load_norm(self, weight: Floats, bias: Floats | None, epsilon: float, centered: bool) -> _Norm:
        on_device = functools.partial(torch.tensor, device=self.device)
        return _Norm(on_device(weight), None if bias is None else on_device(bias), epsilon, centered)

    def cache_block_bytes(self, shape: CacheShape) -> int:
        return int(2 * shape.layers * BLOCK_SIZE * shape.kv_heads * shape.head_dim * self._cache_dtype.itemsize)

    def new_cache(self, shape: CacheShape, blocks: int) -> Tensor:
        """[layers, keys and values, slots, heads, dimensions]. No slot is read before it is written."""
        size = (shape.layers, 2, blocks * BLOCK_SIZE, shape.kv_heads, shape.head_dim)
        try:
            return torch.empty(size, dtype=self._cache_dtype, device=self.device)
        except RuntimeError as error:
            raise ModelLoadError(
                f"Could not reserve {in_bytes(blocks * self.cache_block_bytes(shape))} on {self.device} "
                f"({first_line(error, 80)}). Lower kv_cache_memory_bytes or gpu_memory_utilization."
            ) from error

    def prepare_cache(self, cache: Tensor, blocks: int, copies: Sequence[tuple[int, int]]) -> None:
        by_block = cache.unflatten(2, (-1, BLOCK_SIZE))  # type: ignore[no-untyped-call]
        for source, target in copies:
            by_block[:, :, target] = by_block[:, :, source]

    def plan_attention(self, shape: AttentionShape, spans: Sequence[Span]) -> Plan:
        return Plan(shape, Layout(spans, self.device))

    def embed(self, layer: _Linear, ids: list[int]) -> Tensor:
        return layer.weight[ids]

    def norm(self, x: Tensor, layer: _Norm) -> Tensor:
        weight, bias, epsilon, centered = layer
        if centered:
            return functional.layer_norm(x.float(), weight.shape, weight, bias, epsilon).to(self.dtype)
        return functional.rms_norm(x.float(), list(weight.shape), weight, epsilon).to(self.dtype)

    def norm_heads(self, qkv: Tensor, shape: AttentionShape, queries: _Norm, keys: _Norm) -> Tensor:
        for heads, norm in zip(_split(qkv, shape), (queries, keys), strict=False):
            heads.copy_(self.norm(heads, norm))
        return qkv

    def linear(self, x: Tensor, layer: _Linear) -> Tensor:
        y = functional.linear(x, layer.weight, layer.bias)
        if not layer.gated:
            return layer.activation(y)
        gates, values = y.chunk(2, dim=1)
        return layer.activation(gates) * values

    def add_linear(self, total: Tensor, x: Tensor, layer: _Linear) -> Tensor:
        return total.add_(self.linear(x, layer))

    def add(self, total: Tensor, x: Tensor) -> Tensor:
        return total.add_(x)

    def fuse(self, layer: Callable[..., Tensor], width: int, shape: AttentionShape) -> LayerFunction:
        return functools.partial(layer, self)

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return torch.tanh(x.float() / cap) * cap

    def attention(self, qkv: Tensor, plan: Plan, cache: Tensor, layer: int) -> Tensor:
        queries, keys, values = _split(qkv, plan.shape)
        return self.attend(rotated(queries, plan), rotated(keys, plan), values, plan, cache[layer]).flatten(1)

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, plan: Plan, cache: Tensor) -> Tensor:
        """On one layer's cache, with each tensor [tokens, heads, dimensions] and already rotated."""
        cache[0, plan.layout.slots], cache[1, plan.layout.slots] = keys.to(cache.dtype), values.to(cache.dtype)
        return self._attend(queries, plan, cache[0], cache[1])

    def to_numpy(self, x: Tensor) -> Floats:
        return x.float().cpu().numpy()

    def from_numpy(self, x: Floats) -> Tensor:
        return torch.from_numpy(x).to(self.device, self.dtype)


def _split(qkv: Tensor, shape: AttentionShape) -> Sequence[Tensor]:
    heads = qkv.view(len(qkv), -1, shape.head_dim)
    return torch.split(heads, [shape.query_heads, shape.kv_heads, shape.kv_heads], dim=1)
