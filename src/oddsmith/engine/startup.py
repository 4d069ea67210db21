"""Gathers the facts that `resolve` needs, and builds an engine's parts from its config."""

import dataclasses
import logging

from oddsmith.backends.choice import create_backend, probe_hardware
from oddsmith.base.options import freeze
from oddsmith.checkpoints.checkpoint import Checkpoint, open_checkpoint
from oddsmith.config import EngineArgs
from oddsmith.decoding.compiler import ControlCompiler
from oddsmith.engine.resolve import EngineConfig, ModelFacts, resolve
from oddsmith.engine.runner import Runner
from oddsmith.models.source import choose_source
from oddsmith.text.tokenizer import Tokenizer

_log = logging.getLogger("oddsmith")


def configure(args: EngineArgs) -> tuple[EngineConfig, Tokenizer]:
    """The weights are fetched, but not read."""
    args = freeze(dataclasses.replace(args))
    checkpoint = open_checkpoint(args)
    source = choose_source(checkpoint, args)
    hardware = probe_hardware(args, needs_torch=source.architecture is None)
    generation_config = checkpoint.generation_config(str(args.generation_config))
    at_best = ModelFacts(source, _least_bytes(checkpoint, source.size.weights), [], generation_config)
    resolve(args, at_best, hardware)  # What would be refused anyway is refused before the download.

    tokenizer = checkpoint.load_tokenizer(args.chat_template)
    eos_ids = checkpoint.eos_ids(tokenizer)
    config = resolve(args, ModelFacts(source, _stored_bytes(checkpoint), eos_ids, generation_config), hardware)
    for note in filter(None, [_note_on_widening(config), *config.notes]):
        _log.warning("%s", note)
    return config, tokenizer


def _least_bytes(checkpoint: Checkpoint, weights: int) -> int:
    """The least that so many weights could take, by what is known before their download."""
    if checkpoint.files.is_gguf:  # Its config is in the same file.
        return _stored_bytes(checkpoint)
    return weights // 2 if checkpoint.config.get("quantization_config") else 2 * weights


def _stored_bytes(checkpoint: Checkpoint) -> int:
    if checkpoint.files.is_gguf:
        return checkpoint.files.gguf().loaded_bytes()
    return sum(file.stat().st_size for file in checkpoint.files.weight_files())


def _note_on_widening(config: EngineConfig) -> str | None:
    """PyTorch converts every type alike, so there is nothing to say of some."""
    files = config.model.checkpoint.files
    return files.gguf().note_on_widening() if files.is_gguf and config.backend.name == "native" else None


def control_compiler(config: EngineConfig, tokenizer: Tokenizer) -> ControlCompiler:
    return ControlCompiler(tokenizer, config.vocab_size, config.eos_ids, config.args)


def load_runner(config: EngineConfig) -> Runner:
    backend = create_backend(config.backend)
    network = config.model.load(backend, config.args)
    executor = backend.executor(network, config.model.size.cache, config.num_blocks)
    return Runner(executor, backend.sampler, config.vocab_size, config.num_blocks)
