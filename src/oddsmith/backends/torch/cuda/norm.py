"""Norms, with a program for each row, so that its sums have one order."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from oddsmith.backends.torch.ops import TorchNorm


@triton.jit
def kernel(
    x, weight, bias, out, epsilon,
    STRIDE: tl.constexpr, FIRST: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr, CENTERED: tl.constexpr,
):  # fmt: skip
    columns = tl.arange(0, PADDED)
    places = tl.program_id(0).to(tl.int64) * STRIDE + (FIRST + tl.program_id(1)) * WIDTH + columns
    present = columns < WIDTH
    values = tl.load(x + places, present, 0.0).to(tl.float32)
    if CENTERED:
        values = tl.where(present, values - tl.sum(values) / WIDTH, 0.0)
    values = values / tl.sqrt(tl.sum(values * values) / WIDTH + epsilon) * tl.load(weight + columns, present)
    if bias is not None:
        values += tl.load(bias + columns, present)
    tl.store(out + places, values.to(out.dtype.element_ty), present)


class TritonNorm(TorchNorm):
    def __call__(self, x: Tensor) -> Tensor:
        return self._normalize(x, torch.empty_like(x), 0, 1)

    def on_heads(self, x: Tensor, first: int, count: int) -> Tensor:
        return self._normalize(x, x, first, count)

    def _normalize(self, x: Tensor, out: Tensor, first: int, count: int) -> Tensor:
        width = len(self.weight)
        sizes = x.shape[1], first, width, triton.next_power_of_2(width)
        kernel[len(x), count](x, self.weight, self.bias, out, self.epsilon, *sizes, self.centered)
        return out
