"""Reads text as people save it."""

import codecs
import sys
from pathlib import Path

from oddsmith.errors import InvalidRequestError

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_text(path: Path | None) -> str:
    """A file, or standard input, with its byte-order mark dropped and its lines ended by \\n."""
    name = path or "standard input"
    try:
        data = path.read_bytes() if path else sys.stdin.buffer.read()
        text = data.decode(next((codec for mark, codec in _MARKS.items() if data.startswith(mark)), "utf-8-sig"))
    except OSError as error:
        raise InvalidRequestError(f"Could not read {name}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise InvalidRequestError(f"{name} is not UTF-8 (see byte {error.start}). Save it as UTF-8.") from error
    if "\0" in text:
        raise InvalidRequestError(f"{name} holds NUL bytes, so it is binary or unmarked UTF-16. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")
