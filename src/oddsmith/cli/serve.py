import json
import os
from typing import Any

from oddsmith.cli import options
from oddsmith.cli.terminal import print_note
from oddsmith.errors import InvalidRequestError

SERVER: options.Flags = {
    "host": (str, "127.0.0.1 by default; 0.0.0.0 serves the network."),
    "port": (int, "8000 by default; 0 takes a free one."),
    "api_key": (list[str], "Require this bearer key. Repeatable. Or set ODDSMITH_API_KEY."),
    "served_model_name": (list[str], "What clients call the model. Repeatable."),
    "allowed_origins": (list[str], "A web origin that may call the server, or a JSON list of them. Repeatable."),
    "trust_request_chat_template": (bool, "Let requests bring their own Jinja template."),
    "return_tokens_as_token_ids": (bool, "By default, write tokens in logprobs as token_id:N."),
    "enable_log_requests": (bool, "Log prompts and their settings."),
    "disable_uvicorn_access_log": (bool, "Do not log a line for each request."),
    "max_body_bytes": (int, "The largest request body."),
    "max_json_depth": (int, "The deepest nesting in a body."),
    "max_sequences_per_request": (int, "The most prompts times samples."),
    "max_json_logprobs": (int, "The most logprobs in one response."),
    "max_open_requests": (int, "The most requests running or queued."),
    "max_open_result_bytes": (int, "The most that their results could take together."),
    "client_timeout": (int, "Seconds to wait for a client to send its body, or to read on."),
    "shutdown_timeout": (int, "Seconds that open requests get to finish."),
}
ENGINE: options.Flags = {
    **options.ENGINE,
    "seed": (int, "Seeds the seeds of requests that have none."),
    "tokenizer": (str, "Another model's tokenizer."),
    "download_dir": (str, "Where downloads go."),
    "override_generation_config": (str, "Sampling defaults, as a JSON object."),
    "hf_overrides": (str, "Keys of config.json, as a JSON object."),
    **dict.fromkeys(("tensor_parallel_size", "block_size"), (int, "No effect.")),
    **dict.fromkeys(("enforce_eager", "disable_log_stats"), (bool, "No effect.")),
}
# What vLLM needs a flag to turn on.
ALWAYS: options.Flags = {
    "tool_call_parser": (str, "Always hermes."),
    "enable_auto_tool_choice": (bool, "Always on."),
    "enable_prompt_tokens_details": (bool, "Always on."),
    "enable_tokenizer_info_endpoint": (bool, "Always on."),
}


def _json_flag(name: str, text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise InvalidRequestError(f"--{name.replace('_', '-')} must be JSON: {error}.", name) from None


@options.with_flags(server=SERVER, engine=ENGINE, compatibility=ALWAYS)
def serve(
    model: options.Model, *, server: dict[str, Any], engine: dict[str, Any], compatibility: dict[str, Any]
) -> None:
    """Serve a model over OpenAI's HTTP interface."""
    from oddsmith.server import run
    from oddsmith.server.settings import Settings

    for name, value in compatibility.items():
        if value not in (True, "hermes"):
            raise InvalidRequestError(f"--{name.replace('_', '-')} cannot be changed. {ALWAYS[name][1]}", name)
    for name in engine.keys() & {"override_generation_config", "hf_overrides"}:
        engine[name] = _json_flag(name, engine[name])
    given = server.get("allowed_origins", [])
    server["allowed_origins"] = [
        o for text in given for o in (_json_flag("allowed_origins", text) if text.startswith("[") else [text])
    ]
    if key := os.environ.get("ODDSMITH_API_KEY") or os.environ.get("VLLM_API_KEY"):
        server.setdefault("api_key", [key])
    settings = Settings(**server)
    if not settings.api_key and settings.host not in ("127.0.0.1", "::1", "localhost"):
        print_note(f"Anyone who can reach {settings.host} can use this server. Consider --api-key.")
    run.serve(model, settings, **engine)
