import os
from collections.abc import Sequence
from dataclasses import dataclass

from oddsmith.base import checks as check
from oddsmith.base.json_data import JsonObject
from oddsmith.base.options import (
    BOOLEAN,
    NAME_OR_PATH,
    OBJECT,
    SIZE,
    Kind,
    Options,
    check_values,
    integer,
    one_of,
    option,
)
from oddsmith.base.secret import Secret, as_secret

_NAMES = Kind(list[str], lambda name, value: check.phrases(name, value, most=1000, longest=1000))
_KEYS = Kind(list[str], lambda name, value: [as_secret(name, key) for key in check.items(name, value)])
_LOG_LEVELS = ("critical", "error", "warning", "info", "debug", "trace")


def _path_prefix(name: str, value: object) -> str:
    path = check.text(name, value).strip("/")
    return f"/{path}" if path else ""


def _real_folder(name: str, value: object) -> str:
    folder = os.path.expanduser(str(NAME_OR_PATH.checked(name, value)))
    return os.path.realpath(folder) if os.path.isdir(folder) else check.refuse(name, value, "a folder")


@dataclass
class Settings(Options):
    host: str = option("127.0.0.1", Kind(str, check.text), "127.0.0.1 by default; 0.0.0.0 serves the network.")
    port: int = option(8000, integer(0, 65535), "8000 by default; 0 takes a free one.")
    root_path: str = option("", Kind(str, _path_prefix), "The path under which a proxy offers the server.")
    api_key: Sequence[Secret] = option((), _KEYS, "Require this bearer key. Or set ODDSMITH_API_KEY.")
    served_model_name: Sequence[str] = option((), _NAMES, "What clients call the model.")
    allowed_origins: Sequence[str] = option(
        (), _NAMES, "A web origin that may call the server, or a JSON list of them."
    )
    trust_request_chat_template: bool = option(False, BOOLEAN, "Let requests bring their own Jinja template.")
    default_chat_template_kwargs: JsonObject | None = option(
        None, OBJECT, "Variables of the chat template, for requests that do not set them."
    )
    return_tokens_as_token_ids: bool = option(False, BOOLEAN, "By default, write tokens in logprobs as token_id:N.")
    enable_log_requests: bool = option(False, BOOLEAN, "Log prompts and their settings.")
    disable_uvicorn_access_log: bool = option(False, BOOLEAN, "Do not log a line for each request.")
    uvicorn_log_level: str = option("info", one_of(*_LOG_LEVELS), f"One of {', '.join(_LOG_LEVELS)}.")

    enable_admin_routes: bool = option(False, BOOLEAN, "Offer the routes that pause the server and change its weights.")
    admin_folder: str | None = option(None, Kind(str, _real_folder), "The folder under which those routes may read.")

    ssl_certfile: str | None = option(None, NAME_OR_PATH, "Serve HTTPS, with the certificate in this PEM file.")
    ssl_keyfile: str | None = option(None, NAME_OR_PATH, "The certificate's private key, if it lies apart.")
    ssl_ca_certs: str | None = option(None, NAME_OR_PATH, "The authorities that sign clients' certificates.")
    ssl_cert_reqs: int = option(0, integer(0, 2), "A client's certificate is 0 not asked for, 1 optional, 2 required.")
    ssl_ciphers: str | None = option(None, NAME_OR_PATH, "An OpenSSL cipher list, for TLS 1.2.")

    max_body_bytes: int = option(4 << 20, SIZE, "The largest request body.")
    # Deeper than 200, and recursive code further on would fail.
    max_json_depth: int = option(80, integer(1, 200), "The deepest nesting in a body.")
    max_sequences_per_request: int = option(1024, SIZE, "The most prompts times samples.")
    max_tokenize_tokens: int | None = option(
        None, SIZE, "The most tokens for /tokenize and /detokenize, and in a prompt before it is truncated."
    )
    max_json_logprobs: int = option(2_000_000, SIZE, "The most logprobs in one response.")
    max_open_requests: int = option(512, SIZE, "The most requests running or queued.")
    max_open_result_bytes: int = option(4 << 30, SIZE, "The most that their results could take together.")
    client_timeout: int = option(
        60, SIZE, "Seconds to wait for a client to send its headers or its body, or to read on."
    )
    shutdown_timeout: int = option(30, integer(0), "Seconds that open requests get to finish.")

    def __post_init__(self) -> None:
        check_values(self)
        for name in ("ssl_keyfile", "ssl_ca_certs", "ssl_cert_reqs", "ssl_ciphers"):
            needs_certificate = f"--{name.replace('_', '-')} needs --ssl-certfile."
            check.require(self.ssl_certfile or not getattr(self, name), name, needs_certificate)
        needs_authority = "--ssl-cert-reqs needs --ssl-ca-certs, to check clients' certificates against."
        check.require(self.ssl_ca_certs or not self.ssl_cert_reqs, "ssl_cert_reqs", needs_authority)
        needs_key = "--enable-admin-routes needs --api-key, since those routes change what every client gets."
        check.require(self.api_key or not self.enable_admin_routes, "enable_admin_routes", needs_key)
        needs_routes = "--admin-folder needs --enable-admin-routes."
        check.require(self.enable_admin_routes or not self.admin_folder, "admin_folder", needs_routes)
