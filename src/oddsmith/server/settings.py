from collections.abc import Sequence
from dataclasses import dataclass

from oddsmith.base import checks as check
from oddsmith.base.options import BOOLEAN, SIZE, Kind, Options, check_values, integer, option

_NAMES = Kind(list[str], lambda name, value: check.phrases(name, value, most=1000, longest=1000))


@dataclass
class Settings(Options):
    host: str = option("127.0.0.1", Kind(str, check.text), "127.0.0.1 by default; 0.0.0.0 serves the network.")
    port: int = option(8000, integer(0, 65535), "8000 by default; 0 takes a free one.")
    api_key: Sequence[str] = option((), _NAMES, "Require this bearer key. Or set ODDSMITH_API_KEY.")
    served_model_name: Sequence[str] = option((), _NAMES, "What clients call the model.")
    allowed_origins: Sequence[str] = option(
        (), _NAMES, "A web origin that may call the server, or a JSON list of them."
    )
    trust_request_chat_template: bool = option(False, BOOLEAN, "Let requests bring their own Jinja template.")
    return_tokens_as_token_ids: bool = option(False, BOOLEAN, "By default, write tokens in logprobs as token_id:N.")
    enable_log_requests: bool = option(False, BOOLEAN, "Log prompts and their settings.")
    disable_uvicorn_access_log: bool = option(False, BOOLEAN, "Do not log a line for each request.")

    max_body_bytes: int = option(4 << 20, SIZE, "The largest request body.")
    # Deeper than 200, and recursive code further on would fail.
    max_json_depth: int = option(80, integer(1, 200), "The deepest nesting in a body.")
    max_sequences_per_request: int = option(1024, SIZE, "The most prompts times samples.")
    max_json_logprobs: int = option(2_000_000, SIZE, "The most logprobs in one response.")
    max_open_requests: int = option(512, SIZE, "The most requests running or queued.")
    max_open_result_bytes: int = option(4 << 30, SIZE, "The most that their results could take together.")
    client_timeout: int = option(60, SIZE, "Seconds to wait for a client to send its body, or to read on.")
    shutdown_timeout: int = option(30, SIZE, "Seconds that open requests get to finish.")

    def __post_init__(self) -> None:
        check_values(self)
