"""Reads text as people save it."""

import codecs
import io
import sys
from collections.abc import Iterator
from pathlib import Path

from oddsmith.errors import InvalidRequestError

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_lines(path: Path | None, longest: int = -1) -> Iterator[str]:
    """A file, or standard input, with its byte-order mark dropped and its lines ended by \\n.

    A line of more than `longest` characters comes in parts.
    """
    name, number = path or "standard input", 1
    try:
        with open(path or sys.stdin.fileno(), "rb", closefd=bool(path)) as stream:
            start = stream.peek(4)
            codec = next((codec for mark, codec in _MARKS.items() if start.startswith(mark)), "utf-8-sig")
            text = io.TextIOWrapper(stream, codec, "surrogateescape")
            while line := text.readline(longest):
                if "\0" in line:
                    raise InvalidRequestError(
                        f"{name} holds NUL bytes, so it is binary or unmarked UTF-16. Save it as UTF-8."
                    )
                line.encode()  # Fails on the escapes of bad bytes, which tells their line.
                number += line.endswith("\n")
                yield line
    except OSError as error:
        raise InvalidRequestError(f"Could not read {name}: {error.strerror}.") from error
    except UnicodeEncodeError as error:
        raise InvalidRequestError(f"{name} is not UTF-8 (see line {number}). Save it as UTF-8.") from error
    except UnicodeDecodeError as error:
        raise InvalidRequestError(f"{name} is not valid {codec.upper()}. Save it as UTF-8.") from error


def read_text(path: Path | None) -> str:
    return "".join(read_lines(path))
