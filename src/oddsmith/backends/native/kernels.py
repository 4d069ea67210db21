"""Picks the build of the kernels that suits this CPU."""

import importlib
import os
import platform
from types import ModuleType

import numpy as np
import numpy.typing as npt

from oddsmith.base import checks as check
from oddsmith.base.arithmetic import round_up
from oddsmith.base.machine import reserve, usable_cores

CACHE_LINE = 64
_HUGE_PAGE = 2 << 20


def _build(isa: str) -> ModuleType:
    return importlib.import_module(f"oddsmith.backends.native._kernels_{isa}")


def supported_isas() -> list[str]:
    """The instruction sets that this CPU has, fastest first."""
    return list(_build("neon" if platform.machine() in ("aarch64", "arm64") else "baseline").supported_isas())


def chosen_isa() -> str:
    supported = supported_isas()
    return check.one_of("ODDSMITH_ISA", os.environ.get("ODDSMITH_ISA") or supported[0], supported)


class Kernels:
    """One build of the kernels, and the threads that run them."""

    def __init__(self, num_threads: int | None = None, isa: str | None = None) -> None:
        self.isa = isa or chosen_isa()
        self.num_threads = num_threads or usable_cores()
        self.module = _build(self.isa)
        dot_product = os.environ.get("ODDSMITH_DOT_PRODUCT") or "1"
        wants_dot = check.one_of("ODDSMITH_DOT_PRODUCT", dot_product, ("0", "1")) == "1"
        self.has_byte_dot: bool = wants_dot and self.module.has_byte_dot()
        self.pool = self.module.ThreadPool(self.num_threads)


class Region:
    """Reserved memory, faulted in by all threads just ahead of its use."""

    def __init__(self, kernels: Kernels, size: int) -> None:
        self.memory: npt.NDArray[np.uint8] = reserve(size)
        self._pool, self._touched = kernels.pool, 0
        self._stride = min(kernels.num_threads, 16) * _HUGE_PAGE

    def touch_up_to(self, end: int) -> None:
        if end > self._touched:
            start, self._touched = self._touched, round_up(end, self._stride)
            self._pool.touch(self.memory[start : self._touched])
