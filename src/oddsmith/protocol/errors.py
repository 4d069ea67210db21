"""OpenAI's error shape."""

from collections.abc import Sequence
from http import HTTPStatus

import pydantic
from pydantic_core import ErrorDetails

from oddsmith.base.checks import shown
from oddsmith.base.json_data import JsonObject
from oddsmith.errors import EngineDeadError, EnginePausedError, InvalidRequestError, OddsmithError


class UnknownModelError(InvalidRequestError):
    pass


_STATUSES = {UnknownModelError: 404, EngineDeadError: 503, EnginePausedError: 503}
_UNION_MEMBERS = ("str", "Tool", "AllowedTools", "FunctionTool", "AllowedFunctions", "Pair", "ScoredChat")


def invalid_body(problems: Sequence[ErrorDetails], skip: int = 0) -> InvalidRequestError:
    """From pydantic's list. The first `skip` parts of a location lie outside the body."""
    field = problems[0]["loc"][skip : skip + 1]
    # A union fails once for each of its members, and the one that got furthest is the one that was meant.
    problem = max((p for p in problems if p["loc"][skip : skip + 1] == field), key=lambda p: len(p["loc"]))
    path = [str(part)[:60] for part in problem["loc"][skip:] if "[" not in str(part) and part not in _UNION_MEMBERS]
    got = "" if problem["type"] == "missing" else f", got {shown(problem.get('input'))}"
    param = next((part for part in field if isinstance(part, str)), None)
    return InvalidRequestError(f"{'.'.join(path) or 'The body'}: {problem['msg']}{got}.", param)


def describe(error: OddsmithError | pydantic.ValidationError) -> tuple[int, str, str | None]:
    """The status, the message and the field at fault."""
    if isinstance(error, pydantic.ValidationError):
        error = invalid_body(error.errors())
    return _STATUSES.get(type(error), 400), str(error), getattr(error, "param", None)


def error_body(status: int, message: str, param: str | None) -> JsonObject:
    kind = HTTPStatus(status).phrase.replace(" ", "").removesuffix("Error") + "Error"
    return {"error": {"message": message, "type": kind, "param": param, "code": status}}
