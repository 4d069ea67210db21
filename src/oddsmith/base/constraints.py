"""What a request can say about the form of its output. `sampling_params` exports these."""

import json
from dataclasses import dataclass
from typing import Any

from oddsmith.base import checks as check
from oddsmith.base.json_data import JsonObject
from oddsmith.errors import InvalidRequestError, first_line

_MAX_SCHEMA_DEPTH = 64


@dataclass
class StructuredOutputsParams:
    """A constraint on the output: exactly one of `json`, `regex`, `choice`, `grammar` and `json_object`."""

    json: Any = None
    """A JSON Schema: a dict, a string or a pydantic model."""
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    """Lark or GBNF."""
    json_object: bool | None = None
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    whitespace_pattern: str | None = None

    def __post_init__(self) -> None:
        if self.json_object is not None:
            self.json_object = check.boolean("json_object", self.json_object) or None
        kinds = ("json", "regex", "choice", "grammar", "json_object")
        given = [kind for kind in kinds if getattr(self, kind) is not None]
        if len(given) != 1:
            raise InvalidRequestError(
                f"structured_outputs takes exactly one of {', '.join(kinds)}; got {' and '.join(given) or 'none'}.",
                "structured_outputs",
            )
        for name in ("regex", "grammar", "whitespace_pattern"):
            if getattr(self, name) is not None and not check.text(name, getattr(self, name)):
                check.refuse(name, "", "a string that is not empty")
        if self.choice is not None:
            self.choice = [check.text("choice", option) for option in check.items("choice", self.choice)]
            if not self.choice:
                check.refuse("choice", [], "a list of at least one string")
        is_json = schema_of(self) is not None
        for name in ("disable_any_whitespace", "disable_additional_properties"):
            setattr(self, name, check.boolean(name, getattr(self, name)))
        for name in ("disable_any_whitespace", "disable_additional_properties", "whitespace_pattern"):
            if getattr(self, name) and not is_json:
                raise InvalidRequestError(f"{name} applies to json and json_object, not to {given[0]}.", name)
        if self.disable_any_whitespace and self.whitespace_pattern:
            raise InvalidRequestError(
                "Set whitespace_pattern or disable_any_whitespace, not both.", "whitespace_pattern"
            )

    @property
    def is_json(self) -> bool:
        return self.json is not None or bool(self.json_object)


def schema_of(constraint: StructuredOutputsParams) -> JsonObject | None:
    """The JSON Schema as a dict of its own, if the constraint is one."""
    if constraint.json is None:
        return {"type": "object"} if constraint.json_object else None
    too_deep = InvalidRequestError(f"json may be nested at most {_MAX_SCHEMA_DEPTH} deep.", "json")
    try:
        given = (
            constraint.json.model_json_schema() if hasattr(constraint.json, "model_json_schema") else constraint.json
        )
        source = given if isinstance(given, str) else json.dumps(given, default=_as_list)
        schema = json.loads(source)
        json.dumps(schema, allow_nan=False, ensure_ascii=False).encode()
    except RecursionError:
        raise too_deep from None
    except (TypeError, ValueError) as error:
        raise InvalidRequestError(f"json is not valid JSON: {first_line(error)}.", "json") from None
    if not isinstance(schema, dict):
        check.refuse("json", constraint.json, "a JSON Schema object: a dict, a string or a pydantic model")
    if not check.nests_within(schema, _MAX_SCHEMA_DEPTH):
        raise too_deep
    return schema


def _as_list(value: object) -> object:
    if not hasattr(value, "tolist"):
        raise TypeError(f"it holds {check.shown(value)}")
    return value.tolist()


class GuidedDecodingParams(StructuredOutputsParams):
    """The older name of `StructuredOutputsParams`."""
