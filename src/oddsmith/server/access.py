"""What a request must pass before a route sees it: the API key, the queue's depth, and limits on its body."""

import asyncio
import hmac
import json
from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import Request, Response
from fastapi.routing import APIRoute
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from oddsmith.base.checks import nests_within
from oddsmith.errors import first_line
from oddsmith.server import pages
from oddsmith.server.errors import ApiError, busy, error_response
from oddsmith.server.settings import Settings

OPEN_PATHS = ("/health", "/version", "/openapi.json", *pages.FILES)


class AccessMiddleware:
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app, self._settings = app, settings
        self._keys = [key.encode() for key in settings.api_key]
        self._open = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        counts = scope["method"] == "POST"
        if not self._authorised(scope):
            message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
            refusal = ApiError(401, message, headers={"WWW-Authenticate": "Bearer"})
        elif counts and self._open >= self._settings.max_open_requests:
            refusal = busy(f"The server has {self._open} requests open, its limit (--max-open-requests).")
        else:
            self._open += counts
            try:
                return await self._app(scope, receive, send)
            finally:
                self._open -= counts
        await error_response(None, refusal)(scope, receive, send)

    def _authorised(self, scope: Scope) -> bool:
        if not self._keys or scope["path"] in OPEN_PATHS:
            return True
        scheme, _, given = Headers(scope=scope).get("authorization", "").encode("latin-1").partition(b" ")
        return scheme.lower() == b"bearer" and any(hmac.compare_digest(given, key) for key in self._keys)


class _LimitedRequest(Request):
    async def body(self) -> bytes:
        if not hasattr(self, "_body"):
            self._body = await self._read(self.app.state.settings)
        return self._body

    async def _read(self, settings: Settings) -> bytes:
        # A web page can send other types to a local server without the browser asking first.
        if self.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise ApiError(400, "The body must be JSON, sent with `Content-Type: application/json`.")
        too_large = ApiError(413, f"The body is over the limit of {settings.max_body_bytes} bytes (--max-body-bytes).")
        if int(self.headers.get("content-length", 0)) > settings.max_body_bytes:
            raise too_large
        body = bytearray()
        try:
            async with asyncio.timeout(settings.client_timeout):
                async for chunk in self.stream():
                    body += chunk
                    if len(body) > settings.max_body_bytes:
                        raise too_large
        except (TimeoutError, ClientDisconnect):
            raise ApiError(
                408, f"The body did not arrive within {settings.client_timeout} s (--client-timeout)."
            ) from None
        return bytes(body)

    async def json(self) -> Any:
        body, depth = await self.body(), self.app.state.settings.max_json_depth
        return _parse(body, depth) if len(body) < 1 << 16 else await asyncio.to_thread(_parse, body, depth)


def _parse(body: bytes, depth: int) -> Any:
    too_deep = ApiError(400, f"The body is nested more than {depth} deep (--max-json-depth).")
    try:
        # This parser reads NaN, so the field that holds one is refused by name.
        value = json.loads(body)
        for param, part in value.items() if isinstance(value, dict) else [(None, value)]:
            json.dumps([param, part], ensure_ascii=False).encode()
            too_deep.param = param
            if not nests_within(part, depth - 1):
                raise too_deep
    except RecursionError:
        raise too_deep from None
    except UnicodeEncodeError:
        raise ApiError(400, "The body holds a lone surrogate, which is not text.", ascii(param)[1:-1][:60]) from None
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON: {first_line(error)}.") from None
    return value


class LimitedRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_limited(request: Request) -> Response:
            return await handle(_LimitedRequest(request.scope, request.receive))

        return handle_limited
