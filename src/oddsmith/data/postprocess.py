"""Runs a user's `postprocess`, and gives every block of its output the same Arrow types."""

from collections.abc import Callable
from contextlib import suppress

import numpy as np
import pyarrow as pa

from oddsmith.data.arrow_types import Array, DataType, Table
from oddsmith.data.schema import ERROR, Row, sample_value
from oddsmith.errors import InvalidRequestError, first_line

_UNFIT = (pa.ArrowException, OverflowError, TypeError)


def _is_vague(kind: DataType) -> bool:
    """Whether nulls or empty lists hid a part of the type."""
    return bool(pa.types.is_null(kind)) or any(_is_vague(kind.field(i).type) for i in range(kind.num_fields))


def _arrow_ready(value: object) -> object:
    """Arrow takes arrays of one dimension only."""
    return [_arrow_ready(part) for part in value] if isinstance(value, np.ndarray) and value.ndim > 1 else value


def _merged(kinds: list[DataType]) -> DataType:
    return pa.unify_schemas([pa.schema({"": kind}) for kind in kinds], promote_options="permissive").types[0]


class Postprocessor:
    def __init__(self, function: Callable[[Row], Row] | None, outputs: Row, declared: Row, keeps_errors: bool) -> None:
        self._function, self._outputs, self._declared = function or dict, outputs, declared
        self._keeps_errors = keeps_errors
        self._seen: Row = {}
        """The types of earlier blocks."""

    def table(self, rows: list[Row], input_types: Row) -> Table:
        """`input_types` has those of the input columns that are still as they came."""
        known = input_types | self._outputs
        pairs = [(row, self._apply(row)) for row in rows]
        kinds = self._types(pairs, known)
        if any(map(_is_vague, kinds.values())) or all(row[ERROR] for row in rows):
            # These rows do not show what others will hold, so a made-up one is asked.
            with suppress(Exception):
                sample = rows[0] | {name: sample_value(kind) for name, kind in self._outputs.items()} | {ERROR: ""}
                kinds = self._types([(sample, self._apply(sample)), *pairs], known)
        if not all(row[ERROR] for row in rows):
            self._seen = kinds
        arrays = [
            self._array(name, [self._cell(*pair, name, kind) for pair in pairs], kind) for name, kind in kinds.items()
        ]
        return pa.table(arrays, names=list(kinds))

    def _cell(self, row: Row, result: Row, name: str, kind: DataType) -> object:
        """A row may have failed for the very reason that one of its values is of the wrong type."""
        if row[ERROR]:
            try:
                self._array(name, [result.get(name)], kind)
            except InvalidRequestError:
                return None
        return result.get(name)

    def _apply(self, row: Row) -> Row:
        try:
            result = self._function(dict(row))
            if not isinstance(result, dict):
                raise InvalidRequestError(f"postprocess must return a dict, not a {type(result).__name__}.")
        except Exception:
            if not row[ERROR]:
                raise
            result = {}
        return result | {ERROR: row[ERROR]} if self._keeps_errors else result

    def _types(self, pairs: list[tuple[Row, Row]], known: Row) -> Row:
        good = [pair for pair in pairs if not pair[0][ERROR]]
        names = dict.fromkeys([*self._seen, *(name for _, result in (*good, *pairs) for name in result)])
        ordered = sorted(names, key=lambda name: name == ERROR)
        return {name: self._declared.get(name) or self._type(name, good, pairs, known) for name in ordered}

    def _type(self, name: str, good: list[tuple[Row, Row]], pairs: list[tuple[Row, Row]], known: Row) -> DataType:
        held = [(row, result[name]) for row, result in good if name in result]
        if not held and name in self._seen:
            return self._seen[name]
        held = held or [(row, result[name]) for row, result in pairs if name in result][:1]
        # A column that is passed on keeps its type. Under a new name, only a list or a dict can be told by identity.
        containers = any(isinstance(value, list | dict | np.ndarray) for _, value in held)
        for source in (name, *known) if containers else (name,):
            if source in known and all(value is row.get(source) for row, value in held):
                return known[source]
        inferred = self._array(name, [value for _, value in held], None).type
        try:
            return _merged([self._seen.get(name, inferred), inferred])
        except _UNFIT as error:
            raise self._unfit(name, error) from error

    def _array(self, name: str, values: list[object], kind: DataType) -> Array:
        try:
            if isinstance(kind, pa.BaseExtensionType):  # Ray's tensors, which it knows how to build.
                from ray.data.block import BlockAccessor

                return BlockAccessor.batch_to_block({name: values})[name]
            return pa.array([_arrow_ready(value) for value in values], kind)
        except _UNFIT as error:
            raise self._unfit(name, error) from error

    def _unfit(self, name: str, error: Exception) -> InvalidRequestError:
        return InvalidRequestError(
            f"The column {name!r} has no single Arrow type ({first_line(error)}). "
            "Return it as JSON text, drop it in postprocess, or declare it in output_types.",
            "postprocess",
        )
