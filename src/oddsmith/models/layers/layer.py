"""A layer is a mixer, which looks along the sequence, and a feed-forward, which looks at one token."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from oddsmith.backends.interface import KVPages, LayerFunction, Step, Tensor
from oddsmith.models.layers.parts import Loader

MixerFunction = Callable[[Tensor, Tensor, Step], Tensor]
"""Of the residual, its normalised copy and the step. Gives the residual with the mixer's output added."""
FeedForwardFunction = Callable[[Tensor, Tensor], Tensor]
"""The same, without the step."""


class Mixer(Protocol):
    @property
    def weights(self) -> int: ...

    @property
    def cache(self) -> KVPages:
        """What it keeps of earlier tokens."""

    def load(self, loader: Loader, layer: int) -> MixerFunction: ...


class FeedForward(Protocol):
    @property
    def weights(self) -> int: ...

    def load(self, loader: Loader) -> FeedForwardFunction: ...


@dataclass(frozen=True)
class Layer:
    mixer_norm: str
    mixer: Mixer
    feed_forward_norm: str
    feed_forward: FeedForward

    @property
    def weights(self) -> int:
        return self.mixer.weights + self.feed_forward.weights

    def load(self, loader: Loader, number: int, width: int) -> LayerFunction:
        mixer_norm, mix = loader.norm(self.mixer_norm, width), self.mixer.load(loader, number)
        feed_forward_norm, feed_forward = loader.norm(self.feed_forward_norm, width), self.feed_forward.load(loader)

        def forward(x: Tensor, step: Step) -> Tensor:
            x = mix(x, mixer_norm(x), step)
            return feed_forward(x, feed_forward_norm(x))

        return loader.backend.compile(forward, width)
