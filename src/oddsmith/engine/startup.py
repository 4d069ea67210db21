"""Gathers the facts that `resolve` needs, and builds an engine's parts from its config."""

import dataclasses
import logging

from oddsmith.backends.choice import probe_hardware
from oddsmith.base.options import freeze
from oddsmith.checkpoints.checkpoint import open_checkpoint
from oddsmith.config import EngineArgs, draft_args
from oddsmith.decoding.compiler import ControlCompiler
from oddsmith.engine.resolve import EngineConfig, ModelFacts, resolve, sized_for
from oddsmith.models.source import choose_source
from oddsmith.text.tokenizer import Tokenizer

_log = logging.getLogger("oddsmith")


def configure(args: EngineArgs, longest: int | None = None) -> tuple[EngineConfig, Tokenizer]:
    """The weights are fetched, but not read. `longest` is for an engine that runs one sequence at a time."""
    config, tokenizer = _configure(args)
    for note in config.notes:
        _log.warning("%s", note)
    return sized_for(config, longest) if longest else config, tokenizer


def _configure(args: EngineArgs) -> tuple[EngineConfig, Tokenizer]:
    args = freeze(dataclasses.replace(args))
    checkpoint = open_checkpoint(args)
    source = choose_source(checkpoint, args)
    hardware = probe_hardware(args, needs_torch=source.architecture is None)
    generation_config = checkpoint.generation_config(str(args.generation_config))
    at_best = ModelFacts(source, source.quantization(), source.least_bytes(), [], generation_config)
    resolve(args, at_best, hardware)  # What would be refused anyway is refused before the download.

    tokenizer = checkpoint.load_tokenizer(args.chat_template)
    tokenizer.reply_formats.override(args.tool_call_parser, args.reasoning_parser, args.sanitize_control_tokens)
    eos_ids = checkpoint.eos_ids(tokenizer)
    facts = dataclasses.replace(at_best, stored_bytes=source.loaded_bytes(), eos_ids=eos_ids)
    draft = draft_args(args)
    return resolve(args, facts, hardware, _configure(draft)[0] if draft else None), tokenizer


def control_compiler(config: EngineConfig, tokenizer: Tokenizer) -> ControlCompiler:
    return ControlCompiler(tokenizer, config.vocab_size, config.eos_ids, config.args)
