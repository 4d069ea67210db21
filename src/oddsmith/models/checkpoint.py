"""The tensors of a model's safetensors files, read one at a time."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (Importing it teaches NumPy bfloat16.)
import numpy.typing as npt
import safetensors

from oddsmith._checks import in_bytes
from oddsmith._machine import available_memory
from oddsmith.errors import ModelLoadError, first_line


def require_memory(size: int) -> None:
    if size > (available := available_memory()):
        raise ModelLoadError(
            f"The model's weights need at least {in_bytes(size)} of memory, and {in_bytes(available)} is available. "
            "Free some, or choose a smaller model."
        )


@contextmanager
def _reading(file: Path) -> Iterator[None]:
    try:
        yield
    except (safetensors.SafetensorError, OSError) as error:
        raise ModelLoadError(
            f"The weights file {file} is truncated or damaged ({first_line(error)}). Delete it and download it again."
        ) from error


class Checkpoint:
    def __init__(self, files: Sequence[Path], prefix: str) -> None:

        self._unread: dict[str, tuple[Path, Any, str]] = {}
        for file in files:
            with _reading(file):
                # Mapped pages would count as resident, beside their packed copies.
                reader = safetensors.safe_open(file, framework="numpy", backend="pread")
            self._unread |= {name.removeprefix(prefix): (file, reader, name) for name in reader.keys()}  # noqa: SIM118

    def __contains__(self, name: str) -> bool:
        return name in self._unread

    def take(self, name: str, *shape: int) -> npt.NDArray[Any]:
        if name not in self._unread:
            raise ModelLoadError(f"The weights lack {name}, which config.json calls for. Download the model again.")
        file, reader, stored_name = self._unread.pop(name)
        with _reading(file):
            header = reader.get_slice(stored_name)
            if tuple(header.get_shape()) != shape:
                raise ModelLoadError(
                    f"{stored_name} has shape {header.get_shape()}, but config.json calls for {list(shape)}. "
                    "Use the config.json that came with the weights."
                )
            if header.get_dtype() not in ("BF16", "F16", "F32"):
                raise ModelLoadError(f"{stored_name} is {header.get_dtype()}. Use a BF16, F16 or F32 checkpoint.")
            tensor: npt.NDArray[Any] = reader.get_tensor(stored_name)
        return tensor

    def require_all_taken(self, buffers: tuple[str, ...]) -> None:
        """A weight that nothing reads means that the model computes something we do not."""
        if unused := sorted(name for name in self._unread if not name.endswith(buffers)):
            raise ModelLoadError(
                f"The weights hold {unused[0]!r} ({len(unused)} such in all), for which config.json has no place. "
                "Use the config.json that came with the weights."
            )
