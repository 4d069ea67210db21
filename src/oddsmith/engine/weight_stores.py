"""Where an engine keeps its copy of updated tensors. The caller's may change or vanish once the update returns."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Protocol

import numpy as np
import numpy.typing as npt

from oddsmith.backends.weights import FloatWeight
from oddsmith.base.arithmetic import round_up
from oddsmith.base.checks import in_bytes
from oddsmith.base.machine import RecycledMemory, available_memory
from oddsmith.checkpoints.overlay import KeptTensor, Weights
from oddsmith.checkpoints.safetensors_file import FLOAT_FORMATS, StoredTensor
from oddsmith.errors import ModelLoadError

# Tensors lie end to end in regions of this size, which get huge pages, and go when their last tensor does.
_REGION_BYTES = 128 << 20
_ALIGNMENT = 64
_BYTES_WORTH_A_THREAD = 512 << 10
_DTYPES = {format: dtype for dtype, format in FLOAT_FORMATS.items()}


class WeightStore(Protocol):
    def keep(self, name: str, weight: FloatWeight) -> KeptTensor: ...


def require_memory(size: int) -> None:
    if size > (available := available_memory()):
        raise ModelLoadError(
            f"The update needs {in_bytes(size)} more memory, and {in_bytes(available)} is available. "
            "No weight has changed."
        )


class MemoryStore:
    """For one update."""

    def __init__(self, memory: RecycledMemory, threads: int) -> None:
        self._memory, self._free = memory, np.empty(0, np.uint8)
        self._threads, self._helpers = threads, ThreadPoolExecutor(threads, "oddsmith-copy")

    def keep(self, name: str, weight: FloatWeight) -> FloatWeight:
        size = weight.data.nbytes
        if size > len(self._free):
            self._free = self._region(size)
        copy = self._free[:size].view(weight.data.dtype).reshape(weight.shape)
        self._free = self._free[round_up(size, _ALIGNMENT) :]
        self._copy(copy, weight.data)
        return FloatWeight(weight.format, copy)

    def _region(self, size: int) -> npt.NDArray[np.uint8]:
        if (spare := self._memory.lend_spare(size)) is not None:
            return spare
        require_memory(size)
        return self._memory.lend_new(max(size, _REGION_BYTES))

    def _copy(self, target: npt.NDArray[np.generic], source: npt.NDArray[np.generic]) -> None:
        shares = min(self._threads, source.nbytes // _BYTES_WORTH_A_THREAD)
        if shares < 2:
            np.copyto(target, source)
            return
        own, *others = zip(np.array_split(target, shares), np.array_split(source, shares), strict=True)
        copying = [self._helpers.submit(np.copyto, *share) for share in others]
        np.copyto(*own)
        for share in copying:
            share.result()


class FileStore:
    """For an engine process, and for those that replace it. Each update has a file in a temporary folder."""

    def __init__(self) -> None:
        self._folder: tempfile.TemporaryDirectory[str] | None = None
        self._updates = 0

    def keep(self, name: str, weight: FloatWeight) -> StoredTensor:
        try:
            self._folder = self._folder or tempfile.TemporaryDirectory(prefix="oddsmith-weights-")
            file = Path(self._folder.name, str(self._updates))
            with file.open("ab") as stream:
                stream.write(bytes(-stream.tell() % _ALIGNMENT))
                offset = stream.tell()
                stream.write(np.ascontiguousarray(weight.data).data)
        except OSError as error:
            raise ModelLoadError(
                f"Could not keep a copy of the update in a temporary folder ({error.strerror}). "
                "Make room, or set TMPDIR. No weight has changed."
            ) from error
        return StoredTensor(name, file, offset, _DTYPES[weight.format], weight.shape)

    def end_update(self, weights: Weights) -> None:
        """Whether or not it succeeded. Deletes the files that `weights` do not read."""
        self._updates += 1
        if self._folder:
            for file in set(Path(self._folder.name).glob("*")) - files_of(weights):
                file.unlink(missing_ok=True)

    def close(self) -> None:
        if self._folder:
            self._folder.cleanup()


def files_of(weights: Weights) -> set[Path]:
    return {tensor.file for tensor in weights.replaced.values() if isinstance(tensor, StoredTensor)}
