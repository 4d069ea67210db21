"""Where each tensor lies in a safetensors file."""

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import safetensors

from oddsmith.backends.weights import STORAGE_TYPES, FloatFormat, FloatWeight
from oddsmith.errors import ModelLoadError, first_line

FLOAT_FORMATS: dict[str, FloatFormat] = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}
_NUMPY_TYPES: dict[str, type[np.generic]] = {
    **{dtype: STORAGE_TYPES[format] for dtype, format in FLOAT_FORMATS.items()},
    **dict.fromkeys(["U8", "F8_E4M3", "F8_E8M0"], np.uint8),
    "I8": np.int8,
    "I32": np.int32,
    "I64": np.int64,
}


class StoredTensor(NamedTuple):
    name: str
    file: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]

    @property
    def is_readable(self) -> bool:
        return self.dtype in _NUMPY_TYPES

    def array(self) -> npt.NDArray[Any]:
        """Each tensor has a mapping of its own, so its pages stop counting as resident once it is packed."""
        return np.asarray(np.memmap(self.file, _NUMPY_TYPES[self.dtype], "r", self.offset, self.shape))

    def floats(self) -> FloatWeight:
        return FloatWeight(FLOAT_FORMATS[self.dtype], self.array())

    def slice(self, index: int) -> "StoredTensor":
        """One entry of the first axis."""
        stride = math.prod(self.shape[1:]) * np.dtype(_NUMPY_TYPES[self.dtype]).itemsize
        return self._replace(offset=self.offset + index * stride, shape=self.shape[1:])

    def require_shape(self, *shapes: tuple[int, ...]) -> None:
        """Any one of them will do."""
        if self.shape not in shapes:
            raise ModelLoadError(
                f"{self.name} has shape {list(self.shape)}, but config.json calls for {list(shapes[0])}. "
                "Use the config.json that came with the weights."
            )


def tensors_in(file: Path) -> list[StoredTensor]:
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
    return [
        StoredTensor(name, file, data + entry["data_offsets"][0], entry["dtype"], tuple(entry["shape"]))
        for name, entry in entries.items()
    ]


def lacking(name: str) -> ModelLoadError:
    return ModelLoadError(f"The weights lack {name}, which config.json calls for. Download the model again.")
