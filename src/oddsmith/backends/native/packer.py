"""Packs weights into the kernels' matrices."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from oddsmith.backends.native.kernels import CACHE_LINE, Kernels, Region
from oddsmith.backends.weights import (
    BlockWeight,
    Bytes,
    FloatWeight,
    GroupedWeight,
    Weight,
    as_floats,
    has_native_kernel,
)
from oddsmith.base.arithmetic import round_up

# Matrices lie end to end in regions of at least this size, so that small ones share huge pages.
_REGION_BYTES = 1 << 30
_CHUNK = 256


def _in_blocks(weight: GroupedWeight) -> GroupedWeight:
    """Repeats the scales, so that no group crosses from one of the kernels' chunks into the next."""
    inputs = weight.shape[1]
    block = _CHUNK if weight.group_size >= inputs else math.gcd(weight.group_size, _CHUNK)
    groups = np.arange(0, inputs, block) // weight.group_size
    scales = FloatWeight(weight.scales.format, weight.scales.data.take(groups, axis=1))
    zeros = None if weight.zeros is None else weight.zeros.take(groups, axis=1)
    return dataclasses.replace(weight, group_size=block, scales=scales, zeros=zeros)


def _packable(weight: Weight) -> Weight:
    if not has_native_kernel(weight):
        return as_floats(weight)
    return _in_blocks(weight) if isinstance(weight, GroupedWeight) else weight


class Packer:
    def __init__(self, kernels: Kernels, rounds_weights: bool, rounds_inputs: bool) -> None:
        self._kernels, self._module, self._pool = kernels, kernels.module, kernels.pool
        self._rounds_weights, self._rounds_inputs = rounds_weights, rounds_inputs
        self._region: Region | None = None
        self._used = 0

    def matrices(self, parts: Sequence[Weight], gated: bool, exact: bool) -> list[object]:
        """One if the parts share a layout, and otherwise one for each run of parts that do."""
        by_layout = itertools.groupby(map(_packable, parts), lambda part: self._layout(part, exact))
        runs = [(layout, list(own)) for layout, own in by_layout]
        return [self._matrix(layout, own, gated and len(runs) == 1, exact) for layout, own in runs]

    def _layout(self, weight: Weight, exact: bool) -> Any:
        module, layouts = self._module, self._module.Layout
        if isinstance(weight, BlockWeight):
            return layouts.of_blocks(weight.format)
        if isinstance(weight, GroupedWeight):
            codes, scale_type = module.Codes[weight.format], module.FloatType[weight.scales.format]
            return layouts.of_groups(codes, scale_type, weight.group_size, weight.zeros is not None)
        if self._rounds_weights and not exact:
            return layouts.of_rounded_floats()
        return layouts.of_floats(module.FloatType[weight.format])

    def _matrix(self, layout: Any, parts: list[Weight], gated: bool, exact: bool) -> object:
        arithmetic = "float"
        if self._rounds_inputs and layout.has_integers and not exact:
            arithmetic = "int8_dot" if self._kernels.has_byte_dot else "int8"
        rows, inputs = sum(part.shape[0] for part in parts), parts[0].shape[1]
        outputs = rows // 2 if gated else rows
        matrix = self._module.Matrix(
            layout, self._module.Arithmetic[arithmetic], outputs, inputs, gated, self._allocate
        )
        first = 0
        for part in parts:
            self._pack(matrix, first, part)
            first += part.shape[0]
        return matrix

    def _pack(self, matrix: object, first: int, part: Weight) -> None:
        if isinstance(part, BlockWeight):
            self._pool.pack_blocks(matrix, first, part.format, part.data)
        elif isinstance(part, GroupedWeight):
            self._pool.pack_groups(matrix, first, part.data, part.scales.data, part.zeros)
        else:
            self._pool.pack_floats(matrix, first, self._module.FloatType[part.format], part.data)

    def _allocate(self, size: int) -> Bytes:
        if self._region is None or self._used + size > len(self._region.memory):
            self._region, self._used = Region(self._kernels, max(size, _REGION_BYTES)), 0
        start, self._used = self._used, self._used + round_up(size, CACHE_LINE)
        self._region.touch_up_to(self._used)
        return self._region.memory[start : start + size]
