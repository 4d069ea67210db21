"""A layer is a mixer, which looks along the sequence, and a feed-forward, which looks at one token."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from oddsmith.backends.interface import LayerFunction, Step, Tensor
from oddsmith.backends.paging import LayerCache
from oddsmith.models.layers.parts import Loader
from oddsmith.models.layers.per_layer import PerLayerInput

MixerFunction = Callable[[Tensor, Tensor, Step], Tensor]
"""Of the residual, its normalised copy and the step. Gives the residual with the mixer's output added."""
FeedForwardFunction = Callable[[Tensor, Tensor], Tensor]
"""The same, without the step."""


class Mixer(Protocol):
    @property
    def weights(self) -> int: ...

    @property
    def cache(self) -> LayerCache:
        """What it keeps of earlier tokens."""

    def load(self, loader: Loader, layer: int) -> MixerFunction: ...


class FeedForward(Protocol):
    @property
    def weights(self) -> int: ...

    @property
    def active_weights(self) -> int:
        """Those that one token uses."""

    def load(self, loader: Loader) -> FeedForwardFunction: ...


@dataclass(frozen=True)
class Layer:
    mixer_norm: str | None
    mixer: Mixer
    feed_forward_norm: str | None
    feed_forward: FeedForward
    parallel: bool = False
    """The feed-forward sees the layer's input, not the mixer's output."""
    own_input: PerLayerInput | None = None
    scalar: str | None = None
    """Multiplies the layer's whole output."""

    @property
    def weights(self) -> int:
        return self.mixer.weights + self.feed_forward.weights + (self.own_input.weights if self.own_input else 0)

    def load(self, loader: Loader, number: int, width: int) -> LayerFunction:
        """With `own_input`, the function also takes all layers' inputs."""
        mixer_norm, mix = loader.optional_norm(self.mixer_norm, width), self.mixer.load(loader, number)
        feed_forward_norm = loader.optional_norm(self.feed_forward_norm, width)
        feed_forward = self.feed_forward.load(loader)
        add_own_input = self.own_input and self.own_input.load(loader, number)
        scalar = float(loader.floats(self.scalar, 1)[0]) if self.scalar else None

        def forward(x: Tensor, step: Step, *inputs: Tensor) -> Tensor:
            before = feed_forward_norm(x) if self.parallel else None
            x = mix(x, mixer_norm(x), step)
            x = feed_forward(x, before if self.parallel else feed_forward_norm(x))
            if add_own_input:
                x = add_own_input(x, *inputs)
            if scalar is not None:
                x *= scalar
            return x

        return forward
