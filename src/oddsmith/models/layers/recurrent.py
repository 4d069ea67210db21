"""The mixers whose memory has a fixed size."""

from dataclasses import dataclass

import numpy as np

from oddsmith.backends.interface import Convolution, ConvolutionShape, DeltaShape, Step, Tensor
from oddsmith.backends.paging import State
from oddsmith.base import portable_math
from oddsmith.models.layers.layer import MixerFunction
from oddsmith.models.layers.parts import Loader, Projection


@dataclass(frozen=True)
class Filter:
    """A causal convolution of each channel on its own."""

    module: str
    shape: ConvolutionShape
    bias: bool = False

    def load(self, loader: Loader, layer: int) -> Convolution:
        channels = self.shape.channels
        weight = loader.floats(f"{self.module}.weight", channels, 1, self.shape.taps)
        bias = loader.floats(f"{self.module}.bias", channels) if self.bias else None
        return loader.backend.convolution(self.shape, layer, np.ascontiguousarray(weight[:, 0].T), bias)


@dataclass(frozen=True)
class ShortConvolution:
    """`inner` gives B, C and x, and the result is C * filter(B * x)."""

    inner: Projection
    filter: Filter
    out: Projection

    @property
    def weights(self) -> int:
        return self.inner.weights + self.out.weights

    @property
    def cache(self) -> State:
        return self.filter.shape.state

    def load(self, loader: Loader, layer: int) -> MixerFunction:
        inner, (b, c, x) = loader.read(self.inner), np.arange(self.inner.outputs).reshape(3, -1)
        before, after = loader.linear(inner.rows(b, x), gated=True), loader.linear(inner.rows(c))
        convolve, add_output = self.filter.load(loader, layer), loader.output(self.out)
        return lambda residual, x, step: add_output(residual, after.multiply_into(convolve(before(x), step), x))


@dataclass(frozen=True)
class GatedDeltaNet:
    shape: DeltaShape
    inner: Projection
    """Gives the queries, keys and values, and then a gate for the output."""
    filter: Filter
    gates: Projection
    """Gives the delta rule's b and a."""
    rates: str
    biases: str
    norm: str
    out: Projection
    rates_are_logs: bool = True
    """Each rate is stored as the logarithm of its negative."""

    @property
    def weights(self) -> int:
        return self.inner.weights + self.gates.weights + self.out.weights

    @property
    def cache(self) -> State:
        return State(self.filter.shape.state.pieces + self.shape.state.pieces)

    def load(self, loader: Loader, layer: int) -> MixerFunction:
        shape, inner = self.shape, loader.read(self.inner)
        project = loader.linear(inner.rows(range(shape.qkv_width)))
        gate = loader.linear(inner.rows(range(shape.qkv_width, self.inner.outputs)), "silu")
        convolve, gates = self.filter.load(loader, layer), loader.linear(self.gates, exact=True)
        rates, biases = (loader.floats(name, shape.value_heads) for name in (self.rates, self.biases))
        if self.rates_are_logs:
            rates = -portable_math.exp_each(rates).astype(np.float32)
        recur = loader.backend.delta_rule(shape, layer, rates, biases)
        # Unlike the family's other norms, this one's weight has no offset.
        norm = loader.norm_with(loader.floats(f"{self.norm}.weight", shape.value_dim))
        add_output = loader.output(self.out)

        def mix(residual: Tensor, x: Tensor, step: Step) -> Tensor:
            heads = recur(convolve(project(x), step), gates(x), step)
            return add_output(residual, gate.multiply_into(norm.on_heads(heads, 0, shape.value_heads), x))

        return mix
