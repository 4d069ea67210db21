"""The kinds of feed-forward: one MLP, or a mixture of them."""

from dataclasses import dataclass

from oddsmith.backends.interface import Activation
from oddsmith.models.layers.layer import FeedForwardFunction
from oddsmith.models.layers.parts import Loader, Projection


@dataclass(frozen=True)
class Mlp:
    inner: Projection
    activation: Activation
    gated: bool
    """`inner` gives the gates, then the values that they scale."""
    out: Projection
    out_norm: str | None = None

    @property
    def weights(self) -> int:
        return self.inner.weights + self.out.weights

    def load(self, loader: Loader) -> FeedForwardFunction:
        inner = loader.linear(self.inner, self.activation, self.gated)
        add_output = loader.output(self.out, self.out_norm)
        return lambda residual, x: add_output(residual, inner(x))


@dataclass(frozen=True)
class MixtureOfExperts:
    """A router picks some of the experts for each token, and weighs them by a softmax."""

    router: Projection
    experts: list[Mlp]
    chosen: int
    normalized: bool
    """The softmax is over the chosen ones, not over all."""

    @property
    def weights(self) -> int:
        return self.router.weights + sum(expert.weights for expert in self.experts)

    def load(self, loader: Loader) -> FeedForwardFunction:
        router = loader.linear(self.router, exact=True)
        experts = [
            (loader.linear(expert.inner, expert.activation, expert.gated), loader.linear(expert.out))
            for expert in self.experts
        ]
        return loader.backend.experts(router, experts, self.chosen, self.normalized).add_to
