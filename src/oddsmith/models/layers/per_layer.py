"""Per-layer inputs: a second embedding of each token, of which every layer takes its own slice."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from oddsmith.backends.interface import Activation, Step, Tensor
from oddsmith.models.layers.parts import Loader, Projection


@dataclass(frozen=True)
class PerLayerEmbedding:
    table: Projection
    """A row for each token."""
    projection: Projection
    """Of the main embedding, which is mixed in."""
    norm: str
    size: int
    """Of one layer's slice."""

    @property
    def width(self) -> int:
        return self.projection.outputs

    def load(self, loader: Loader) -> Callable[[Tensor, Step], Tensor]:
        """A function of the main embedding."""
        backend, hidden = loader.backend, self.projection.inputs
        table, project, norm = (
            loader.linear(self.table),
            loader.linear(self.projection),
            loader.norm(self.norm, self.size),
        )

        def combine(own: Tensor, step: Step, x: Tensor) -> Tensor:
            projected = project(x)
            projected *= 1 / math.sqrt(hidden)
            own *= math.sqrt(self.size)
            own += norm.on_heads(projected, 0, self.width // self.size)
            own *= math.sqrt(0.5)
            return own

        combined = backend.compile(combine, self.width, hidden)
        return lambda x, step: combined(backend.embed(table, step.token_ids), step, x)


@dataclass(frozen=True)
class PerLayerInput:
    """What a layer adds after its feed-forward: its slice, gated by the residual."""

    gate: Projection
    activation: Activation
    out: Projection
    out_norm: str

    @property
    def weights(self) -> int:
        return self.gate.weights + self.out.weights

    def load(self, loader: Loader, layer: int) -> Callable[[Tensor, Tensor], Tensor]:
        """A function of the residual and all layers' inputs."""
        gate, add_output = loader.linear(self.gate, self.activation), loader.output(self.out, self.out_norm)
        backend, size = loader.backend, self.gate.outputs
        return lambda x, inputs: add_output(x, gate.multiply_into(backend.columns(inputs, layer * size, size), x))
