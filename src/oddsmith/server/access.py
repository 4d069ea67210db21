"""What a request must pass before a route sees it: the API key and the queue's depth."""

import hmac

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from oddsmith.server import pages
from oddsmith.server.admin import UNQUEUED_PATHS
from oddsmith.server.errors import ApiError, busy, error_response
from oddsmith.server.settings import Settings

OPEN_PATHS = ("/health", "/version", "/openapi.json", *pages.FILES)


class AccessMiddleware:
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app, self._settings = app, settings
        self._keys = [key.revealed.encode() for key in settings.api_key]
        self._open = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        if refusal := self._refusal(scope):
            return await error_response(None, refusal)(scope, receive, send)
        if not self._is_queued(scope):
            return await self._app(scope, receive, send)
        self._open += 1
        try:
            await self._app(scope, receive, send)
        finally:
            self._open -= 1

    def _refusal(self, scope: Scope) -> ApiError | None:
        if not self._authorised(scope):
            message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
            return ApiError(401, message, headers={"WWW-Authenticate": "Bearer"})
        if self._is_queued(scope) and self._open >= self._settings.max_open_requests:
            return busy(f"The server has {self._open} requests open, its limit (--max-open-requests).")
        return None

    def _path(self, scope: Scope) -> str:
        return str(scope["path"]).removeprefix(self._settings.root_path)

    def _is_queued(self, scope: Scope) -> bool:
        return scope["method"] == "POST" and self._path(scope) not in UNQUEUED_PATHS

    def _authorised(self, scope: Scope) -> bool:
        if not self._keys or self._path(scope) in OPEN_PATHS:
            return True
        scheme, _, given = Headers(scope=scope).get("authorization", "").encode("latin-1").partition(b" ")
        return scheme.lower() == b"bearer" and any(hmac.compare_digest(given, key) for key in self._keys)
