"""Chooses what will run a model, and learns its size before any weight is read."""

import logging
from typing import TYPE_CHECKING, Any, Protocol

from oddsmith.backends.choice import require_torch_extra
from oddsmith.base.checks import refuse, shown
from oddsmith.checkpoints.files import ModelFiles
from oddsmith.checkpoints.tensors import Checkpoint
from oddsmith.config import EngineArgs
from oddsmith.errors import ModelLoadError
from oddsmith.models.architecture import ModelSize
from oddsmith.models.config import ModelConfig
from oddsmith.models.decoder import Decoder, Model
from oddsmith.models.families import FAMILIES, describe

if TYPE_CHECKING:
    from oddsmith.backends.interface import Ops

_log = logging.getLogger("oddsmith")


class Source(Protocol):
    size: ModelSize

    def load(self, ops: Any) -> Model: ...


class _Family:
    def __init__(self, files: ModelFiles, config: ModelConfig) -> None:
        self._files, self._architecture = files, describe(config)
        self.size = self._architecture.size

    def load(self, ops: "Ops") -> Model:
        return Decoder(ops, self._architecture, Checkpoint(self._files.weight_files(), self._architecture.prefixes))


def choose_source(args: EngineArgs, files: ModelFiles, values: dict[str, Any]) -> Source:
    """Writes what it settles into `args`."""
    config = ModelConfig(values, args.max_model_len)
    config.require(quantization_config=None, is_causal=True)
    kind = config.get("model_type")
    falls_back = args.model_impl == "auto" and isinstance(kind, str) and kind not in FAMILIES
    if args.model_impl != "transformers" and not (falls_back and args.backend != "native"):
        if args.trust_remote_code:
            _log.warning("trust_remote_code has no effect: this model runs without its own code.")
        args.trust_remote_code = False
        return _Family(files, config)

    needed_by = f"The model_type {shown(kind)} has no native file, so it" if falls_back else 'model_impl="transformers"'
    require_torch_extra(needed_by, "transformers")
    if args.backend == "native":
        refuse("backend", args.backend, 'torch or auto with model_impl="transformers"')
    from transformers import CONFIG_MAPPING

    from oddsmith.models.transformers_model import TransformersSource

    if str(kind) not in CONFIG_MAPPING and not (args.trust_remote_code and config.get("auto_map")):
        remedy = (
            "To run the code that comes with it, set trust_remote_code."
            if config.get("auto_map")
            else "Choose one from docs/models.md."
        )
        raise ModelLoadError(f"Neither Oddsmith nor Transformers knows the model_type {shown(kind)}. {remedy}")
    source = TransformersSource(files, args)
    if falls_back:
        _log.warning("%s runs through Transformers and PyTorch.", needed_by)
    args.model_impl, args.backend = "transformers", "torch"
    return source
