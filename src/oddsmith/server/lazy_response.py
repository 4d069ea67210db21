"""Sends responses, and stops the work for a client that has hung up or has been dropped."""

import asyncio
from collections.abc import AsyncGenerator, Coroutine, Mapping
from contextlib import aclosing

from fastapi import Response
from starlette.types import Receive, Scope, Send

from oddsmith.server.errors import error_response

# uvicorn takes a message whole, and waits for the client only between messages.
_PIECE_BYTES = 256 << 10


class LazyResponse(Response):
    """A response that is still to be computed. `parts` yields a whole JSON body once, or events.

    Nothing is sent before the first part, so an error up to then still has its own status.
    """

    def __init__(self, parts: AsyncGenerator[bytes, None], streams: bool, headers: Mapping[str, str]) -> None:
        self.media_type = "text/event-stream" if streams else "application/json"
        self.status_code, self.background = 200, None
        self.init_headers({**headers, **({"Cache-Control": "no-cache", "X-Accel-Buffering": "no"} if streams else {})})
        self._parts, self._streams = parts, streams

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def hang_up() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        await _first_of(self._deliver(scope, receive, send), hang_up())

    async def _deliver(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._parts) as parts:
            try:
                part: bytes | None = await anext(parts)
            except Exception as error:
                return await error_response(None, error)(scope, receive, send)
            if not self._streams:
                self.headers["Content-Length"] = str(len(part or b""))
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            while part is not None:
                for start in range(0, len(part), _PIECE_BYTES):
                    piece = part[start : start + _PIECE_BYTES]
                    await send({"type": "http.response.body", "body": piece, "more_body": True})
                part = await anext(parts, None)
        await send({"type": "http.response.body", "body": b""})


async def _first_of(*coroutines: Coroutine[object, object, None]) -> None:
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    for task in done:
        task.result()
