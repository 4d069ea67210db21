"""A row's cells as Python values, after what Arrow, NumPy and CSV have done to them."""

import dataclasses
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from oddsmith.base import checks as check
from oddsmith.base.options import declared
from oddsmith.data.schema import Row
from oddsmith.decoding.request import Request
from oddsmith.errors import InvalidRequestError, first_line
from oddsmith.pooling_params import PoolingParams
from oddsmith.sampling_params import SamplingParams, chosen_fields

_FIELDS = declared(SamplingParams)
_POOLING_FIELDS = [name for name in declared(PoolingParams) if name != "return_hidden_states"]
_INTEGERS = {name for name, option in _FIELDS.items() if option.kind.plain_type is int}


def _plain(value: object) -> object:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if not isinstance(value, Mapping):
        return value
    # Arrow gives each dict of a column the keys of all the others, as nulls. Only one null can be meant.
    present = {key: _plain(item) for key, item in value.items() if item is not None}
    return present or ({"const": None} if list(value) == ["const"] else {})


def nested_cell(row: Row, name: str) -> Any:
    """A list or a dict, which may also come as JSON text. None if the row has none."""
    value = row.get(name)
    try:
        if not isinstance(value, str):
            return _plain(value)
        return json.loads(value) if value.strip() else None
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"{name} is not valid JSON: {first_line(error)}.", name) from None


def sampling_fields(row: Row) -> Row:
    """The keywords of `SamplingParams` that a row sets."""
    given = nested_cell(row, "sampling_params")
    if isinstance(given, SamplingParams):
        return chosen_fields(given)
    fields = {name: v for name, v in check.mapping("sampling_params", given or {}).items() if v is not None}
    for name, value in fields.items():
        if name not in _FIELDS:
            check.refuse("sampling_params", name, "fields of SamplingParams")
        if name in _INTEGERS:
            fields[name] = _whole(value)
    if isinstance(fields.get("logit_bias"), list):  # An Arrow map.
        with suppress(TypeError, ValueError):
            fields["logit_bias"] = dict(fields["logit_bias"])
    return fields


def pooling_params(row: Row) -> PoolingParams:
    fields = check.mapping("pooling_params", nested_cell(row, "pooling_params") or {})
    for name in fields:
        check.one_of("pooling_params", name, _POOLING_FIELDS)
    return PoolingParams(**{name: _whole(value) for name, value in fields.items()})


def _whole(value: object) -> Any:
    """A column of integers turns to floats beside a null or a float. From 2**53, it may have changed."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def settings_text(request: Request) -> str:
    """The column `params`."""
    if not (pooling := request.pooling):
        return _as_text(request.params)
    kind = "mean" if pooling.averages else "last"
    return json.dumps({"pooling_type": kind, "use_activation": pooling.normalizes, "dimensions": pooling.dimensions})


def _as_text(params: SamplingParams) -> str:
    """The fields that were chosen, as JSON."""

    def spelled(value: object) -> object:
        if dataclasses.is_dataclass(value):
            return {name: field for name, field in vars(value).items() if field not in (None, False)}
        return getattr(value, "__qualname__", None) or type(value).__qualname__

    listed = _FIELDS.keys() - {"seed", "output_kind"}
    fields = {name: value for name, value in chosen_fields(params).items() if name in listed}
    return json.dumps(fields, default=spelled, skipkeys=True)
