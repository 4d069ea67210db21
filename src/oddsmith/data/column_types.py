"""Arrow types for columns of JSON values. What no one type can hold unchanged is stored as JSON text."""

import json
from typing import TypeAlias

import pyarrow as pa

from oddsmith.data.arrow_types import Array, DataType
from oddsmith.data.schema import Row

# A dict with more keys than this, over all rows, is data and not a record.
_MOST_FIELDS = 64
_SCALARS = {"bool": pa.bool_(), "int": pa.int64(), "long": pa.int64(), "float": pa.float64(), "str": pa.string()}
_WIDER = {frozenset(("int", "long")): "long", frozenset(("int", "float")): "float"}


_Shape: TypeAlias = "str | list[_Shape] | dict[str, _Shape] | None"
"""What the values of a column have in common: the name of a scalar, [shape], {key: shape} or "mixed"."""


def _widened(shape: _Shape, value: object) -> _Shape:
    if value is None or shape == "mixed":
        return shape
    if isinstance(value, list) and isinstance(shape, list | None):
        (inner,) = shape or [None]
        for item in value:
            inner = _widened(inner, item)
        return [inner]
    if isinstance(value, dict) and isinstance(shape, dict | None):
        fields = shape or {}
        fields |= {key: _widened(fields.get(key), item) for key, item in value.items()}
        return fields if len(fields) <= _MOST_FIELDS else "mixed"
    name = type(value).__name__
    if type(value) is int and abs(value) > 2**53:  # A float would round it.
        name = "long" if abs(value) < 2**63 else "mixed"
    if shape in (None, name):
        return name
    return _WIDER.get(frozenset((shape, name)), "mixed") if isinstance(shape, str) else "mixed"


def _arrow_type(shape: _Shape) -> DataType:
    """None if there is none."""
    if isinstance(shape, list):
        inner = _arrow_type(shape[0])
        return inner and pa.list_(inner)
    if isinstance(shape, dict):
        fields = {key: _arrow_type(inner) for key, inner in shape.items()}
        return pa.struct(fields) if fields and None not in fields.values() else None
    return _SCALARS.get(shape or "str")


class ColumnTypes:
    def __init__(self) -> None:
        self._shapes: Row = {}

    def observe(self, row: Row) -> None:
        for name, value in row.items():
            # Merged as structs, one row's settings would take on another's keys and types.
            self._shapes[name] = "mixed" if name == "sampling_params" else _widened(self._shapes.get(name), value)

    def types(self) -> Row:
        return {name: _arrow_type(shape) or pa.string() for name, shape in self._shapes.items()}


def as_array(cells: list[object], kind: DataType) -> Array:
    if isinstance(cells[0], pa.Array):
        return pa.concat_arrays(cells)
    if pa.types.is_string(kind):
        cells = [c if isinstance(c, str | None) else json.dumps(c, ensure_ascii=False) for c in cells]
    return pa.array(cells, kind)
