import os

from oddsmith.base import vllm_options
from oddsmith.base.json_data import JsonObject
from oddsmith.cli import options
from oddsmith.cli.options import Flag
from oddsmith.cli.terminal import print_note
from oddsmith.config import EngineArgs
from oddsmith.server.settings import Settings

# What vLLM needs a flag to turn on. The table of vLLM's options says which values these take.
_ALWAYS_ON = {
    "enable_auto_tool_choice": Flag(bool, "", hidden=True),
    "enable_prompt_tokens_details": Flag(bool, "", hidden=True),
    "enable_tokenizer_info_endpoint": Flag(bool, "", hidden=True),
}


def _origins(given: list[str]) -> list[str]:
    origins: list[str] = []
    for text in given:
        origins += options.parse_json("allowed_origins", text) if text.startswith("[") else [text]
    return origins


@options.with_flags(server=options.flags_of(Settings), engine=options.ENGINE, compatibility=_ALWAYS_ON)
def serve(model: options.Model, *, server: JsonObject, engine: JsonObject, compatibility: JsonObject) -> None:
    """Serve a model over OpenAI's HTTP interface. Takes vLLM's launch lines, and its --config FILE.yaml."""
    from oddsmith.server import run

    for name, value in compatibility.items():
        vllm_options.accept(name, value, options.spelled(name))
    server["allowed_origins"] = _origins(server.get("allowed_origins", []))
    if key := os.environ.get("ODDSMITH_API_KEY") or os.environ.get("VLLM_API_KEY"):
        server.setdefault("api_key", [key])
    settings = Settings(**server)
    if not settings.api_key and settings.host not in ("127.0.0.1", "::1", "localhost"):
        print_note(f"Anyone who can reach {settings.host} can use this server. Consider --api-key.")
    run.serve(EngineArgs(model, **engine), settings)
