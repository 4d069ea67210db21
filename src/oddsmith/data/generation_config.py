"""A job's sampling defaults. As in ray.data.llm, it has none unless its options ask for some."""

import logging

from oddsmith.checkpoints.checkpoint import open_checkpoint
from oddsmith.config import EngineArgs
from oddsmith.data.config import Task
from oddsmith.data.schema import Row
from oddsmith.engine.resolve import sampling_defaults

_log = logging.getLogger("oddsmith")


def generation_defaults(model: str, engine_options: Row, task: Task) -> Row:
    source = engine_options.get("generation_config") or "vllm"
    if source == "vllm" and not engine_options.get("override_generation_config"):
        return {}
    if task != "generate":
        _log.warning("The generation config has no effect: this job generates nothing.")
        return {}
    args = EngineArgs(model, **engine_options)
    values = open_checkpoint(args).generation_config(str(source))
    return sampling_defaults(values, args.override_generation_config or {})
