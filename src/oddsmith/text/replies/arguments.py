"""A tool's schema says what its arguments are. Qwen's XML, for one, writes the number 7 and the string "7" alike."""

from contextlib import suppress

from oddsmith.base.json_data import JsonObject
from oddsmith.base.json_schema import ANNOTATIONS, list_in, object_in, target_of
from oddsmith.text.replies.json_text import Number, loads

_TYPE_NAMES: dict[type, str] = {
    str: "string",
    bool: "boolean",
    dict: "object",
    list: "array",
    type(None): "null",
    **dict.fromkeys((int, float, Number), "number"),
}
_WORDS: dict[str, JsonObject] = {
    "boolean": {"true": True, "1": True, "false": False, "0": False},
    "null": {"null": None, "none": None},
}
_MOST_ALTERNATIVES = 256


def alternatives(schema: object, root: JsonObject) -> list[JsonObject]:
    """The schemas that a value may fit, past each reference or union that says nothing else."""
    found: list[JsonObject] = []
    waiting = [schema]
    for _ in range(_MOST_ALTERNATIVES):  # References can form cycles.
        if not waiting:
            return found
        one = waiting.pop(0)
        rule = {key: one[key] for key in one if key not in ANNOTATIONS} if isinstance(one, dict) else {}
        if rule.keys() == {"$ref"} and (target := target_of(rule, root)) is not None:
            waiting.append(target)
        elif rule.keys() == {"anyOf"}:
            waiting += list_in(rule, "anyOf")
        else:
            found.append(rule)
    return [schema] if isinstance(schema, dict) else []


def listed_values(rule: JsonObject) -> list[object]:
    return [rule["const"]] if "const" in rule else list_in(rule, "enum")


def types_of(schema: object, root: JsonObject) -> list[str]:
    """JSON Schema's names. Empty if the schema names none."""
    names: list[object] = []
    for rule in alternatives(schema, root):
        branches = (one for key in ("anyOf", "oneOf", "allOf") for one in list_in(rule, key))
        for part in (rule, *(part for branch in branches for part in alternatives(branch, root))):
            names += list_in(part, "type") or [part.get("type")]
            names += [_TYPE_NAMES.get(type(value)) for value in listed_values(part)]
            if part.get("nullable"):
                names.append("null")
    return list(dict.fromkeys(name for name in names if isinstance(name, str)))


def is_bare_text(schema: object, root: JsonObject) -> bool:
    """Whether it is any string, or one of a list. A grammar can keep to other rules only in a JSON string."""
    has_only_types = all(rule.keys() <= {"type", "enum", "const"} for rule in alternatives(schema, root))
    return has_only_types and set(types_of(schema, root)) <= {"string", "null"}


def typed(arguments: JsonObject, parameters: JsonObject, *, are_quoted: bool) -> JsonObject:
    """`are_quoted` says that the syntax tells strings from other values."""
    properties = object_in(parameters, "properties")
    return {
        key: _typed(value, properties[key], parameters, are_quoted) if key in properties else value
        for key, value in arguments.items()
    }


def _typed(value: object, schema: object, root: JsonObject, is_quoted: bool) -> object:
    if not isinstance(value, str):
        return value
    types = types_of(schema, root)
    if is_quoted and (not types or "string" in types):
        return value
    if not is_bare_text(schema, root):
        with suppress(ValueError, RecursionError):
            parsed = loads(value)
            name = _TYPE_NAMES[type(parsed)]
            if not types or name in types or (name == "number" and "integer" in types):
                return parsed
    word = value.strip().lower()
    if "string" in types and value not in ("null", "None"):
        return value
    return next((_WORDS[name][word] for name in types if word in _WORDS.get(name, ())), value)
