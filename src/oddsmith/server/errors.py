"""Every failure, in OpenAI's error shape."""

import logging
from collections.abc import Mapping

import orjson
from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from oddsmith.base.json_data import JsonObject
from oddsmith.errors import OddsmithError
from oddsmith.protocol import errors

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
            return _as_api_error(errors.invalid_body(error.errors(), skip=1))
        case OddsmithError():
            status, message, param = errors.describe(error)
            return ApiError(status, message, param, {"Retry-After": "5"} if status == 503 else None)
    _log.error("A request met a fault in the server.", exc_info=error)
    return ApiError(500, "The server failed to answer this request. Its log has the cause.")


def error_body(error: Exception) -> JsonObject:
    api_error = _as_api_error(error)
    return errors.error_body(api_error.status_code, api_error.detail, api_error.param)


def error_response(request: Request | None, error: Exception) -> Response:
    api_error = _as_api_error(error)
    return Response(orjson.dumps(error_body(api_error)), api_error.status_code, api_error.headers, "application/json")
