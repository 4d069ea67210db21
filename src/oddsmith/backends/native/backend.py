"""The backend on the CPU kernels. Its ops are classes of csrc/bindings/, and its tensors are NumPy arrays."""

import dataclasses
from collections.abc import Sequence
from typing import cast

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
from oddsmith.backends.native.kernels import Kernels
from oddsmith.backends.native.packer import Packer
from oddsmith.backends.native.sampler import NativeSampler
from oddsmith.backends.weights import Weight
from oddsmith.base.arrays import Floats


class NativeBackend:
    def __init__(
        self,
        kernels: Kernels,
        quantization: str | None = None,
        cache_dtype: str = "float32",
        activation_dtype: str = "float32",
    ) -> None:
        self._kernels, self._module, self._pool = kernels, kernels.module, kernels.pool
        self._cache_dtype = cache_dtype
        self._packer = Packer(kernels, rounds_weights=quantization == "int8", rounds_inputs=activation_dtype == "int8")
        self._shapes: dict[AttentionShape, object] = {}
        """The kernels' own form of each. A step plans once for all layers of one shape."""
        self.sampler = NativeSampler(kernels)

    def linear(
        self,
        parts: Sequence[Weight],
        bias: Floats | None,
        activation: Activation = "none",
        gated: bool = False,
        exact: bool = False,
    ) -> Linear:
        matrices = self._packer.matrices(parts, gated, exact)
        return cast(Linear, self._module.Linear(matrices, gated, bias, self._module.Activation[activation]))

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
