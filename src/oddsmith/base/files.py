"""Reads text as people save it, and tells files apart."""

import functools
import hashlib
import io
import logging
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from oddsmith.errors import InvalidRequestError

_log = logging.getLogger("oddsmith")

_SAMPLE_BYTES = 1 << 16
_UTF8 = "utf-8-sig"
# From Beautiful Soup's names to the codecs that also drop a byte-order mark.
_CODECS = {
    "utf-16le": "utf-16",
    "utf-16be": "utf-16",
    "utf-32le": "utf-32",
    "utf-32be": "utf-32",
    "windows-1252": "windows-1252",
}


def read_lines(path: Path | None, longest: int = -1) -> Iterator[str]:
    """A file, or standard input, with its byte-order mark dropped and its lines ended by \\n.

    A line of more than `longest` characters comes in parts.
    """
    name, number = path or "standard input", 1
    try:
        with _open_seekable(path) as stream:
            codec = _codec_of(_first_line_beyond_ascii(stream))
            encoding = codec.removesuffix("-sig").upper()
            text = io.TextIOWrapper(stream, codec, "surrogateescape")
            while line := text.readline(longest):
                if "\0" in line:
                    raise InvalidRequestError(
                        f"{name} holds NUL bytes, so it is binary or unmarked UTF-16. Save it as UTF-8."
                    )
                line.encode()  # Fails on the escapes of bad bytes, which tells their line.
                number += line.count("\n")
                yield line
    except OSError as error:
        raise InvalidRequestError(f"Could not read {name}: {error.strerror}.") from error
    except UnicodeEncodeError as error:
        raise InvalidRequestError(f"{name} is not {encoding} (see line {number}). Save it as UTF-8 text.") from error
    except UnicodeError as error:
        raise InvalidRequestError(f"{name} is not valid {encoding}. Save it as UTF-8.") from error
    if codec != _UTF8:
        warn_once(f"{name} was read as {encoding}. If its text comes out wrong, save it as UTF-8.")


def read_text(path: Path | None) -> str:
    return "".join(read_lines(path))


@functools.lru_cache
def warn_once(message: str) -> None:
    """A job reads its input several times, and one warning is enough."""
    _log.warning(message)


@contextmanager
def _open_seekable(path: Path | None) -> Iterator[IO[bytes]]:
    with open(path or sys.stdin.fileno(), "rb", closefd=bool(path)) as stream:
        if stream.seekable():
            yield stream
            return
        with tempfile.SpooledTemporaryFile(max_size=1 << 24) as copy:
            shutil.copyfileobj(stream, copy)
            copy.seek(0)
            yield copy


def _first_line_beyond_ascii(stream: IO[bytes]) -> bytes:
    """Only such a line tells encodings apart, however late it comes. The stream is left where it was."""
    start = stream.tell()
    line = stream.readline(_SAMPLE_BYTES)
    while line and line.isascii():
        line = stream.readline(_SAMPLE_BYTES)
    if not line.endswith(b"\n"):  # It may have been cut inside a UTF-8 character, whose later bytes are in this range.
        line += re.split(rb"[^\x80-\xbf]", stream.read(3))[0]
    stream.seek(start)
    return line


def _codec_of(sample: bytes) -> str:
    if not sample:
        return _UTF8
    from bs4 import UnicodeDammit  # Slow to import.

    # It tries these in order, where statistical detectors take short or odd UTF-8 for something else.
    # Latin-1 fits any bytes, so it ends the search; such a file is then refused as bad UTF-8.
    padded = sample.ljust(4)  # It looks for a byte-order mark only in four bytes or more.
    found = UnicodeDammit(padded, user_encodings=["utf-8", "windows-1252", "latin-1"])
    return _CODECS.get(str(found.detector.sniffed_encoding or found.original_encoding), _UTF8)


def digest(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
