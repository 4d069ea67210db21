"""Checks an update and makes the next version of the weights from it. The running model is not touched."""

import os
from collections.abc import Iterator

from oddsmith.checkpoints.files import ModelFiles
from oddsmith.checkpoints.given_tensors import folder_files, named_tensors, tensors_of_folder
from oddsmith.checkpoints.overlay import KeptTensor, Parameters, Weights
from oddsmith.engine.fingerprint import Fingerprint
from oddsmith.engine.resolve import EngineConfig
from oddsmith.engine.weight_stores import WeightStore
from oddsmith.errors import InvalidRequestError
from oddsmith.models.parameter_names import ParameterNames


def next_version(
    config: EngineConfig, current: Fingerprint, parameters: Parameters, source: object, store: WeightStore
) -> Fingerprint:
    """Each tensor is copied as it comes, so a generator may reuse its buffer."""
    if config.model.checkpoint.files.is_gguf:
        raise InvalidRequestError(
            "A model from a GGUF file takes no updates, since conversion has renamed and changed its tensors. "
            "Load the Transformers checkpoint that it was made from.",
            "source",
        )
    names = ParameterNames(config.model.architecture, parameters)
    new: dict[str, KeptTensor] = {}
    for given, tensor in _tensors(config, source):
        new |= {name: store.keep(name, weight) for name, weight in names.place(given, tensor)}
    names.require_whole()
    for tied in parameters.tied:
        if known := [new[name] for name in tied if name in new]:
            new = dict.fromkeys(tied, known[0]) | new

    replaced = {**current.weights.replaced, **new}
    weights = Weights(current.weights.version + 1, replaced, frozenset(parameters.shapes.keys() - replaced.keys()))
    if weights.reads_checkpoint and (changed := current.changed_weight_files()):
        raise InvalidRequestError(
            f"The update leaves out {min(weights.unchanged)}, and {changed[0]}, which held it, has changed or gone "
            "since the model was loaded. Give every tensor. No weight has changed.",
            "source",
        )
    return current.updated(weights)


def _tensors(config: EngineConfig, source: object) -> Iterator[tuple[str, object]]:
    if not isinstance(source, str | os.PathLike):
        return named_tensors(source)
    files = folder_files(source)
    _require_same_model(config, files)
    return tensors_of_folder(files)


def _require_same_model(config: EngineConfig, files: ModelFiles) -> None:
    """Tensors of the right shapes would still be wrong under another rope_theta, say."""
    if not (settings := files.json("config.json")):
        return
    if settings.get("quantization_config"):
        raise InvalidRequestError(f"{files.name} is quantised, and an update takes only floats.", "source")
    if not config.model.is_described_by(settings | (config.args.hf_overrides or {}), config.args):
        raise InvalidRequestError(
            f"The config.json in {files.name} describes another model than the one that is running, and an update "
            "changes only weights. Start a new engine for it.",
            "source",
        )
