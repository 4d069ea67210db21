"""Data as JSON has it."""

import math
from typing import Any

JsonObject = dict[str, Any]


def json_safe(value: float) -> float:
    """JSON has no infinity. OpenAI writes -9999.0 for a token that cannot be drawn."""
    return value if math.isfinite(value) else -9999.0


def without_nulls(fields: JsonObject) -> JsonObject:
    return {name: value for name, value in fields.items() if value is not None}
