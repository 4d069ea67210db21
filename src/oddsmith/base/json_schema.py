"""Reads a JSON Schema. A keyword of the wrong type counts as empty here, and is left for llguidance to refuse."""

from urllib.parse import unquote

from oddsmith.base.json_data import JsonObject

ANNOTATIONS = frozenset(
    ("title", "description", "default", "examples", "deprecated", "$comment", "$schema", "$defs", "definitions")
)
"""Keywords that rule no value out."""


def object_in(schema: JsonObject, key: str) -> JsonObject:
    value = schema.get(key)
    return value if isinstance(value, dict) else {}


def list_in(schema: JsonObject, key: str) -> list[object]:
    value = schema.get(key)
    return value if isinstance(value, list) else []


def target_of(schema: JsonObject, root: JsonObject) -> JsonObject | None:
    """What a `$ref` within the document refers to."""
    reference = schema.get("$ref")
    if not isinstance(reference, str) or reference.split("/")[0] != "#":
        return None
    found: object = root
    for key in unquote(reference).split("/")[1:]:
        if isinstance(found, list):
            found = {str(index): item for index, item in enumerate(found)}
        found = found.get(key.replace("~1", "/").replace("~0", "~")) if isinstance(found, dict) else None
    return found if isinstance(found, dict) else None
