"""Matrix products whose sums have one order, whatever the number of rows.

cuBLAS picks its kernel by the shape, so a row's bits there depend on its neighbours. Here an output is always summed in
runs of `_RUN` inputs, one run after another, and no sum is split between programs. Only the tile's shape varies.

Weights keep the checkpoint's type. A float32 input is the exact sum of three bfloat16 numbers, and the product of
two of those is exact too, so the tensor cores can do float32 arithmetic on bfloat16 weights.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from oddsmith.backends.torch.ops import TorchLinear

_RUN = 64


@triton.jit
def _activated(x, ACTIVATION: tl.constexpr):
    if ACTIVATION == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif ACTIVATION == "silu":
        x = x * tl.sigmoid(x)
    elif ACTIVATION == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif ACTIVATION == "gelu_tanh":
        # (1 + tanh u) / 2 is the logistic function of 2u, and the first factor is 2 sqrt(2 / pi).
        x = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif ACTIVATION == "sigmoid":
        x = tl.sigmoid(x)
    elif ACTIVATION == "clamped_swiglu":
        x = tl.where(x > 7.0, 7.0, x)
        x = x * tl.sigmoid(1.702 * x)
    return x


@triton.jit
def _add_run(sums, x, weights):
    if x.dtype != tl.float32:
        sums = tl.dot(x, weights, sums)
    elif weights.dtype == tl.bfloat16:
        high = x.to(tl.bfloat16)
        rest = x - high.to(tl.float32)
        middle = rest.to(tl.bfloat16)
        low = (rest - middle.to(tl.float32)).to(tl.bfloat16)
        # A tensor core truncates as it adds. So it sums only one run, small terms first, and we add the runs.
        sums += tl.dot(high, weights, tl.dot(middle, weights, tl.dot(low, weights)))
    else:
        sums += tl.dot(x, weights.to(tl.float32), input_precision="tf32x3")
    return sums


@triton.jit(do_not_specialize=["rows"])
def kernel(
    x, weight, bias, terms, out, rows,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr,
    ACCUMULATE: tl.constexpr, RUN: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_OUTPUTS: tl.constexpr,
):  # fmt: skip
    # Neighbouring programs take the same weights, which they then find in the L2 cache.
    row = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    column = tl.program_id(1) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    inputs = tl.arange(0, RUN)
    # Past the edge, the last row and column are read again and never stored.
    x += tl.minimum(row, rows - 1).to(tl.int64)[:, None] * INPUTS + inputs[None, :]
    weight += tl.minimum(column, OUTPUTS - 1).to(tl.int64)[None, :] * INPUTS + inputs[:, None]
    sums = tl.zeros([TILE_ROWS, TILE_OUTPUTS], tl.float32)
    for first in range(0, INPUTS - RUN + 1, RUN):
        sums = _add_run(sums, tl.load(x + first), tl.load(weight + first))
    if INPUTS % RUN:
        last, present = INPUTS - INPUTS % RUN, inputs < INPUTS % RUN
        sums = _add_run(sums, tl.load(x + last, present[None, :], 0.0), tl.load(weight + last, present[:, None], 0.0))

    if bias is not None:
        sums += tl.load(bias + tl.minimum(column, OUTPUTS - 1)).to(tl.float32)[None, :]
    if terms is not None:
        own = tl.minimum(column, OUTPUTS - 1)
        if GATED:  # Unlike the weights, they are not paired.
            own = own // 2 + own % 2 * (OUTPUTS // 2)
        sums += tl.load(terms + tl.minimum(row, rows - 1).to(tl.int64)[:, None] * OUTPUTS + own[None, :]).to(tl.float32)
    if GATED:
        gates, values = tl.split(tl.reshape(sums, [TILE_ROWS, TILE_OUTPUTS // 2, 2]))
        if ACTIVATION == "clamped_swiglu":
            values = tl.where(values > 7.0, 7.0, tl.where(values < -7.0, -7.0, values)) + 1
        result, width = _activated(gates, ACTIVATION) * values, OUTPUTS // 2
        place = tl.program_id(1) * (TILE_OUTPUTS // 2) + tl.arange(0, TILE_OUTPUTS // 2)
    else:
        result, width, place = _activated(sums, ACTIVATION), OUTPUTS, column
    out += row.to(tl.int64)[:, None] * width + place[None, :]
    inside = (row < rows)[:, None] & (place < width)[None, :]
    if ACCUMULATE:
        result += tl.load(out, inside).to(tl.float32)
    tl.store(out, result.to(out.dtype.element_ty), inside)


class Tile(NamedTuple):
    rows: int
    outputs: int
    warps: int
    stages: int


# Largest first. Each fits the 99 KiB of shared memory that the smallest recent GPUs have.
TILES = (Tile(64, 128, 4, 3), Tile(64, 64, 4, 3), Tile(32, 32, 2, 6), Tile(16, 32, 2, 8), Tile(16, 16, 2, 8))
_PROGRAMS_TO_FILL_A_GPU = 128


def usable_tiles(inputs: torch.dtype, weights: torch.dtype) -> tuple[Tile, ...]:
    """Where it widens float16 weights, the kernel's bits depend on the tile, so those keep to one."""
    widens_float16 = inputs == torch.float32 and weights == torch.float16
    return TILES[2:3] if widens_float16 else TILES


def _tile_for(rows: int, outputs: int, tiles: tuple[Tile, ...]) -> Tile:
    """The largest that is mostly used, and that still leaves work for the whole GPU."""
    for tile in tiles:
        programs = triton.cdiv(rows, tile.rows) * triton.cdiv(outputs, tile.outputs)
        if tile.rows < 2 * max(rows, tiles[-1].rows) and programs >= _PROGRAMS_TO_FILL_A_GPU:
            return tile
    return tiles[-1]


def _paired(rows: Tensor) -> Tensor:
    """Each gate goes beside the value that it scales, so that one tile has both."""
    return torch.stack(rows.chunk(2), 1).flatten(0, 1)


@dataclass
class TritonLinear(TorchLinear):
    def __post_init__(self) -> None:
        self.weight = _paired(self.weight) if self.gated else self.weight.contiguous()
        if self.gated and self.bias is not None:
            self.bias = _paired(self.bias)

    def __call__(self, x: Tensor, terms: Tensor | None = None) -> Tensor:
        outputs = len(self.weight) // 2 if self.gated else len(self.weight)
        return self.multiply(x, x.new_empty((len(x), outputs)), accumulate=False, terms=terms)

    def add_to(self, total: Tensor, x: Tensor, terms: Tensor | None = None) -> Tensor:
        return self.multiply(x, total, accumulate=True, terms=terms)

    def multiply(
        self, x: Tensor, out: Tensor, accumulate: bool, terms: Tensor | None = None, tile: Tile | None = None
    ) -> Tensor:
        rows, (outputs, inputs) = len(x), self.weight.shape
        tile = tile or _tile_for(rows, outputs, usable_tiles(x.dtype, self.weight.dtype))
        kernel[triton.cdiv(rows, tile.rows), triton.cdiv(outputs, tile.outputs)](
            x.contiguous(), self.weight, self.bias, terms, out, rows,
            outputs, inputs, self.activation, self.gated, accumulate, _RUN, tile.rows, tile.outputs,
            num_warps=tile.warps, num_stages=tile.stages, enable_fp_fusion=False,
        )  # fmt: skip
        return out
