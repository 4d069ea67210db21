"""A file or a folder, on this machine's disk or at a URL."""

import os
import posixpath
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

import pyarrow as pa
import pyarrow.fs

from oddsmith.errors import InvalidRequestError, first_line

_URL = re.compile(r"(?P<scheme>[a-z][a-z0-9+.-]+://)(?:[^/:]*:[^?]*@)?(?P<place>[^?]*)", re.IGNORECASE)


def is_url(name: str) -> bool:
    return bool(_URL.match(name))


@dataclass(frozen=True)
class Location:
    filesystem: Any
    path: str
    name: str
    """For messages. A URL's keys and options are left out."""

    def __str__(self) -> str:
        return self.name

    def __truediv__(self, child: str) -> "Location":
        return Location(self.filesystem, posixpath.join(self.path, child), posixpath.join(self.name, child))

    def holds(self, other: "Location") -> bool:
        is_same_store = self.filesystem.type_name == other.filesystem.type_name
        return is_same_store and PurePosixPath(other.path).is_relative_to(self.path)

    def info(self) -> pyarrow.fs.FileInfo:
        return self.filesystem.get_file_info(self.path)

    def contents(self, recursive: bool = False) -> dict[str, pyarrow.fs.FileInfo]:
        """By their paths from here, in order. A folder that is not there has none."""
        found = self.filesystem.get_file_info(pyarrow.fs.FileSelector(self.path, True, recursive))
        return {posixpath.relpath(info.path, self.path): info for info in sorted(found, key=lambda info: info.path)}

    def read(self) -> bytes:
        with self.filesystem.open_input_stream(self.path) as stream:
            return bytes(stream.read())

    def write(self, content: bytes) -> None:
        with self.filesystem.open_output_stream(self.path) as stream:
            stream.write(content)


def locate(name: str) -> Location:
    if not (url := _URL.match(name)):
        return Location(pyarrow.fs.LocalFileSystem(), os.path.realpath(name), name)
    shown = url["scheme"] + url["place"]
    try:
        filesystem, path = pyarrow.fs.FileSystem.from_uri(name)
    except (OSError, pa.ArrowException) as error:
        raise InvalidRequestError(
            f"Could not open {shown}: {first_line(str(error).replace(name, shown)).rstrip('.')}. "
            "A URL must be of a store that Arrow can list, such as s3://, gs:// or file://."
        ) from None
    return Location(filesystem, os.path.realpath(path) if filesystem.type_name == "local" else path, shown)


@contextmanager
def refusing(action: str) -> Iterator[None]:
    """Turns a store's error into one line. `action` is such as "read X"."""
    try:
        yield
    except (OSError, pa.ArrowException) as error:
        raise InvalidRequestError(f"Could not {action}: {first_line(error)}") from error
