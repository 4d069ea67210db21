"""The ops protocol on the native kernels. Tensors are NumPy arrays."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from oddsmith.backends.interface import BFLOAT16, Activation, AttentionShape, CacheShape, LayerFunction, Span, widen
from oddsmith.backends.native.kernels import Kernels
from oddsmith.base.machine import available_memory, reserve
from oddsmith.logprobs import Floats

# Matrices lie end to end in regions of at least this size, so that small ones share huge pages.
_REGION_BYTES = 1 << 30
_HUGE_PAGE = 2 << 20


class _Linear(NamedTuple):
    matrix: Any
    bias: Floats | None
    activation: Any


class _Region:
    """Reserved memory, faulted in by all threads just ahead of its use."""

    def __init__(self, kernels: Kernels, size: int) -> None:
        self.memory = reserve(size)
        self._pool, self._touched = kernels.pool, 0
        self._stride = min(kernels.num_threads, 16) * _HUGE_PAGE

    def touch_up_to(self, end: int) -> None:
        if end > self._touched:
            start, self._touched = self._touched, end + -end % self._stride
            self._pool.touch(self.memory[start : self._touched])


class _Cache(NamedTuple):
    region: _Region
    blocks: npt.NDArray[Any]


class _Tracer:
    """Writes a layer's ops into a program. Its tensors are numbers."""

    def __init__(self, program: Any, shape: AttentionShape) -> None:
        self._program, self._shape = program, shape
        self.cache_layer = 0

    def norm(self, x: int, layer: tuple[Any, ...]) -> Any:
        return self._program.norm(x, *layer)

    def norm_heads(self, qkv: int, shape: AttentionShape, queries: Any, keys: Any) -> int:
        _norm_heads(self._program, qkv, shape, queries, keys)
        return qkv

    def linear(self, x: int, layer: _Linear) -> Any:
        return self._program.linear(x, *layer)

    def add_linear(self, total: int, x: int, layer: _Linear) -> int:
        self._program.add_linear(total, x, layer.matrix, layer.bias)
        return total

    def add(self, total: int, x: int) -> int:
        self._program.add(total, x)
        return total

    def attention(self, qkv: int, plan: None, cache: None, layer: int) -> Any:
        self.cache_layer = layer
        return self._program.attention(qkv, self._shape.query_heads * self._shape.head_dim)


def _norm_heads(target: Any, qkv: Any, shape: AttentionShape, queries: Any, keys: Any) -> None:
    target.norm_heads(qkv, 0, shape.query_heads, *queries)
    target.norm_heads(qkv, shape.query_heads, shape.kv_heads, *keys)


class NativeOps:
    on_gpu = False

    def __init__(self, kernels: Kernels, quantization: str | None = None, cache_dtype: str = "auto") -> None:
        self._kernels, self._module, self._pool = kernels, kernels.module, kernels.pool
        self.block_size: int = kernels.module.BLOCK_SIZE
        self._weights: _Region | None = None
        self._used = 0
        self._arithmetic = "float" if not quantization else "int8_dot" if self._module.has_byte_dot() else "int8"
        halves = cache_dtype == "float16"
        self._cache_item = np.dtype(np.uint16 if halves else np.float32)
        self._attention = self._pool.attention_on_halves if halves else self._pool.attention
        self.name = "-".join([kernels.isa, *["int8"] * bool(quantization), *["kv16"] * halves])

    def memory(self) -> int:
        return available_memory()

    def weight_bytes(self, count: int, stored_bytes: int) -> int:
        return stored_bytes if self._arithmetic == "float" else count * 17 // 16

    def _allocate(self, size: int) -> npt.NDArray[np.uint8]:
        if self._weights is None or self._used + size > len(self._weights.memory):
            self._weights, self._used = _Region(self._kernels, max(size, _REGION_BYTES)), 0
        start, self._used = self._used, self._used + size + -size % 64
        self._weights.touch_up_to(self._used)
        return self._weights.memory[start : start + size]

    def load_linear(
        self,
        parts: Sequence[npt.NDArray[Any]],
        bias: Floats | None,
        activation: Activation = "none",
        gated: bool = False,
        exact: bool = False,
    ) -> _Linear:
        if len({part.dtype for part in parts}) > 1:
            parts = [widen(part) for part in parts]
        outputs = sum(map(len, parts)) // (2 if gated else 1)
        weight_type = self._module.WeightType["bfloat16" if parts[0].dtype == BFLOAT16 else parts[0].dtype.name]
        arithmetic = self._module.Arithmetic["float" if exact else self._arithmetic]
        matrix = self._module.Matrix(weight_type, arithmetic, outputs, parts[0].shape[1], gated, self._allocate)
        first = 0
        for part in parts:
            self._pool.pack(matrix, first, part)
            first += len(part)
        return _Linear(matrix, bias, self._module.Activation[activation])

    def load_norm(self, weight: Floats, bias: Floats | None, epsilon: float, centered: bool) -> tuple[Any, ...]:
        return weight, bias, epsilon, centered

    def cache_block_bytes(self, shape: CacheShape) -> int:
        page: int = self._module.Heads(1, 1, shape.head_dim, 1, 0, 0).page
        return shape.layers * shape.kv_heads * 2 * page * self._cache_item.itemsize

    def new_cache(self, shape: CacheShape, blocks: int) -> _Cache:
        # Block by block, not layer by layer: the part in use is then one run of pages.
        region = _Region(self._kernels, blocks * self.cache_block_bytes(shape))
        return _Cache(region, region.memory.view(self._cache_item).reshape(blocks, shape.layers, shape.kv_heads, 2, -1))

    def prepare_cache(self, cache: _Cache, blocks: int, copies: Sequence[tuple[int, int]]) -> None:
        cache.region.touch_up_to(blocks * cache.blocks.strides[0])
        for source, target in copies:
            cache.blocks[target] = cache.blocks[source]

    def plan_attention(self, shape: AttentionShape, spans: Sequence[Span]) -> Any:
        sizes = shape.query_heads, shape.kv_heads, shape.head_dim
        heads = self._module.Heads(*sizes, shape.scale, shape.window or 0, shape.soft_cap or 0)
        return self._module.AttentionPlan(heads, spans, shape.rotary_frequencies, shape.rotary_scale)

    def embed(self, layer: _Linear, ids: list[int]) -> Any:
        return self._pool.embed(layer.matrix, ids)

    def norm(self, x: Floats, layer: tuple[Any, ...]) -> Any:
        return self._pool.norm(x, *layer)

    def norm_heads(self, qkv: Floats, shape: AttentionShape, queries: Any, keys: Any) -> Floats:
        _norm_heads(self._pool, qkv, shape, queries, keys)
        return qkv

    def soft_cap(self, x: Floats, cap: float) -> Floats:
        self._pool.soft_cap(x, cap)
        return x

    def linear(self, x: Floats, layer: _Linear) -> Any:
        return self._pool.linear(x, *layer)

    def add_linear(self, total: Floats, x: Floats, layer: _Linear) -> Floats:
        self._pool.add_linear(total, x, layer.matrix, layer.bias)
        return total

    def attention(self, qkv: Floats, plan: Any, cache: _Cache, layer: int) -> Any:
        return self._attention(qkv, plan, cache.blocks, layer)

    def add(self, total: Floats, x: Floats) -> Floats:
        total += x
        return total

    def fuse(self, layer: Callable[..., Any], width: int, shape: AttentionShape) -> LayerFunction:
        program = self._module.Program(width)
        result = layer(tracer := _Tracer(program, shape), 0, None, None)
        assert result == 0, "A layer adds to its input."
        run = program.run if self._cache_item == np.float32 else program.run_on_halves
        pool, cache_layer = self._pool, tracer.cache_layer

        def fused(x: Floats, plan: Any, cache: _Cache) -> Floats:
            run(pool, x, plan, cache.blocks, cache_layer)
            return x

        return fused

    def to_numpy(self, x: Floats) -> Floats:
        return x

    def from_numpy(self, x: Floats) -> Floats:
        return x
