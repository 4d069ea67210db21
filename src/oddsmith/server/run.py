"""Starts the server, and stops it gracefully."""

import gc
import logging
import signal
import socket
import ssl
import sys
from contextlib import suppress

import uvicorn
from uvicorn.config import create_ssl_context

from oddsmith.config import EngineArgs
from oddsmith.errors import InvalidRequestError, first_line
from oddsmith.frontend.remote import RemoteEngine
from oddsmith.server.app import build_app
from oddsmith.server.connection import TimedConnection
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


def _tls_context(settings: Settings) -> ssl.SSLContext | None:
    if not settings.ssl_certfile:
        return None
    try:
        return create_ssl_context(
            certfile=settings.ssl_certfile,
            keyfile=settings.ssl_keyfile,
            password=None,
            ssl_version=ssl.PROTOCOL_TLS_SERVER,
            cert_reqs=settings.ssl_cert_reqs,
            ca_certs=settings.ssl_ca_certs,
            ciphers=settings.ssl_ciphers,
        )
    except OSError as error:
        raise InvalidRequestError(
            f"Could not set up HTTPS ({first_line(error)}). Check that the --ssl-* flags name PEM files, "
            "a key that fits the certificate, and known ciphers.",
            "ssl_certfile",
        ) from error


def serve(args: EngineArgs, settings: Settings) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(levelname)s: %(message)s"))
    _log.addHandler(handler)
    _log.setLevel(logging.INFO)
    tls = _tls_context(settings)
    with _bind(settings) as listener:  # Both come before the model, which may take long to load.
        engine = RemoteEngine(args)
        try:
            config = uvicorn.Config(
                build_app(Service(engine, settings)),
                http=TimedConnection,
                ssl_context_factory=(lambda config, default: tls) if tls else None,
                log_level=settings.uvicorn_log_level,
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
            address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
            _log.info("Serving %s at %s://%s", args.model, "https" if tls else "http", address)
            with suppress(KeyboardInterrupt):
                uvicorn.Server(config).run([listener])
        finally:
            engine.shutdown()
