"""Tokens are bytes, and a character can lie in several of them."""

import codecs
import re

_STRAY_BYTES = re.compile("[\udc80-\udcff]+")


def _in_hex(stray: re.Match[str]) -> str:
    return f"<{stray[0].encode(errors='surrogateescape').hex(' ').upper()}>"


def readable(data: bytes) -> str:
    """Bytes that make no whole character are written as in <E7 95>."""
    return _STRAY_BYTES.sub(_in_hex, data.decode(errors="surrogateescape"))


def joins(before: bytes, token: bytes) -> bool:
    """Whether a token goes on with a character that the bytes before it leave unfinished."""
    is_continuation = b"\x80" <= token[:1] <= b"\xbf"
    return is_continuation and codecs.utf_8_decode(before, "replace", False)[1] < len(before)
