"""From a JSON Schema as people and Pydantic write it to one that llguidance takes."""

import functools
import json
import logging
from collections import deque
from collections.abc import Callable, Iterator

from oddsmith.base.constraints import schema_of
from oddsmith.base.json_data import JsonObject
from oddsmith.base.json_schema import list_in, object_in, target_of
from oddsmith.decoding.regexes import check_ending
from oddsmith.sampling_params import StructuredOutputsParams

_log = logging.getLogger("oddsmith")

# One space, or a line break and its indentation. With no bound, a model can write blanks until max_tokens.
_BOUNDED_WHITESPACE = r"\x20|\x0A[\x20\x09]{0,24}"
_COMBINATIONS = ("allOf", "anyOf", "oneOf")
_SUBSCHEMAS = ("items", "prefixItems", "additionalProperties", *_COMBINATIONS)
_NAMED_SUBSCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_ABOUT_MEMBERS = ("properties", "required", "minProperties", "const", "enum")
_BUILT_IN_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")


def _uuid(version: str, variant: str = "[89ab]") -> JsonObject:
    return {"pattern": f"^H{{8}}-H{{4}}-{version}H{{3}}-{variant}H{{3}}-H{{12}}$".replace("H", "[0-9a-f]")}


def _base64(digit: str) -> JsonObject:
    return {"pattern": f"^({digit}{{4}})*({digit}{{2}}==|{digit}{{3}}=)?$"}


_PYDANTIC_FORMATS: dict[str, JsonObject] = {
    **{f"uuid{version}": _uuid(version) for version in "1345678"},
    "base64": _base64("[A-Za-z0-9+/]"),
    "base64url": _base64("[A-Za-z0-9_-]"),
    "fraction": {"pattern": "^-?[0-9]+(/[1-9][0-9]*)?$"},
    "ipvanyaddress": {"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]},
}
# These stand for any text, so that nothing is left to enforce.
_FREE_FORMATS = ("binary", "password", "path", "file-path", "directory-path")


def schema_source(constraint: StructuredOutputsParams) -> str:
    schema = schema_of(constraint) or {}
    if constraint.disable_additional_properties:
        _close_objects(schema)
    for part in list(_within(schema)):
        _check_patterns(part)
        _rewrite_format(part)
        _rewrite_property_names(part, schema)
        _rewrite_tagged_union(part)
        if part.pop("uniqueItems", False):  # No context-free grammar can remember the earlier items.
            _warn_once("uniqueItems is not enforced, so an array may repeat an item. Pydantic's set drops repeats.")
    # These replace any options in the schema itself, one of which has unsupported keywords ignored.
    schema["x-guidance"] = (
        {"whitespace_flexible": False}
        if constraint.disable_any_whitespace
        else {"whitespace_pattern": constraint.whitespace_pattern or _BOUNDED_WHITESPACE}
    )
    return json.dumps(schema, ensure_ascii=False)


def _check_patterns(schema: JsonObject) -> None:
    names = schema.get("patternProperties")
    for pattern in [schema.get("pattern"), *(names if isinstance(names, dict) else ())]:
        if isinstance(pattern, str):
            check_ending(pattern, "json")


@functools.lru_cache(maxsize=64)
def _warn_once(message: str) -> None:
    _log.warning("In a JSON Schema, %s", message)


def _within(schema: object) -> Iterator[JsonObject]:
    """A schema, and all those written inside it."""
    if isinstance(schema, list):
        for part in schema:
            yield from _within(part)
    elif isinstance(schema, dict):
        yield schema
        yield from _within([schema.get(key) for key in _SUBSCHEMAS])
        yield from _within([list(object_in(schema, key).values()) for key in _NAMED_SUBSCHEMAS])


def _rewrite_format(schema: JsonObject) -> None:
    name = schema.get("format")
    if not isinstance(name, str) or name in _BUILT_IN_FORMATS:
        return
    del schema["format"]
    if name in _PYDANTIC_FORMATS:
        schema["allOf"] = [*list_in(schema, "allOf"), _PYDANTIC_FORMATS[name]]
    elif name not in _FREE_FORMATS and schema.get("type") not in ("integer", "number"):
        _warn_once(f"the format {name[:40]!r} is not enforced. Give a pattern to enforce it.")


def _rewrite_property_names(schema: JsonObject, root: JsonObject) -> None:
    """Pydantic's dict with keys that are an enum, literals or UUIDs."""
    names = object_in(schema, "propertyNames")
    names = target_of(names, root) or names
    rule = {key: value for key, value in names.items() if key not in ("title", "description", "type")}
    if "properties" in schema or "patternProperties" in schema or len(rule) != 1:
        return
    values, format_name = schema.get("additionalProperties", True), str(rule.get("format"))
    rule = _uuid("H", "H") if format_name == "uuid" else _PYDANTIC_FORMATS.get(format_name, rule)
    if listed := [rule["const"]] if "const" in rule else list_in(rule, "enum"):
        schema["properties"] = {str(name): values for name in listed}
    elif "pattern" in rule:
        schema["patternProperties"] = {str(rule["pattern"]): values}
    else:
        return
    schema["additionalProperties"] = False
    del schema["propertyNames"]


def _rewrite_tagged_union(schema: JsonObject) -> None:
    """Pydantic does not require a tag that has a default, yet it needs the tag to parse. With it, one branch fits."""
    tag = object_in(schema, "discriminator").get("propertyName")
    if isinstance(tag, str) and "oneOf" in schema and "anyOf" not in schema:
        schema["anyOf"] = schema.pop("oneOf")
        schema["required"] = [*list_in(schema, "required"), tag]


def _children(schema: JsonObject) -> list[object]:
    """The schemas of a value's items and members."""
    members = [*object_in(schema, "properties").values(), *object_in(schema, "patternProperties").values()]
    return [schema.get("items"), *list_in(schema, "prefixItems"), schema.get("additionalProperties"), *members]


def _branches(schema: JsonObject, root: JsonObject) -> list[object]:
    """Other schemas of the same value."""
    return [target_of(schema, root), *(branch for key in _COMBINATIONS for branch in list_in(schema, key))]


def _reached(start: list[object], following: Callable[[JsonObject], list[object]]) -> dict[int, JsonObject]:
    """By identity, since references can form cycles."""
    found: dict[int, JsonObject] = {}
    waiting = deque(start)
    while waiting:
        if isinstance(schema := waiting.popleft(), dict) and id(schema) not in found:
            found[id(schema)] = schema
            waiting += following(schema)
    return found


def _close_objects(root: JsonObject) -> None:
    """Where several schemas describe one object, each would shut out the others' members. It is closed as a whole."""
    schemas = list(_within(root))
    shared: list[object] = []
    parts: dict[int, list[JsonObject]] = {}
    for schema in filter(_has_several_parts, schemas):
        _, *others = parts[id(schema)] = list(_reached([schema], lambda part: _branches(part, root)).values())
        shared += others
        if any(any(_children(other)) for other in others):
            shared += _children(schema)
    left_open = _reached(shared, lambda part: [*_branches(part, root), *_children(part)])
    for schema in schemas:
        if id(schema) not in left_open:
            _close(schema, parts.get(id(schema), [schema]))


def _has_several_parts(schema: JsonObject) -> bool:
    groups = [key for key in ("$ref", "anyOf", "oneOf") if key in schema] + list_in(schema, "allOf")
    says_more = any(_children(schema)) or any(key in schema for key in _ABOUT_MEMBERS)
    return len(groups) > 1 or (bool(groups) and says_more)


def _close(schema: JsonObject, parts: list[JsonObject]) -> None:
    """Allows only the members that the parts name, if they list any, and those are enough."""
    listed = [name for part in parts for name in object_in(part, "properties")]
    required = [str(name) for part in parts for name in list_in(part, "required")]
    members = dict.fromkeys(listed + required, True) | object_in(schema, "properties")
    if any(_needs_more(part, len(members), is_whole=len(parts) == 1) for part in parts):
        return
    if any("properties" in part or "patternProperties" in part for part in parts):
        schema["additionalProperties"] = False
        if members and isinstance(schema.get("properties", {}), dict):
            schema["properties"] = members


def _needs_more(part: JsonObject, named: int, is_whole: bool) -> bool:
    """Whether it may allow or need members that have no name in any schema."""
    if part.keys() & {"additionalProperties", "const", "enum"}:
        return True
    if not is_whole:
        return bool(part.keys() & {"patternProperties", "minProperties", "maxProperties"})
    least = part.get("minProperties")
    return isinstance(least, int) and least > named and "patternProperties" not in part
