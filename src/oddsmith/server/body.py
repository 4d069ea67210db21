"""Reads a request's body, within limits on its size, its depth and its time."""

import asyncio
import json
from collections.abc import Callable, Coroutine

from fastapi import Request, Response
from fastapi.routing import APIRoute
from starlette.requests import ClientDisconnect

from oddsmith.base.checks import nests_within
from oddsmith.errors import first_line
from oddsmith.server.errors import ApiError
from oddsmith.server.settings import Settings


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

    async def json(self) -> object:
        body, depth = await self.body(), self.app.state.settings.max_json_depth
        return _parse(body, depth) if len(body) < 1 << 16 else await asyncio.to_thread(_parse, body, depth)


def _parse(body: bytes, depth: int) -> object:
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
    def get_route_handler(self) -> Callable[[Request], Coroutine[object, object, Response]]:
        handle = super().get_route_handler()

        async def handle_limited(request: Request) -> Response:
            return await handle(_LimitedRequest(request.scope, request.receive))

        return handle_limited
