"""Products, norms and experts in plain PyTorch."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from oddsmith.backends.interface import Activation, Linear

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "relu": functional.relu,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
}


@dataclass
class TorchLinear:
    weight: Tensor
    bias: Tensor | None
    activation: Activation
    gated: bool

    def __call__(self, x: Tensor) -> Tensor:
        y, activate = functional.linear(x, self.weight, self.bias), _ACTIVATIONS[self.activation]
        if not self.gated:
            return activate(y)
        gates, values = y.chunk(2, dim=1)
        return activate(gates) * values

    def add_to(self, total: Tensor, x: Tensor) -> Tensor:
        return total.add_(self(x))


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
        heads = x.view(len(x), -1, len(self.weight))[:, first : first + count]
        heads.copy_(self(heads))
        return x


@dataclass
class TorchExperts:
    router: Linear
    experts: Sequence[tuple[Linear, Linear]]
    chosen: int
    normalized: bool

    def add_to(self, total: Tensor, x: Tensor) -> Tensor:
        """Experts go in order of their numbers, so each token's sum is the same in any batch."""
        logits = self.router(x).float()
        best, order = logits.sort(dim=1, descending=True, stable=True)
        shares = (best[:, : self.chosen] if self.normalized else best).softmax(1)[:, : self.chosen]
        numbers, places = order[:, : self.chosen].flatten().sort(stable=True)
        counts = torch.bincount(numbers, minlength=len(self.experts)).tolist()
        for (inner, out), own in zip(self.experts, torch.split(places, counts), strict=True):
            if len(own):
                rows = own // self.chosen
                total[rows] += out(inner(x[rows])) * shares.flatten()[own, None].to(x.dtype)
        return total
