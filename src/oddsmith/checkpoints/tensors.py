"""The tensors of a model's safetensors files, read one at a time."""

import functools
import json
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors

from oddsmith.backends.weights import STORAGE_TYPES, FloatFormat, FloatWeight, Weight
from oddsmith.errors import ModelLoadError, first_line

_FORMATS: dict[str, FloatFormat] = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}


class _Stored(NamedTuple):
    file: Path
    offset: int
    dtype: str
    shape: list[int]


def _tensors_in(file: Path) -> dict[str, _Stored]:
    """The library checks the file. It reads bfloat16 only with ml_dtypes, and by copying, so we map the data."""
    try:
        with safetensors.safe_open(file, framework="numpy", backend="pread") as checked, file.open("rb") as stream:
            header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
            entries = {name: header[name] for name in checked.offset_keys()}
            data = stream.tell()
    except (safetensors.SafetensorError, OSError) as error:
        raise ModelLoadError(
            f"The weights file {file} is truncated or damaged ({first_line(error)}). Delete it and download it again."
        ) from error
    return {name: _Stored(file, data + e["data_offsets"][0], e["dtype"], e["shape"]) for name, e in entries.items()}


class Tensors:
    def __init__(self, files: Sequence[Path], prefixes: Sequence[str]) -> None:
        self._unread = {
            functools.reduce(str.removeprefix, prefixes, name): stored
            for file in files
            for name, stored in _tensors_in(file).items()
        }

    def __contains__(self, name: str) -> bool:
        return name in self._unread

    def take(self, name: str, *shape: int) -> Weight:
        """Each tensor has a mapping of its own, so its pages stop counting as resident once it is packed."""
        if name not in self._unread:
            raise ModelLoadError(f"The weights lack {name}, which config.json calls for. Download the model again.")
        stored = self._unread.pop(name)
        if stored.shape != list(shape):
            raise ModelLoadError(
                f"{name} has shape {stored.shape}, but config.json calls for {list(shape)}. "
                "Use the config.json that came with the weights."
            )
        if stored.dtype not in _FORMATS:
            raise ModelLoadError(f"{name} is stored as {stored.dtype}. Use a BF16, F16 or F32 checkpoint.")
        format = _FORMATS[stored.dtype]
        return FloatWeight(format, np.asarray(np.memmap(stored.file, STORAGE_TYPES[format], "r", stored.offset, shape)))

    def require_all_taken(self, spare: tuple[str, ...]) -> None:
        """A weight that nothing reads means that the model computes something we do not."""
        if unused := sorted(name for name in self._unread if not any(fnmatchcase(name, pattern) for pattern in spare)):
            raise ModelLoadError(
                f"The weights hold {unused[0]!r} ({len(unused)} such in all), for which config.json has no place. "
                "Use the config.json that came with the weights."
            )
