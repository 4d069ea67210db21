"""Per-token probabilities: NumPy arrays, and vLLM's list of mappings as a lazy view on them."""

import bisect
import codecs
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self, overload

import numpy as np

from oddsmith.base.arrays import Floats, Ints
from oddsmith.base.drawable import Drawable
from oddsmith.base.json_data import JsonObject, json_safe

# A character has at most four bytes, so no more tokens than this can hold the start of one.
CONTEXT_TOKENS = 3
_ENTRIES_SHOWN, _POSITIONS_SHOWN = 21, 4


@dataclass
class Logprob:
    logprob: float
    rank: int | None = None
    decoded_token: str | None = None


@dataclass(frozen=True, eq=False)
class LogprobArrays:
    """One row for each of T positions. A position with no score has NaN values, rank 0 and top ids of -1."""

    token_ids: Ints
    """[T] The token at each position."""
    chosen: Floats
    """[T] Its value."""
    ranks: Ints
    """[T] How many tokens were at least as likely."""
    top_ids: Ints
    """[T, k] The best k, best first; or `logprob_token_ids`, in their order."""
    top_values: Floats
    """[T, k]"""
    full: Floats | None = None
    """[T, V] The whole vocabulary by id, where -1 was asked for; k is then 0."""
    entropy: Floats | None = None
    """[T] In nats, where it was asked for."""
    top_ranks: Ints | None = None
    """[T, k] The ranks of `logprob_token_ids`. The best k need none, since theirs are 1 to k."""
    mass: Floats | None = None
    """[T] The logprob of a set of tokens together. Only scoring asks for it."""

    def __len__(self) -> int:
        return len(self.token_ids)

    def __getitem__(self, rows: slice) -> Self:
        return type(self)(*[column if column is None else column[rows] for column in vars(self).values()])  # type: ignore[arg-type]

    def __repr__(self) -> str:
        shapes = (
            f"{name}={column.dtype}{list(column.shape)}" for name, column in vars(self).items() if column is not None
        )
        return f"LogprobArrays({', '.join(shapes)})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LogprobArrays) and all(
            mine is theirs if mine is None or theirs is None else np.array_equal(mine, theirs, equal_nan=True)
            for mine, theirs in zip(vars(self).values(), vars(other).values(), strict=True)
        )


def concatenate(parts: Sequence[LogprobArrays]) -> LogprobArrays:
    columns = zip(*(vars(part).values() for part in parts), strict=True)
    return LogprobArrays(*[None if column[0] is None else np.concatenate(column) for column in columns])  # type: ignore[arg-type]


def alternative_ranks(arrays: LogprobArrays, row: int) -> Sequence[int]:
    """The rank of each of a position's `top_ids`."""
    return range(1, arrays.top_ids.shape[1] + 1) if arrays.top_ranks is None else arrays.top_ranks[row].tolist()


class _Position(Mapping[int, Logprob]):
    """The actual token first, then the alternatives: best first, or in the order of `logprob_token_ids`."""

    def __init__(self, arrays: LogprobArrays, row: int, decode: Callable[[int], str | None]) -> None:
        self._arrays, self._row, self._decode = arrays, row, decode
        self._token = int(arrays.token_ids[row])
        self._full = None if arrays.full is None else arrays.full[row]

    @cached_property
    def _entries(self) -> dict[int, tuple[float, int]]:
        arrays, row = self._arrays, self._row
        ids = arrays.top_ids[row] if self._full is None else np.argsort(-self._full, kind="stable")
        values = arrays.top_values[row] if self._full is None else self._full[ids]
        ranks = alternative_ranks(arrays, row) if self._full is None else range(1, len(ids) + 1)
        entries = {self._token: (float(arrays.chosen[row]), int(arrays.ranks[row]))}
        entries.update(zip(ids.tolist(), zip(values.tolist(), ranks, strict=True), strict=True))
        return entries

    def __getitem__(self, token: int) -> Logprob:
        full = self._full
        if full is None or "_entries" in vars(self):
            value, rank = self._entries[token]
        elif isinstance(token, int | np.integer) and 0 <= token < len(full):  # One look-up needs no sort.
            value = float(full[token])
            rank = 1 + int(np.count_nonzero(full[:token] >= value) + np.count_nonzero(full[token:] > value))
        else:
            raise KeyError(token)
        return Logprob(value, rank, self._decode(int(token)))

    def __iter__(self) -> Iterator[int]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries if self._full is None else self._full)

    def __repr__(self) -> str:
        if len(self) <= _ENTRIES_SHOWN:
            return repr(dict(self))
        return f"{{{self._token}: {self[self._token]}, ... {len(self) - 1} more}}"


class Logprobs(Sequence[Mapping[int, Logprob] | None], Drawable):
    """For each position, a mapping from token id to `Logprob`, or None where there is no score.

    `arrays` has the same numbers with no Python object for each.
    """

    def __init__(
        self,
        parts: Sequence[LogprobArrays],
        token_bytes: Callable[[int], bytes] | None,
        context: Sequence[int] = (),
        are_logits: bool = False,
    ) -> None:
        self._parts = list(parts)
        self._ends = list(itertools.accumulate(map(len, parts)))
        self._token_bytes, self._are_logits = token_bytes, are_logits
        self._context = list(context[-CONTEXT_TOKENS:])

    @property
    def arrays(self) -> LogprobArrays:
        if len(self._parts) > 1:
            self._parts, self._ends = [concatenate(self._parts)], self._ends[-1:]
        return self._parts[0]

    def __len__(self) -> int:
        return self._ends[-1]

    @overload
    def __getitem__(self, index: int) -> Mapping[int, Logprob] | None: ...
    @overload
    def __getitem__(self, index: slice) -> Self: ...
    def __getitem__(self, index: int | slice) -> Mapping[int, Logprob] | Self | None:
        # From the parts, because joining whole vocabularies would double their memory.
        if isinstance(index, slice):
            start, stop, step = index.indices(len(self))
            parts = self._parts_between(start, stop) if step == 1 else [self.arrays[index]]
            return type(self)(parts, self._token_bytes, self._tokens_before(start), self._are_logits)
        position = range(len(self))[index]
        at = bisect.bisect_right(self._ends, position)
        part, row = self._parts[at], position - self._ends[at] + len(self._parts[at])
        return _Position(part, row, self._decoder(position)) if part.ranks[row] else None

    def _parts_between(self, start: int, stop: int) -> list[LogprobArrays]:
        offsets = zip(self._parts, [0, *self._ends], strict=False)
        parts = [part[max(0, start - at) : max(0, stop - at)] for part, at in offsets]
        return [part for part in parts if len(part)] or parts[:1]

    @cached_property
    def _tokens(self) -> list[int]:
        return [*self._context, *(token for part in self._parts for token in part.token_ids.tolist())]

    def _tokens_before(self, position: int) -> list[int]:
        end = len(self._context) + position
        return self._tokens[max(0, end - CONTEXT_TOKENS) : end]

    def decoded_token(self, position: int) -> str | None:
        """The text of the token at a position, even one that has no score."""
        position = range(len(self))[position]
        return self._decoder(position)(self._tokens[len(self._context) + position])

    def _decoder(self, row: int) -> Callable[[int], str | None]:
        """A token that ends inside a character leaves it out; the one that completes it has it whole."""
        token_bytes = self._token_bytes
        if token_bytes is None:
            return lambda token: None
        before = b"".join(map(token_bytes, self._tokens_before(row)))
        pending = before[codecs.utf_8_decode(before, "replace", False)[1] :]
        return lambda token: codecs.utf_8_decode(pending + token_bytes(token), "replace", False)[0]

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Logprobs):
            return self.arrays == other.arrays
        return isinstance(other, list) and list(self) == other

    def __add__(self, other: Sequence[object]) -> list[object]:
        return [*self, *other]

    def __radd__(self, other: Sequence[object]) -> list[object]:
        return [*other, *self]

    def __repr__(self) -> str:
        arrays = self[:_POSITIONS_SHOWN].arrays
        texts = (
            self.decoded_token(at) if self._token_bytes else int(token) for at, token in enumerate(arrays.token_ids)
        )
        shown = [f"{text!r} {value:.3f}" for text, value in zip(texts, arrays.chosen.tolist(), strict=True)]
        count = arrays.top_ids.shape[1]
        breadth = f"top {count}" if arrays.top_ranks is None else f"{count} requested"
        if arrays.full is not None:
            breadth = f"all {arrays.full.shape[1]} tokens"
        if len(self) > len(shown):
            shown.append("...")
        return f"<{len(self)} {'logits' if self._are_logits else 'logprobs'}, {breadth}: {', '.join(shown)}>"

    def __reduce__(self) -> tuple[object, ...]:
        """Takes along the bytes of the tokens that appear, not the tokenizer."""
        arrays, token_bytes = self.arrays, self._token_bytes
        if token_bytes is not None:
            ids = {*self._context, *arrays.token_ids.tolist(), *arrays.top_ids[arrays.ranks > 0].ravel().tolist()}
            wanted = ids if arrays.full is None else range(arrays.full.shape[1])
            token_bytes = {token: token_bytes(token) for token in wanted}.__getitem__
        return type(self), ([arrays], token_bytes, self._context, self._are_logits)


class FlatLogprobs(Logprobs):
    """`Logprobs`, with every position's entries end to end in plain lists as well."""

    @cached_property
    def _flat(self) -> list[Mapping[int, Logprob]]:
        return [dict(position.items()) if position else {} for position in self]

    @cached_property
    def end_indices(self) -> list[int]:
        return np.cumsum([len(position) for position in self._flat], dtype=int).tolist()  # type: ignore[no-any-return]

    @cached_property
    def start_indices(self) -> list[int]:
        return [0, *self.end_indices][:-1]

    @cached_property
    def token_ids(self) -> list[int]:
        return [token for position in self._flat for token in position]

    @cached_property
    def logprobs(self) -> list[float]:
        return [entry.logprob for position in self._flat for entry in position.values()]

    @cached_property
    def ranks(self) -> list[int | None]:
        return [entry.rank for position in self._flat for entry in position.values()]

    @cached_property
    def decoded_tokens(self) -> list[str | None]:
        return [entry.decoded_token for position in self._flat for entry in position.values()]


def holds_logits(logprobs: Logprobs) -> bool:
    return logprobs._are_logits


def token_decoder(logprobs: Logprobs, position: int) -> Callable[[int], str | None]:
    """Gives the text that any token would have at a position, or None if the request was not detokenized."""
    return logprobs._decoder(position)


def token_bytes_of(logprobs: Logprobs) -> Callable[[int], bytes] | None:
    """None if the request was not detokenized."""
    return logprobs._token_bytes


def position_as_json(position: Mapping[int, Logprob] | None) -> JsonObject | None:
    if position is None:
        return None
    return {str(token): {**vars(entry), "logprob": json_safe(entry.logprob)} for token, entry in position.items()}
