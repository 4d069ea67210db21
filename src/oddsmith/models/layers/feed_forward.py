"""The kinds of feed-forward: one MLP, or a mixture of them."""

import math
from dataclasses import dataclass, replace

import numpy as np

from oddsmith.backends.interface import Activation, Experts, Linear, Routing, Tensor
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
    alternating: bool = False
    """It gives a gate and its value, then the next two."""

    @property
    def weights(self) -> int:
        return self.inner.weights + self.out.weights

    @property
    def active_weights(self) -> int:
        return self.weights

    def load_inner(self, loader: Loader) -> Linear:
        inner, outputs = loader.read(self.inner), self.inner.outputs
        if self.alternating:
            inner = inner.rows(np.arange(0, outputs, 2), np.arange(1, outputs, 2))
        return loader.linear(inner, self.activation, self.gated)

    def load(self, loader: Loader) -> FeedForwardFunction:
        inner, add_output = self.load_inner(loader), loader.output(self.out, self.out_norm)
        return lambda residual, x: add_output(residual, inner(x))


@dataclass(frozen=True)
class MixtureOfExperts:
    """A router picks some of the experts for each token, and weighs them."""

    router: Projection
    experts: list[Mlp]
    chosen: int
    normalized: bool
    """The weights of the chosen ones are made to sum to 1."""
    sigmoid: bool = False
    """They are sigmoids, not a softmax."""
    bias: str | None = None
    """Sways the choice, but not the weights."""
    scale: float = 1.0
    scales: str | None = None
    """A further one for each expert."""

    @property
    def weights(self) -> int:
        return self.router.weights + sum(expert.weights for expert in self.experts)

    @property
    def active_weights(self) -> int:
        return self.router.weights + self.chosen * self.experts[0].weights

    def load_parts(self, loader: Loader) -> tuple[Linear, Experts]:
        """The router and the experts."""
        count = len(self.experts)
        bias = loader.floats(self.bias, count) if self.bias else None
        scales = loader.floats(self.scales, count) if self.scales else np.ones(count, np.float32)
        routing = Routing(self.chosen, self.normalized, self.sigmoid, bias, scales * self.scale)
        router = loader.linear(self.router, exact=True)
        plain = replace(loader, sites=None)
        experts = [(expert.load_inner(plain), plain.linear(expert.out)) for expert in self.experts]
        return router, loader.backend.experts(experts, routing)

    def load(self, loader: Loader) -> FeedForwardFunction:
        router, experts = self.load_parts(loader)
        return lambda residual, x: experts.add_to(residual, x, router(x))


@dataclass(frozen=True)
class _MlpAndExperts:
    mlp: Mlp
    mixture: MixtureOfExperts

    @property
    def weights(self) -> int:
        return self.mlp.weights + self.mixture.weights

    @property
    def active_weights(self) -> int:
        return self.mlp.weights + self.mixture.active_weights


@dataclass(frozen=True)
class WithSharedExpert(_MlpAndExperts):
    """Every token also goes through the MLP, which is weighed by the sigmoid of `gate`."""

    gate: Projection

    def load(self, loader: Loader) -> FeedForwardFunction:
        add_experts, gate = self.mixture.load(loader), loader.linear(self.gate, "sigmoid", exact=True)
        inner, add_output = self.mlp.load_inner(loader), loader.output(self.mlp.out)

        def feed_forward(residual: Tensor, x: Tensor) -> Tensor:
            shared = inner(x)
            shared *= gate(x)
            return add_output(add_experts(residual, x), shared)

        return feed_forward


@dataclass(frozen=True)
class MlpBesideExperts(_MlpAndExperts):
    """The router and the experts see the residual through norms of their own. Each result is normed, and their sum."""

    router_scale: str
    experts_norm: str
    experts_out_norm: str
    out_norm: str

    def load(self, loader: Loader) -> FeedForwardFunction:
        width, (router, experts) = self.mlp.inner.inputs, self.mixture.load_parts(loader)
        router_norm = loader.norm_with(loader.floats(self.router_scale, width) / math.sqrt(width))
        names = self.experts_norm, self.experts_out_norm, self.out_norm
        experts_norm, experts_out_norm, out_norm = (loader.norm(name, width) for name in names)
        add_mlp = self.mlp.load(loader)

        def feed_forward(residual: Tensor, x: Tensor) -> Tensor:
            mixed = experts_out_norm(experts(experts_norm(residual), router(router_norm(residual))))
            residual += out_norm(add_mlp(mixed, x))
            return residual

        return feed_forward
