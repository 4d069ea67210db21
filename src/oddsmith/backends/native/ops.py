"""The ops protocol on the native kernels. Tensors are NumPy arrays."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from oddsmith._machine import reserve
from oddsmith.backends.native.kernels import Kernels
from oddsmith.backends.ops import Activation, AttentionShape, Span
from oddsmith.logprobs import Floats

# Matrices lie end to end in regions of at least this size, so that small ones share huge pages.
_REGION_BYTES = 256 << 20


class _Linear(NamedTuple):
    matrix: Any
    bias: Floats | None
    activation: Any


class NativeOps:
    def __init__(self, kernels: Kernels) -> None:
        self._module, self._pool = kernels.module, kernels.pool
        self.block_size: int = kernels.module.BLOCK_SIZE
        self._region = np.empty(0, np.uint8)

    def _allocate(self, size: int) -> npt.NDArray[np.uint8]:
        size += -size % 64
        if size > len(self._region):
            self._region = reserve(max(size, _REGION_BYTES))
        memory, self._region = self._region[:size], self._region[size:]
        return memory

    def load_linear(
        self,
        parts: Sequence[npt.NDArray[Any]],
        bias: Floats | None,
        activation: Activation = "none",
        gated: bool = False,
    ) -> _Linear:
        if len({part.dtype for part in parts}) > 1:
            parts = [part.astype(np.float32) for part in parts]
        outputs = sum(map(len, parts)) // (2 if gated else 1)
        weight_type = self._module.WeightType[parts[0].dtype.name]
        matrix = self._module.Matrix(weight_type, outputs, parts[0].shape[1], gated, self._allocate)
        first = 0
        for part in parts:
            # bfloat16 cannot cross the buffer protocol, and packing only moves bits.
            self._pool.pack(matrix, first, part.view(f"u{part.itemsize}"))
            first += len(part)
        return _Linear(matrix, bias, self._module.Activation[activation])

    def load_norm(self, weight: Floats, bias: Floats | None, epsilon: float, centered: bool) -> tuple[Any, ...]:
        return weight, bias, epsilon, centered

    def _heads(self, shape: AttentionShape) -> Any:
        return self._module.Heads(shape.query_heads, shape.kv_heads, shape.head_dim, shape.scale)

    def cache_block_bytes(self, shape: AttentionShape, layers: int) -> int:
        return int(layers * shape.kv_heads * 2 * self._heads(shape).page * 4)

    def new_cache(self, shape: AttentionShape, layers: int, blocks: int) -> Floats:
        # Block by block, not layer by layer: the part in use is then one run of pages.
        memory = reserve(blocks * self.cache_block_bytes(shape, layers))
        return memory.view(np.float32).reshape(blocks, layers, shape.kv_heads, 2, -1)

    def copy_block(self, cache: Floats, source: int, target: int) -> None:
        cache[target] = cache[source]

    def plan_attention(self, shape: AttentionShape, spans: Sequence[Span]) -> Any:
        return self._module.AttentionPlan(self._heads(shape), spans, shape.rotary_frequencies)

    def embed(self, layer: _Linear, ids: list[int]) -> Any:
        return self._pool.embed(layer.matrix, ids)

    def norm(self, x: Floats, layer: tuple[Any, ...]) -> Any:
        return self._pool.norm(x, *layer)

    def linear(self, x: Floats, layer: _Linear) -> Any:
        return self._pool.linear(x, *layer)

    def add_linear(self, total: Floats, x: Floats, layer: _Linear) -> Floats:
        self._pool.add_linear(total, x, layer.matrix, layer.bias)
        return total

    def attention(self, qkv: Floats, plan: Any, cache: Floats, layer: int) -> Any:
        return self._pool.attention(qkv, plan, cache, layer)

    def to_numpy(self, x: Floats) -> Floats:
        return x

    def from_numpy(self, x: Floats) -> Floats:
        return x
