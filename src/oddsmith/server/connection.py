"""Drops a client that never finishes its headers, or that stops reading. uvicorn would wait for either for ever."""

import asyncio

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_MAX_HEADER_BYTES = 1 << 20


class _Deadline:
    def __init__(self, transport: asyncio.Transport, seconds: int) -> None:
        self._transport, self._seconds = transport, seconds
        self._timer: asyncio.TimerHandle | None = None

    def start(self) -> None:
        self.cancel()
        # Closing would first wait for the client to read what is left.
        self._timer = asyncio.get_running_loop().call_later(self._seconds, self._transport.abort)

    def cancel(self) -> None:
        if self._timer:
            self._timer.cancel()


class TimedConnection(HttpToolsProtocol):
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        seconds = self.config.app.state.settings.client_timeout  # type: ignore[union-attr]
        self._for_headers, self._for_reading = _Deadline(transport, seconds), _Deadline(transport, seconds)
        self._header_bytes: int | None = None
        """None unless headers are arriving."""
        self._for_headers.start()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._for_headers.cancel()
        self._for_reading.cancel()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._header_bytes is not None:
            self._header_bytes += len(data)
            if self._header_bytes > _MAX_HEADER_BYTES:
                self.transport.abort()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._header_bytes = 0

    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        self._header_bytes = None
        self._for_headers.cancel()

    def on_response_complete(self) -> None:
        if not self.pipeline:  # uvicorn's keep-alive timer ends at the next byte, whatever follows that.
            self._for_headers.start()
        super().on_response_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._for_reading.start()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._for_reading.cancel()
