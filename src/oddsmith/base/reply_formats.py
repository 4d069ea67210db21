"""The table of each family's reply format, reply_formats.toml."""

import functools
import tomllib
from importlib import resources

from oddsmith.base.json_data import JsonObject

CHECKPOINTS_OWN = "hf"
"""vLLM's name for the parser that follows a checkpoint's `response_template`."""
NO_PARSER = "none"


@functools.cache
def table() -> JsonObject:
    return tomllib.loads((resources.files("oddsmith.base") / "reply_formats.toml").read_text())


def parser_names(section: str) -> list[str]:
    return [*sorted({name for entry in table()[section].values() for name in entry["names"]}), CHECKPOINTS_OWN]
