"""The backend on the CPU kernels. Its ops are classes of csrc/bindings/, and its tensors are NumPy arrays."""

import dataclasses
from collections.abc import Sequence
from typing import cast

import numpy as np
import numpy.typing as npt

from oddsmith.backends.interface import (
    Activation,
    Attention,
    AttentionShape,
    CacheLayout,
    Experts,
    LayerFunction,
    Linear,
    Network,
    Norm,
    Tensor,
)
from oddsmith.backends.native.executor import NativeExecutor, NativeStep
from oddsmith.backends.native.kernels import Kernels, Region
from oddsmith.backends.native.sampler import NativeSampler
from oddsmith.backends.weights import FloatWeight, Weight, as_floats
from oddsmith.base.arithmetic import round_up
from oddsmith.base.arrays import Floats

# Matrices lie end to end in regions of at least this size, so that small ones share huge pages.
_REGION_BYTES = 1 << 30
_CACHE_LINE = 64


class NativeBackend:
    def __init__(self, kernels: Kernels, quantization: str | None = None, cache_dtype: str = "float32") -> None:
        self._kernels, self._module, self._pool = kernels, kernels.module, kernels.pool
        self._cache_dtype = cache_dtype
        self._arithmetic = "float"
        if quantization:
            self._arithmetic = "int8_dot" if self._module.has_byte_dot() else "int8"
        self._weights: Region | None = None
        self._used = 0
        self._shapes: dict[AttentionShape, object] = {}
        """The kernels' own form of each. A step plans once for all layers of one shape."""
        self.sampler = NativeSampler(kernels)

    def _allocate(self, size: int) -> npt.NDArray[np.uint8]:
        if self._weights is None or self._used + size > len(self._weights.memory):
            self._weights, self._used = Region(self._kernels, max(size, _REGION_BYTES)), 0
        start, self._used = self._used, self._used + round_up(size, _CACHE_LINE)
        self._weights.touch_up_to(self._used)
        return self._weights.memory[start : start + size]

    def linear(
        self,
        parts: Sequence[Weight],
        bias: Floats | None,
        activation: Activation = "none",
        gated: bool = False,
        exact: bool = False,
    ) -> Linear:
        parts = [as_floats(part) for part in parts]
        if len({part.format for part in parts}) > 1:
            parts = [FloatWeight("float32", part.widened()) for part in parts]
        module, rows, inputs = self._module, sum(len(part.data) for part in parts), parts[0].data.shape[1]
        arithmetic = module.Arithmetic["float" if exact else self._arithmetic]
        outputs = rows // 2 if gated else rows
        matrix = module.Matrix(module.WeightType[parts[0].format], arithmetic, outputs, inputs, gated, self._allocate)
        first = 0
        for part in parts:
            self._pool.pack(matrix, first, part.data)
            first += len(part.data)
        return cast(Linear, module.Linear(matrix, bias, module.Activation[activation]))

    def norm(self, weight: Floats, bias: Floats | None, epsilon: float, centered: bool) -> Norm:
        return cast(Norm, self._module.Norm(weight, bias, epsilon, centered))

    def attention(self, shape: AttentionShape, layer: int) -> Attention:
        if shape not in self._shapes:
            with_zeros = dataclasses.replace(shape, window=shape.window or 0, soft_cap=shape.soft_cap or 0)
            self._shapes[shape] = self._module.AttentionShape(*vars(with_zeros).values())
        return cast(Attention, self._module.Attention(self._shapes[shape], list(self._shapes).index(shape), layer))

    def experts(
        self, router: Linear, experts: Sequence[tuple[Linear, Linear]], chosen: int, normalized: bool
    ) -> Experts:
        return cast(Experts, self._module.Experts(router, experts, chosen, normalized))

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return self._module.soft_cap(x, cap)

    def compile(self, function: LayerFunction, width: int) -> LayerFunction:
        program, pool = self._module.Program(lambda x: function(x, None), [width]), self._pool

        def run(x: Floats, step: NativeStep | None) -> Floats:
            result: Floats | None = program.run(pool, [x], step and step.native)
            return x if result is None else result

        return run

    def embed(self, table: Linear, ids: Sequence[int]) -> Tensor:
        return self._pool.embed(table, ids)

    def executor(self, network: Network, layout: CacheLayout, blocks: int) -> NativeExecutor:
        return NativeExecutor(self._kernels, network, list(self._shapes.values()), layout, blocks, self._cache_dtype)
