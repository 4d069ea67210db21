"""Checks that turn a caller's value into a plain Python one, or refuse it by name."""

import math
import numbers
import reprlib
from collections.abc import Collection, Mapping
from typing import Any, NoReturn

from oddsmith.errors import InvalidRequestError

INT32_MAX = 2**31 - 1
FLOAT32_MAX = (2 - 2**-23) * 2.0**127

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 60
_brief.maxlevel = 2


def shown(value: object) -> str:
    """A value as an error message quotes it: short, and with control characters escaped."""
    try:
        return _brief.repr(_plain(value))
    except ValueError:  # Python will not print an integer of thousands of digits.
        return "a huge number"


def refuse(name: str, value: object, allowed: str) -> NoReturn:
    raise InvalidRequestError(f"{name} must be {allowed}, got {shown(value)}.", name)


def require(condition: object, name: str | None, message: str) -> None:
    if not condition:
        raise InvalidRequestError(message, name)


def absent(**unsupported: object) -> None:
    """For arguments that vLLM's signatures have, and that Oddsmith cannot honour."""
    for name, value in unsupported.items():
        if value is not None:
            refuse(name, value, "None, since Oddsmith does not support it")


def _plain(value: object) -> Any:
    """NumPy's arrays and scalars become Python's own, without NumPy being imported."""
    to_list = getattr(type(value), "tolist", None)
    return to_list(value) if to_list else value


def boolean(name: str, value: object) -> bool:
    flag = _plain(value)
    if not isinstance(flag, bool):
        refuse(name, value, "True or False")
    return flag


def integer(name: str, value: object, least: int, most: int = INT32_MAX) -> int:
    whole = _plain(value)
    if isinstance(whole, bool) or not isinstance(whole, int) or not least <= whole <= most:
        refuse(name, value, f"an integer from {least} to {most}")
    return int(whole)


def number(name: str, value: object, least: float = -math.inf, most: float = math.inf, *, above: bool = False) -> float:
    """A number that float32 can hold, from `least` (or just above it) to `most`."""
    real = _plain(value)
    if (
        isinstance(real, bool)
        or not isinstance(real, numbers.Real)
        or not max(least, -FLOAT32_MAX) <= real <= min(most, FLOAT32_MAX)  # type: ignore[operator]
        or (above and real == least)
    ):
        allowed = "a finite float32 number"
        if math.isfinite(least):
            allowed += f", {'above' if above else 'at least'} {least:g}"
        if math.isfinite(most):
            allowed += f", at most {most:g}"
        refuse(name, value, allowed)
    return float(real)


def text(name: str, value: object) -> str:
    string = _plain(value)
    if not isinstance(string, str):
        refuse(name, value, "a string")
    try:
        string.encode()
    except UnicodeEncodeError:
        refuse(name, value, "valid Unicode, with no lone surrogate")
    return string


def one_of(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        refuse(name, value, "one of " + ", ".join(choices))
    return str(value)


def items(name: str, value: object, most: int = INT32_MAX) -> list[Any]:
    listed = _plain(value)
    if not isinstance(listed, Collection) or isinstance(listed, str | bytes | Mapping):
        refuse(name, value, "a list")
    if len(listed) > most:
        raise InvalidRequestError(f"{name} may have at most {most} entries, got {len(listed)}.", name)
    return list(listed)


def mapping(name: str, value: object) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        refuse(name, value, "a dict")
    return dict(value)


def token_ids(name: str, value: object, vocab_size: int | None = None) -> list[int]:
    ids = [token if type(token) is int else _plain(token) for token in items(name, value)]
    end = vocab_size or INT32_MAX
    for token in ids:
        if type(token) is not int or not 0 <= token < end:
            last = vocab_size - 1 if vocab_size else "the vocabulary size - 1"
            raise InvalidRequestError(f"{name} takes token ids, integers from 0 to {last}; got {shown(token)}.", name)
    return ids


def phrases(name: str, value: object, most: int, longest: int) -> list[str]:
    """One string or several, none empty, without repeats."""
    strings = [text(name, string) for string in items(name, [value] if isinstance(value, str) else value, most)]
    for string in strings:
        if not 0 < len(string) <= longest:
            refuse(name, string, f"strings of 1 to {longest} characters")
    return list(dict.fromkeys(strings))


def logprob_limit(name: str, count: int | None, limit: int, vocab_size: int = INT32_MAX) -> None:
    if count is None or limit == -1:
        return
    wanted, asked = (vocab_size, "-1 (the whole vocabulary)") if count == -1 else (count, str(count))
    if wanted > limit:
        raise InvalidRequestError(
            f"{name} may be at most {limit}, got {asked}. Raise the engine's max_logprobs; -1 lifts the limit.", name
        )


def priority(value: object) -> int:
    return integer("priority", value, -INT32_MAX)


def nests_within(value: object, depth: int) -> bool:
    """Whether JSON data has at most so many levels of lists and dicts."""
    level: list[Any] = [[value]]
    for _ in range(depth + 1):
        values = (item for node in level for item in (node.values() if isinstance(node, dict) else node))
        if not (level := [item for item in values if isinstance(item, dict | list)]):
            return True
    return False


def truncation(name: str, value: object) -> int:
    return integer(name, value, -1) or refuse(name, value, "at least 1, or -1 to fit the context")


def in_bytes(size: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.4g} {unit}"
        size /= 1024
    return f"{size:.4g} TiB"
