"""Parses the header of one GGUF file. No count in it is trusted before it has been checked."""

import itertools
import math
import mmap
import struct
from array import array
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np

from oddsmith.base.arithmetic import round_up
from oddsmith.base.checks import shown
from oddsmith.base.json_data import JsonObject
from oddsmith.checkpoints.gguf.tensor_types import TensorType, readable_type, type_name
from oddsmith.errors import ModelLoadError, first_line

_FLOAT32, _STRING, _ARRAY = 6, 8, 9
_NUMBER_CODES = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", _FLOAT32: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_LENGTH = struct.Struct("<Q")
_LFS_POINTER = b"version https://git-lfs"
_OLD_MAGICS = (b"lmgg", b"fmgg", b"tjgg")

# Each is several times what the largest real file needs.
_MAX_HEADER_BYTES = 128 << 20
_MAX_ENTRIES = 1 << 16
_MAX_ARRAY_ITEMS = 1 << 22
_MAX_RANK = 4


class StoredTensor(NamedTuple):
    file: Path
    offset: int
    type: TensorType
    shape: tuple[int, ...]
    """In NumPy's order, which is the reverse of the file's."""

    @property
    def values(self) -> int:
        return math.prod(self.shape)

    @property
    def size(self) -> int:
        return self.values // self.type.block_values * self.type.block_bytes


@dataclass(frozen=True)
class _Strings:
    data: bytes
    bounds: "array[int]"
    """Where each string's length starts in `data`, and where the last string ends."""

    def tolist(self) -> list[str]:
        data, skip = self.data, _LENGTH.size
        return [data[start + skip : end].decode() for start, end in itertools.pairwise(self.bounds)]


@dataclass(frozen=True)
class Header:
    file: Path
    settings: JsonObject
    """Every key but the vocabulary's arrays."""
    packed: dict[str, "_Strings | np.ndarray[Any, Any]"]
    """Those arrays. As Python's objects they would take tens of megabytes for as long as the header is kept."""
    tensors: dict[str, StoredTensor]

    def vocabulary(self) -> JsonObject:
        try:
            return {key: items.tolist() for key, items in self.packed.items()}
        except UnicodeDecodeError as error:
            raise damaged(self.file, f"its vocabulary holds {shown(error.object)}, which is not UTF-8") from error


def damaged(file: Path, cause: str) -> ModelLoadError:
    return ModelLoadError(f"{file} is truncated or damaged: {cause}. Delete it and download it again.")


def read_header(file: Path) -> Header:
    try:
        with file.open("rb") as stream:
            _check_start(file, stream.read(len(_LFS_POINTER)))
            with mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _Parser(file, data).header()
    except OSError as error:
        raise ModelLoadError(f"{file} cannot be read ({first_line(error)}).") from error


def _check_start(file: Path, start: bytes) -> None:
    magic, version = start[:4], start[4:8]
    if start == _LFS_POINTER:
        raise ModelLoadError(f"{file} is a Git LFS pointer, not the weights. Run `git lfs pull` in its folder.")
    if magic in _OLD_MAGICS:
        raise ModelLoadError(f"{file} is in GGML's format, which GGUF has replaced. Download a GGUF file.")
    if not b"GGUF".startswith(magic):
        raise ModelLoadError(
            f"{file} is not a GGUF file: it starts with {shown(start[:8])}. "
            "Give a GGUF file, or the folder that holds config.json."
        )
    if len(version) < 4:
        raise damaged(file, f"it has only {len(start)} bytes")
    if int.from_bytes(version, "big") in (2, 3):
        raise ModelLoadError(f"{file} is big-endian. Download the usual file, or use gguf-convert-endian.")
    if (number := int.from_bytes(version, "little")) not in (2, 3):
        raise ModelLoadError(f"{file} has GGUF version {number}, and only 2 and 3 are read. Download another file.")


class _Parser:
    def __init__(self, file: Path, data: mmap.mmap) -> None:
        self._file, self._data = file, data
        self._at, self._end = 8, min(len(data), _MAX_HEADER_BYTES)
        self._items_left = _MAX_ARRAY_ITEMS
        self._subject = "the header"
        """What is being read, for an error to name."""

    def header(self) -> Header:
        tensor_count, key_count = self._count("tensors", _MAX_ENTRIES), self._count("keys", _MAX_ENTRIES)
        header = Header(self._file, {}, {}, {})
        for _ in range(key_count):
            self._add_key(header)
        alignment = header.settings.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 8 or alignment.bit_count() != 1:
            self._fail(f"general.alignment is {shown(alignment)}, not a power of two from 8 up")
        for _ in range(tensor_count):
            self._add_tensor(header, alignment)
        self._place_tensors(header.tensors, round_up(self._at, alignment))
        return header

    def _add_key(self, header: Header) -> None:
        key = self._name("key")
        if key in header.settings or key in header.packed:
            self._fail(f"{self._subject} comes twice")
        kind = self._number("I")
        if kind != _ARRAY:
            header.settings[key] = self._scalar(kind)
        elif key.startswith("tokenizer.ggml."):
            header.packed[key] = self._array()
        else:
            try:
                header.settings[key] = self._array().tolist()
            except UnicodeDecodeError:
                self._fail(f"{self._subject} holds text that is not UTF-8")

    def _add_tensor(self, header: Header, alignment: int) -> None:
        name = self._name("tensor")
        if name in header.tensors:
            self._fail(f"{self._subject} comes twice")
        rank = self._number("I")
        if not 1 <= rank <= _MAX_RANK:
            self._fail(f"{self._subject} has {rank} dimensions")
        shape = tuple(reversed([self._number("Q") for _ in range(rank)]))
        number, offset = self._number("I"), self._number("Q")
        kind = readable_type(number)
        if kind is None:
            raise ModelLoadError(
                f"{self._file} stores {self._subject} in the type {type_name(number)}, which Oddsmith cannot read. "
                "Choose another quantisation, such as Q4_K_M."
            )
        if 0 in shape or shape[-1] % kind.block_values:
            self._fail(f"{self._subject} has the shape {list(shape)}, which is not whole blocks of {kind.name}")
        if offset % alignment:
            self._fail(f"{self._subject} is not aligned to {alignment} bytes")
        header.tensors[name] = StoredTensor(self._file, offset, kind, shape)

    def _place_tensors(self, tensors: dict[str, StoredTensor], data_start: int) -> None:
        """Counts their offsets from the start of the file, and sees that each has its own part of it."""
        end, previous = data_start, ""
        for name, tensor in sorted(tensors.items(), key=lambda item: item[1].offset):
            start = data_start + tensor.offset
            if start < end:
                self._fail(f"the tensors {shown(previous)} and {shown(name)} overlap")
            end, previous = start + tensor.size, name
            if end > len(self._data):
                self._fail(f"the tensor {shown(name)} ends at byte {end}, and the file has {len(self._data)}")
            tensors[name] = tensor._replace(offset=start)

    def _scalar(self, kind: int) -> object:
        if kind == _STRING:
            return self._text()
        value = self._number(self._code(kind))
        # The shortest decimal with the same bits is the one that was written: 0.6, not 0.6000000238.
        return float(str(np.float32(value))) if kind == _FLOAT32 else value

    def _array(self) -> "_Strings | np.ndarray[Any, Any]":
        kind, count = self._number("I"), self._count("items", self._items_left)
        self._items_left -= count
        if kind == _STRING:
            return self._strings(count)
        dtype = np.dtype(f"<{self._code(kind)}")
        return np.frombuffer(self._bytes(count * dtype.itemsize), dtype)

    def _strings(self, count: int) -> _Strings:
        """Most of the time goes here, so the loop does as little as it can."""
        data, start, length_at, skip = self._data, self._at, _LENGTH.unpack_from, _LENGTH.size
        bounds, size = array("Q", [0]), 0
        try:
            for _ in range(count):
                size += skip + length_at(data, start + size)[0]
                bounds.append(size)
        except (struct.error, OverflowError):
            self._overrun()
        return _Strings(self._bytes(size), bounds)

    def _code(self, kind: int) -> str:
        return _NUMBER_CODES.get(kind) or self._fail(f"{self._subject} has values of the unknown type {kind}")

    def _count(self, what: str, most: int) -> int:
        count: int = self._number("Q")
        if count > most:
            self._fail(f"{self._subject} claims {count} {what}")
        return count

    def _name(self, what: str) -> str:
        self._subject = f"the name of a {what}"
        name = self._text()
        self._subject = f"the {what} {shown(name)}"
        return name

    def _text(self) -> str:
        return self._bytes(self._number("Q")).decode(errors="replace")

    def _number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self._bytes(struct.calcsize(f"<{code}")))[0]

    def _bytes(self, size: int) -> bytes:
        start, self._at = self._at, self._at + size
        if self._at > self._end:
            self._overrun()
        return self._data[start : self._at]

    def _overrun(self) -> NoReturn:
        limit = "the end of the file" if self._end == len(self._data) else "the size of any real header"
        self._fail(f"{self._subject} runs past {limit}")

    def _fail(self, cause: str) -> NoReturn:
        raise damaged(self._file, cause)
