"""Starts the server, and stops it gracefully."""

import gc
import logging
import signal
import socket
import sys
from contextlib import suppress

import uvicorn

from oddsmith.config import EngineArgs
from oddsmith.errors import InvalidRequestError
from oddsmith.frontend.remote import RemoteEngine
from oddsmith.server.app import build_app
from oddsmith.server.service import Service
from oddsmith.server.settings import Settings

_log = logging.getLogger("oddsmith")


def _bind(settings: Settings) -> socket.socket:
    listener = socket.socket(socket.AF_INET6 if ":" in settings.host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((settings.host, settings.port))
    except OSError as error:
        listener.close()
        raise InvalidRequestError(
            f"Could not listen on {settings.host} port {settings.port} ({error.strerror}). "
            "Choose another --host or --port.",
            "port",
        ) from error
    return listener


def serve(args: EngineArgs, settings: Settings) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(levelname)s: %(message)s"))
    _log.addHandler(handler)
    _log.setLevel(logging.INFO)
    with _bind(settings) as listener:  # Before the model, which may take long to load.
        engine = RemoteEngine(args)
        try:
            config = uvicorn.Config(
                build_app(Service(engine, settings)),
                access_log=not settings.disable_uvicorn_access_log,
                timeout_graceful_shutdown=settings.shutdown_timeout,
                lifespan="off",
                ws="none",
            )
            # Full collections pause every stream, and need not visit what start-up made.
            gc.freeze()
            # Threads that tokenize or write logprobs must not keep the GIL from the event loop for long.
            sys.setswitchinterval(1e-3)
            # uvicorn drains open requests on a signal and then raises it again, to arrive here.
            signal.signal(signal.SIGTERM, signal.default_int_handler)
            listener.listen(config.backlog)
            host, port = listener.getsockname()[:2]
            _log.info("Serving %s at http://%s:%d", args.model, f"[{host}]" if ":" in host else host, port)
            with suppress(KeyboardInterrupt):
                uvicorn.Server(config).run([listener])
        finally:
            engine.shutdown()
