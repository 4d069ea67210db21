"""Norms and projections, which every kind of layer is made of, and the loader that reads them."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from oddsmith.backends.interface import Activation, Backend, Linear, Norm, Tensor
from oddsmith.base.arrays import Floats
from oddsmith.checkpoints.tensor_source import TensorSource


@dataclass(frozen=True)
class NormKind:
    epsilon: float
    centered: bool = False
    """A layer norm, with a bias; otherwise an RMS norm."""
    offset: float = 0.0
    """Added to the stored weight."""


@dataclass(frozen=True)
class Projection:
    """One matrix product, from the modules whose outputs it joins."""

    modules: dict[str, int]
    """Each module's name and output size."""
    inputs: int
    bias: bool = False
    transposed: bool = False
    """Stored as [inputs, outputs]."""

    @property
    def outputs(self) -> int:
        return sum(self.modules.values())

    @property
    def weights(self) -> int:
        return self.outputs * self.inputs


class Loader:
    def __init__(self, backend: Backend, tensors: TensorSource, norms: NormKind) -> None:
        self.backend, self._tensors, self._norms = backend, tensors, norms

    def _vector(self, name: str, size: int) -> Floats:
        return self._tensors.take(name, size).widened()

    def norm(self, name: str, size: int) -> Norm:
        kind = self._norms
        weight = self._vector(f"{name}.weight", size) + kind.offset
        bias = self._vector(f"{name}.bias", size) if kind.centered else None
        return self.backend.norm(weight, bias, kind.epsilon, kind.centered)

    def linear(
        self, projection: Projection, activation: Activation = "none", gated: bool = False, exact: bool = False
    ) -> Linear:
        modules = projection.modules.items()
        take = self._tensors.take_transposed if projection.transposed else self._tensors.take
        parts = [take(f"{name}.weight", size, projection.inputs) for name, size in modules]
        bias = None
        if projection.bias:
            bias = np.concatenate([self._vector(f"{name}.bias", size) for name, size in modules])
        return self.backend.linear(parts, bias, activation, gated, exact)

    def output(self, projection: Projection, norm_name: str | None) -> Callable[[Tensor, Tensor], Tensor]:
        """A block's last projection, as a function of (residual, x). Some families normalise what it adds."""
        linear = self.linear(projection)
        if norm_name is None:
            return linear.add_to
        norm = self.norm(norm_name, projection.outputs)

        def add_to(residual: Tensor, x: Tensor) -> Tensor:
            residual += norm(linear(x))
            return residual

        return add_to
