"""Norms and projections, which every kind of layer is made of, and the loader that reads them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import numpy as np
import numpy.typing as npt

from oddsmith.backends.interface import Activation, Backend, Linear, Norm, Tensor
from oddsmith.backends.weights import Weight, rows_of
from oddsmith.base.arrays import Floats, Indexes
from oddsmith.checkpoints.tensor_source import TensorSource
from oddsmith.models.adapter_sites import AdapterSites, Origin

_Part = TypeVar("_Part")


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
    joined: str | None = None
    """One module that some checkpoints have in place of them all."""
    trained_as: dict[str, int] | None = None
    """The modules that adapters know, if the file's are others. Empty if its rows or columns are not theirs."""

    @property
    def trained_modules(self) -> dict[str, int]:
        return self.modules if self.trained_as is None else self.trained_as

    @property
    def origins(self) -> list[Origin]:
        return [Origin(name, np.arange(size)) for name, size in self.trained_modules.items()]

    def stored_as(self, modules: dict[str, int]) -> "Projection":
        return replace(self, modules=modules, trained_as=self.trained_modules)

    @property
    def outputs(self) -> int:
        return sum(self.modules.values())

    @property
    def weights(self) -> int:
        return self.outputs * self.inputs


class Matrix(NamedTuple):
    """A projection that has been read."""

    parts: list[Weight]
    bias: Floats | None
    origins: list[Origin]

    def rows(self, *wanted: npt.ArrayLike) -> "Matrix":
        """These outputs, in this order."""
        rows = np.concatenate([np.ravel(each) for each in wanted])
        parts = [rows_of(part, own) for part, own in _runs(rows, self.parts, lambda part: part.shape[0])]
        sources = _runs(rows, self.origins, lambda origin: len(origin.rows)) if self.origins else ()
        origins = [Origin(origin.module, origin.rows[own]) for origin, own in sources]
        return Matrix(parts, None if self.bias is None else self.bias[rows], origins)


def _runs(rows: Indexes, stack: list[_Part], height: Callable[[_Part], int]) -> Iterator[tuple[_Part, Indexes]]:
    """Cuts rows of a stack into runs that lie in one part. Gives each run's part, and its rows there."""
    starts = np.cumsum([0, *map(height, stack)])
    owners = np.searchsorted(starts, rows, side="right") - 1
    for run in np.split(np.arange(len(rows)), np.flatnonzero(np.diff(owners)) + 1):
        yield stack[owners[run[0]]], rows[run] - starts[owners[run]]


@dataclass(frozen=True)
class Loader:
    backend: Backend
    tensors: TensorSource
    norms: NormKind
    branch_scale: float | None = None
    """On all that a mixer or a feed-forward adds to the residual."""
    sites: AdapterSites | None = None
    """None if nothing that it loads is to take adapters."""

    def floats(self, name: str, *shape: int) -> Floats:
        return self.tensors.take(name, *shape).widened()

    def norm(self, name: str, size: int) -> Norm:
        weight = self.floats(f"{name}.weight", size) + self.norms.offset
        return self.norm_with(weight, self.floats(f"{name}.bias", size) if self.norms.centered else None)

    def norm_with(self, weight: Floats, bias: Floats | None = None) -> Norm:
        return self.backend.norm(weight, bias, self.norms.epsilon, self.norms.centered)

    def optional_norm(self, name: str | None, size: int) -> Callable[[Tensor], Tensor]:
        return (lambda x: x) if name is None else self.norm(name, size)

    def read(self, projection: Projection) -> Matrix:
        modules = projection.modules
        if projection.joined and f"{projection.joined}.weight" in self.tensors:
            modules = {projection.joined: projection.outputs}
        take = self.tensors.take_transposed if projection.transposed else self.tensors.take
        parts = [take(f"{name}.weight", size, projection.inputs) for name, size in modules.items()]
        bias = None
        if projection.bias:
            bias = np.concatenate([self.floats(f"{name}.bias", size) for name, size in modules.items()])
        return Matrix(parts, bias, projection.origins if self.sites else [])

    def linear(
        self, source: Projection | Matrix, activation: Activation = "none", gated: bool = False, exact: bool = False
    ) -> Linear:
        matrix = self.read(source) if isinstance(source, Projection) else source
        linear = self.backend.linear(matrix.parts, matrix.bias, activation, gated, exact)
        return self.adaptable(linear, matrix.origins, matrix.parts[0].shape[1])

    def adaptable(self, linear: Linear, origins: list[Origin], inputs: int) -> Linear:
        return self.sites.attach(linear, origins, inputs) if self.sites and origins else linear

    def output(self, projection: Projection, norm_name: str | None = None) -> Callable[[Tensor, Tensor], Tensor]:
        """A block's last projection, as a function of (residual, x). Some families normalise or scale what it adds."""
        linear, scale = self.linear(projection), self.branch_scale
        if norm_name is None and scale is None:
            return linear.add_to
        norm = self.optional_norm(norm_name, projection.outputs)

        def add_to(residual: Tensor, x: Tensor) -> Tensor:
            branch = norm(linear(x))
            if scale is not None:
                branch *= scale
            residual += branch
            return residual

        return add_to
