"""The backend on the CPU kernels. Its ops are classes of csrc/bindings/, and its tensors are NumPy arrays."""

import dataclasses
from collections.abc import Sequence
from typing import cast

from oddsmith.backends.interface import (
    Activation,
    Attention,
    AttentionShape,
    Convolution,
    ConvolutionShape,
    DeltaRule,
    DeltaShape,
    Experts,
    LayerFunction,
    Linear,
    Network,
    Norm,
    Routing,
    Tensor,
)
from oddsmith.backends.native.adapters import NativeAdapters
from oddsmith.backends.native.executor import NativeExecutor, NativeStep
from oddsmith.backends.native.kernels import Kernels
from oddsmith.backends.native.packer import Packer
from oddsmith.backends.native.sampler import NativeSampler
from oddsmith.backends.paging import Paging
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
        self.kernels, self._module, self._pool = kernels, kernels.module, kernels.pool
        self._cache_dtype = cache_dtype
        self._packer = Packer(kernels, rounds_weights=quantization == "int8", rounds_inputs=activation_dtype == "int8")
        self._shapes: dict[AttentionShape, object] = {}
        """The kernels' own form of each. A step plans once for all layers of one shape."""
        self.sampler = NativeSampler(kernels)
        self.adapters = NativeAdapters(kernels)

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

    def attention(self, shape: AttentionShape, layer: int, sinks: Floats | None = None) -> Attention:
        if shape not in self._shapes:
            neutral = dataclasses.replace(
                shape, window=shape.window or 0, soft_cap=shape.soft_cap or 0, query_growth=shape.query_growth or (0, 1)
            )
            self._shapes[shape] = self._module.AttentionShape(*vars(neutral).values())
        plan = list(self._shapes).index(shape)
        return cast(Attention, self._module.Attention(self._shapes[shape], plan, layer, sinks))

    def convolution(self, shape: ConvolutionShape, layer: int, weight: Floats, bias: Floats | None) -> Convolution:
        activation = self._module.Activation[shape.activation]
        return cast(Convolution, self._module.Convolution(layer, weight, bias, activation))

    def delta_rule(self, shape: DeltaShape, layer: int, rates: Floats, biases: Floats) -> DeltaRule:
        return cast(DeltaRule, self._module.DeltaRule(*vars(shape).values(), layer, rates, biases))

    def experts(self, experts: Sequence[tuple[Linear, Linear]], routing: Routing) -> Experts:
        return cast(Experts, self._module.Experts(experts, **vars(routing)))

    def columns(self, x: Tensor, first: int, count: int) -> Tensor:
        return self._module.columns(x, first, count)

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return self._module.soft_cap(x, cap)

    def compile(self, function: LayerFunction, *widths: int) -> LayerFunction:
        program, pool = self._module.Program(lambda x, *others: function(x, None, *others), widths), self._pool
        adapters = self.adapters

        def run(x: Floats, step: NativeStep | None, *others: Floats) -> Floats:
            result: Floats | None = program.run(pool, [x, *others], step and step.native, adapters.selection)
            return x if result is None else result

        return run

    def embed(self, table: Linear, ids: Sequence[int]) -> Tensor:
        rows = self._pool.embed(table, ids)
        self.adapters.add_to_embedding(rows, table, ids)
        return rows

    def executor(self, network: Network, paging: Paging, pages: int) -> NativeExecutor:
        return NativeExecutor(self.kernels, network, list(self._shapes.values()), paging, pages, self._cache_dtype)
