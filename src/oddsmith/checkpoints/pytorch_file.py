"""Where each tensor lies in a state dict that `torch.save` wrote. Reading it needs no torch, and runs none of its code.

The file is a zip archive. Its `data.pkl` describes each tensor as a view of a storage, and `data/KEY` has that storage.
"""

import io
import math
import pickle
import struct
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import IO, NamedTuple

from oddsmith.base.checks import shown
from oddsmith.checkpoints.safetensors_file import StoredTensor
from oddsmith.errors import ModelLoadError, first_line

_OLD_FORMAT_MAGIC = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")
_ZIP_LOCAL_HEADER = struct.Struct("<26xHH")  # It ends in the lengths of the name and the padding that follow it.


class _Element(NamedTuple):
    dtype: str
    """As safetensors names it."""
    size: int


_ELEMENTS = {
    "torch.BFloat16Storage": _Element("BF16", 2),
    "torch.HalfStorage": _Element("F16", 2),
    "torch.FloatStorage": _Element("F32", 4),
    "torch.DoubleStorage": _Element("F64", 8),
    "torch.BoolStorage": _Element("BOOL", 1),
    "torch.ByteStorage": _Element("U8", 1),
    "torch.CharStorage": _Element("I8", 1),
    "torch.ShortStorage": _Element("I16", 2),
    "torch.IntStorage": _Element("I32", 4),
    "torch.LongStorage": _Element("I64", 8),
}


class _Storage(NamedTuple):
    element: _Element
    key: str


class _View(NamedTuple):
    """Its offset and strides count elements."""

    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    flags: object
    """Set if torch negates or conjugates the stored values as it reads them."""

    @property
    def is_contiguous(self) -> bool:
        step = 1
        for size, stride in zip(reversed(self.shape), reversed(self.strides), strict=True):
            if size > 1 and stride != step:
                return 0 in self.shape
            step *= size
        return True


class _UnsupportedError(Exception):
    """The file may be sound, but we do not read its kind."""


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> object:
        """All that the pickle can call. It can also set a function's attributes, so each is made anew."""
        match f"{module}.{name}":
            case "collections.OrderedDict":
                return lambda: OrderedDict()
            case "torch._utils._rebuild_tensor_v2":
                return lambda storage, offset, shape, strides, requires_grad, hooks, flags=None: _View(
                    storage, offset, shape, strides, flags
                )
            case "torch._utils._rebuild_parameter":
                return lambda view, requires_grad, hooks: view
            case storage_type if storage_type in _ELEMENTS:
                return _ELEMENTS[storage_type]
            case other:
                raise _UnsupportedError(f"names {shown(other)}, which is not run: only plain tensors are read")

    def persistent_load(self, saved: tuple[str, _Element, str, str, int]) -> _Storage:
        _, element, key, _device, _length = saved
        if not isinstance(element, _Element) or not isinstance(key, str):
            raise ValueError("a storage has no type or no key")
        return _Storage(element, key)


class _Archive:
    def __init__(self, file: Path, stream: IO[bytes]) -> None:
        if _OLD_FORMAT_MAGIC in stream.read(32):
            raise _UnsupportedError("is in the format of PyTorch before 1.6")
        self._file, self._stream, self._zip = file, stream, zipfile.ZipFile(stream)
        if any(entry.compress_type != zipfile.ZIP_STORED for entry in self._zip.infolist()):
            raise _UnsupportedError("is compressed, so it cannot be mapped into memory")
        names = self._zip.namelist()
        self._folder = names[0].partition("/")[0]  # Named after the file, as it was first saved.
        byte_order = f"{self._folder}/byteorder"  # Early versions do not record it.
        if byte_order in names and self._zip.read(byte_order) != b"little":
            raise _UnsupportedError("is big-endian")

    def tensors(self) -> list[StoredTensor]:
        pickled = self._zip.read(f"{self._folder}/data.pkl")  # Read whole, so that its checksum is checked first.
        state = _Unpickler(io.BytesIO(pickled)).load()
        if not isinstance(state, dict):
            raise _UnsupportedError("does not hold a state dict")
        return [self._tensor(name, view) for name, view in state.items()]

    def _tensor(self, name: object, view: object) -> StoredTensor:
        if not isinstance(name, str) or not isinstance(view, _View) or view.flags:
            raise _UnsupportedError(f"holds {shown(name)}, which is not a plain tensor with a name")
        if not all(type(number) is int and number >= 0 for number in (view.offset, *view.shape)):
            raise ValueError(f"{shown(name)} has an invalid offset or shape")
        if not view.is_contiguous:
            raise _UnsupportedError(f"holds {shown(name)}, which is not contiguous, so it cannot be mapped into memory")
        element, entry = view.storage.element, self._zip.getinfo(f"{self._folder}/data/{view.storage.key}")
        if (view.offset + math.prod(view.shape)) * element.size > entry.compress_size:
            raise ValueError(f"{shown(name)} lies outside its storage")
        offset = self._start_of(entry) + view.offset * element.size
        return StoredTensor(name, self._file, offset, element.dtype, tuple(view.shape))

    def _start_of(self, entry: zipfile.ZipInfo) -> int:
        """The library checks an entry's header on opening it, but does not tell where the data begins."""
        self._zip.open(entry).close()
        self._stream.seek(entry.header_offset)
        lengths: tuple[int, int] = _ZIP_LOCAL_HEADER.unpack(self._stream.read(_ZIP_LOCAL_HEADER.size))
        start = self._stream.tell() + sum(lengths)
        if start + entry.compress_size > self._zip.start_dir:
            raise ValueError(f"{shown(entry.filename)} runs past the end of the data")
        return start


def tensors_in(file: Path) -> list[StoredTensor]:
    try:
        with file.open("rb") as stream:
            return _Archive(file, stream).tensors()
    except _UnsupportedError as error:
        raise ModelLoadError(
            f"The weights file {file} {error}. If you trust it, load the model with Transformers, and save it as "
            "safetensors with save_pretrained."
        ) from None
    except Exception as error:  # A damaged pickle can fail in any way.
        raise ModelLoadError(
            f"The weights file {file} is truncated or damaged ({first_line(error)}). Delete it and download it again."
        ) from error
