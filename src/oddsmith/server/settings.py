from collections.abc import Sequence
from dataclasses import dataclass, fields

from oddsmith.base import checks as check


@dataclass
class Settings:
    """docs/server.md explains each."""

    host: str = "127.0.0.1"
    port: int = 8000
    api_key: Sequence[str] = ()
    served_model_name: Sequence[str] = ()
    allowed_origins: Sequence[str] = ()
    trust_request_chat_template: bool = False
    return_tokens_as_token_ids: bool = False
    enable_log_requests: bool = False
    disable_uvicorn_access_log: bool = False

    max_body_bytes: int = 4 << 20
    max_json_depth: int = 80
    max_sequences_per_request: int = 1024
    max_json_logprobs: int = 2_000_000
    max_open_requests: int = 512
    max_open_result_bytes: int = 4 << 30
    client_timeout: int = 60
    shutdown_timeout: int = 30

    def __post_init__(self) -> None:
        check.integer("port", self.port, 0, 65535)
        check.integer("max_json_depth", self.max_json_depth, 1, 200)  # Deeper, and recursive code below would fail.
        check.phrases("api_key", self.api_key, most=1000, longest=1000)
        for field in fields(self):
            if field.name.startswith("max_") or field.name.endswith("_timeout"):
                check.integer(field.name, getattr(self, field.name), 1, 2**63 - 1)
