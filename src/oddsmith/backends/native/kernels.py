"""Picks the build of the kernels that suits this CPU."""

import importlib
import os
import platform
from typing import Any

from oddsmith.base import checks as check
from oddsmith.base.machine import usable_cores


def _build(isa: str) -> Any:
    return importlib.import_module(f"oddsmith.backends.native._kernels_{isa}")


def supported_isas() -> list[str]:
    """The instruction sets that this CPU has, fastest first."""
    return list(_build("neon" if platform.machine() in ("aarch64", "arm64") else "baseline").supported_isas())


class Kernels:
    """One build of the kernels, and the threads that run them."""

    def __init__(self, num_threads: int | None = None, isa: str | None = None) -> None:
        supported = supported_isas()
        self.isa = check.one_of("ODDSMITH_ISA", isa or os.environ.get("ODDSMITH_ISA") or supported[0], supported)
        self.num_threads = num_threads or usable_cores()
        self.module = _build(self.isa)
        self.pool = self.module.Kernels(self.num_threads)
