"""Finds the first place at which a claimed result is not the actual one."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from oddsmith.base.json_data import JsonObject
from oddsmith.verification.report import Difference

_Path = tuple[str | int, ...]
# Every other list runs along the tokens.
_NOT_BY_TOKEN = ("choices", "completions", "label_scores", "tool_calls", "token_parts", "shape")
_TOKEN_FIELDS = ("generated_tokens", "token_ids", "tokens", "token", "token_id")


class _Mismatch(NamedTuple):
    path: _Path
    claimed: object
    actual: object

    @property
    def position(self) -> int | None:
        steps = itertools.pairwise(self.path)
        return next((step for name, step in steps if isinstance(step, int) and name not in _NOT_BY_TOKEN), None)

    @property
    def order(self) -> tuple[bool, float, bool]:
        """Causes come before their effects: the prompt, then each token, then its numbers, and last the totals."""
        names = [step for step in self.path if isinstance(step, str)]
        is_about_prompt = any(name.startswith("prompt") or name in ("seed", "params") for name in names)
        position = math.inf if self.position is None else self.position
        return not is_about_prompt, position, names[-1] not in _TOKEN_FIELDS


def _mismatches(claimed: object, actual: object, path: _Path) -> Iterator[_Mismatch]:
    if claimed == actual:
        return
    if isinstance(claimed, dict) and isinstance(actual, dict):
        for key in actual | claimed:
            yield from _mismatches(claimed.get(key), actual.get(key), (*path, key))
    elif isinstance(claimed, list) and isinstance(actual, list):
        for index, pair in enumerate(itertools.zip_longest(claimed, actual)):
            yield from _mismatches(*pair, (*path, index))
    elif not (actual is None and claimed in ([], {})):  # Clients add empty fields of their own.
        yield _Mismatch(path, claimed, actual)


def first_difference(place: str, claimed: JsonObject, actual: JsonObject) -> Difference | None:
    first = min(_mismatches(claimed, actual, ()), key=lambda mismatch: mismatch.order, default=None)
    if first is None:
        return None
    field = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in first.path)
    return Difference(place, first.position, field.removeprefix("."), first.claimed, first.actual)
