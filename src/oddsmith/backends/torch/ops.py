"""Products, norms and experts in plain PyTorch."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from oddsmith.backends.interface import Activation, Linear, Routing

_CLAMP = 7.0
_SIGMOID_EPSILON = 1e-6


def _clamped_gate(x: Tensor) -> Tensor:
    x = x.clamp(max=_CLAMP)
    return x * torch.sigmoid(1.702 * x)


ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "relu": functional.relu,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "sigmoid": torch.sigmoid,
    "clamped_swiglu": _clamped_gate,
}


def ordered_sum(x: Tensor) -> Tensor:
    """Over the last dimension, which stays. On CUDA, the order of `sum` depends on how many sums there are."""
    while x.shape[-1] > 1:
        x = functional.pad(x, (0, x.shape[-1] % 2))
        x = x[..., 0::2] + x[..., 1::2]
    return x


@dataclass
class TorchLinear:
    weight: Tensor
    bias: Tensor | None
    activation: Activation
    gated: bool

    def __call__(self, x: Tensor, terms: Tensor | None = None) -> Tensor:
        """`terms` are added to the sums, before the activation."""
        sums = functional.linear(x, self.weight, self.bias)
        if terms is not None:
            sums += terms
        activate = ACTIVATIONS[self.activation]
        if not self.gated:
            return activate(sums)
        gates, values = sums.chunk(2, dim=1)
        if self.activation == "clamped_swiglu":
            values = values.clamp(-_CLAMP, _CLAMP) + 1
        return activate(gates) * values

    def add_to(self, total: Tensor, x: Tensor, terms: Tensor | None = None) -> Tensor:
        return total.add_(self(x, terms))

    def multiply_into(self, product: Tensor, x: Tensor) -> Tensor:
        return product.mul_(self(x))


@dataclass
class TorchNorm:
    weight: Tensor
    bias: Tensor | None
    epsilon: float
    centered: bool

    def __call__(self, x: Tensor) -> Tensor:
        shape = list(self.weight.shape)
        if self.centered:
            return functional.layer_norm(x.float(), shape, self.weight, self.bias, self.epsilon).to(x.dtype)
        return functional.rms_norm(x.float(), shape, self.weight, self.epsilon).to(x.dtype)

    def on_heads(self, x: Tensor, first: int, count: int) -> Tensor:
        width = len(self.weight)
        heads = x[:, first * width : (first + count) * width].view(len(x), count, width)
        heads.copy_(self(heads))
        return x


@dataclass
class TorchExperts:
    experts: Sequence[tuple[Linear, Linear]]
    routing: Routing
    bias: Tensor | None
    scales: Tensor | None

    def _route(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's experts, and their weights."""
        routing = self.routing
        weights = logits.sigmoid() if routing.sigmoid else logits.softmax(1)
        scores = weights if routing.sigmoid else logits
        if self.bias is not None:
            scores = scores + self.bias
        chosen = scores.sort(dim=1, descending=True, stable=True).indices[:, : routing.chosen]
        shares = weights.gather(1, chosen)
        if routing.normalized:
            shares = shares / (ordered_sum(shares) + (_SIGMOID_EPSILON if routing.sigmoid else 0))
        return chosen, shares if self.scales is None else shares * self.scales[chosen]

    def __call__(self, x: Tensor, logits: Tensor) -> Tensor:
        return self.add_to(torch.zeros_like(x), x, logits)

    def add_to(self, total: Tensor, x: Tensor, logits: Tensor) -> Tensor:
        """Experts go in order of their numbers, so each token's sum is the same in any batch."""
        chosen, shares = self._route(logits.float())
        numbers, places = chosen.flatten().sort(stable=True)
        counts = torch.bincount(numbers, minlength=len(self.experts)).tolist()
        for (inner, out), own in zip(self.experts, torch.split(places, counts), strict=True):
            if len(own):
                rows = own // self.routing.chosen
                total[rows] += out(inner(x[rows])) * shares.flatten()[own, None].to(x.dtype)
        return total
