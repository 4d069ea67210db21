"""How much of the machine this process may use, container limits included."""

import math
import mmap
import os
import weakref
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import numpy.typing as npt
import psutil

from oddsmith.base.checks import in_bytes
from oddsmith.errors import ModelLoadError

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """This process's cgroup and its ancestors, any of which may set a limit."""
    with suppress(OSError):
        for line in _CGROUP_MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):  # Version 2 lists none.
                own = Path(path.lstrip("/"))
                yield from (_CGROUP_ROOT / controllers / folder for folder in (own, *own.parents))


def _words(folder: Path, *names: str) -> list[str]:
    return [word for name in names if (folder / name).exists() for word in (folder / name).read_text().split()]


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for folder in _cgroup_folders("cpu"):
        with suppress(OSError, ValueError):  # No limit reads "max" or -1, or has no file.
            quota, period = map(int, _words(folder, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"))
            if quota > 0:
                cores = min(cores, math.ceil(quota / period))
    return cores


def available_memory() -> int:
    available = psutil.virtual_memory().available
    for folder in _cgroup_folders("memory"):
        with suppress(OSError, ValueError):
            (limit,) = _words(folder, "memory.max", "memory.limit_in_bytes")
            words = _words(folder, "memory.stat")
            usage = dict(zip(words[::2], words[1::2], strict=True))
            # File pages count against the limit too, but give way when memory is wanted.
            available = min(available, int(limit) - int(usage.get("anon") or usage.get("total_rss") or 0))
    return available


def reserve(size: int) -> npt.NDArray[np.uint8]:
    """Zeroed memory that costs nothing until it is touched, in huge pages where the system has them."""
    return np.frombuffer(_mapping(size), np.uint8)


def _mapping(size: int) -> mmap.mmap:
    try:
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise ModelLoadError(
            f"Could not reserve {in_bytes(size)} of memory ({error.strerror}). "
            "Free some, lower kv_cache_memory_bytes or choose a smaller model."
        ) from error
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


class RecycledMemory:
    """For memory that is wanted again and again, where clearing new pages would take longer than filling them.

    A region comes back when its last view has gone. Until it is lent again, the system may take its pages.
    """

    def __init__(self) -> None:
        self._spare: list[mmap.mmap] = []

    def lend_spare(self, size: int) -> npt.NDArray[np.uint8] | None:
        """At least so many bytes, with any contents."""
        if (memory := min((one for one in self._spare if len(one) >= size), key=len, default=None)) is None:
            return None
        self._spare.remove(memory)
        return self._lend(memory)

    def lend_new(self, size: int) -> npt.NDArray[np.uint8]:
        self._spare.clear()  # None has fitted, and they must not pile up.
        return self._lend(_mapping(size))

    def _lend(self, memory: mmap.mmap) -> npt.NDArray[np.uint8]:
        region = np.frombuffer(memory, np.uint8)
        weakref.finalize(region, self._take_back, memory)
        return region

    def _take_back(self, memory: mmap.mmap) -> None:
        with suppress(AttributeError, OSError):
            memory.madvise(mmap.MADV_FREE)
            self._spare.append(memory)
