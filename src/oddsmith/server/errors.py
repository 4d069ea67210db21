"""Every failure, in OpenAI's error shape."""

import logging
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

import orjson
from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from oddsmith._checks import shown
from oddsmith.errors import EngineDeadError, GenerationError, InvalidRequestError

_log = logging.getLogger("oddsmith")


class ApiError(HTTPException):
    def __init__(
        self, status: int, message: str, param: str | None = None, headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(status, message, headers)
        self.param = param


def busy(message: str) -> ApiError:
    return ApiError(429, f"{message} Try again shortly.", headers={"Retry-After": "1"})


def _as_api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case HTTPException():
            return ApiError(error.status_code, error.detail, headers=error.headers)
        case RequestValidationError():
            return _invalid_body(error)
        case InvalidRequestError():
            return ApiError(400, str(error), error.param)
        case GenerationError():
            return ApiError(400, str(error))
        case EngineDeadError():
            return ApiError(503, str(error), headers={"Retry-After": "5"})
    _log.error("A request met a fault in the server.", exc_info=error)
    return ApiError(500, "The server failed to answer this request. Its log has the cause.")


def _invalid_body(error: RequestValidationError) -> ApiError:
    problems = error.errors()
    param = next((part for part in problems[0]["loc"][1:2] if isinstance(part, str)), None)
    # A union fails once for each of its members, and the one that got furthest is the one that was meant.
    problem = max((p for p in problems if p["loc"][:2] == problems[0]["loc"][:2]), key=lambda p: len(p["loc"]))
    path = [str(part)[:60] for part in problem["loc"][1:] if "[" not in str(part) and part not in ("str", "Tool")]
    got = "" if problem["type"] == "missing" else f", got {shown(problem.get('input'))}"
    return ApiError(400, f"{'.'.join(path) or 'The body'}: {problem['msg']}{got}.", param)


def error_body(error: Exception) -> dict[str, Any]:
    api_error = _as_api_error(error)
    status = api_error.status_code
    kind = HTTPStatus(status).phrase.replace(" ", "").removesuffix("Error") + "Error"
    return {"error": {"message": api_error.detail, "type": kind, "param": api_error.param, "code": status}}


def error_response(request: Request | None, error: Exception) -> Response:
    api_error = _as_api_error(error)
    return Response(orjson.dumps(error_body(api_error)), api_error.status_code, api_error.headers, "application/json")
