"""Chooses what will run a model, and learns its size before any weight is read."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from oddsmith.backends.choice import require_torch_extra
from oddsmith.backends.interface import Backend, Network
from oddsmith.backends.weights import Weight
from oddsmith.base.checks import refuse, shown
from oddsmith.base.json_data import JsonObject
from oddsmith.checkpoints.checkpoint import Checkpoint
from oddsmith.checkpoints.gguf.tensors import GgufTensors, InterleavedHeads
from oddsmith.checkpoints.overlay import OverlaidTensors, Parameters, Weights
from oddsmith.checkpoints.peft_folder import read_adapter
from oddsmith.checkpoints.quantization import Quantization
from oddsmith.checkpoints.quantized import Scheme, read_scheme, require_unquantized
from oddsmith.checkpoints.tensor_source import TensorSource
from oddsmith.checkpoints.tensors import Tensors
from oddsmith.config import EngineArgs
from oddsmith.errors import ModelLoadError
from oddsmith.models import families
from oddsmith.models.adapter import Adapter, fit_adapter
from oddsmith.models.adapter_sites import AdapterSites
from oddsmith.models.architecture import Architecture, ModelSize
from oddsmith.models.config import ModelConfig
from oddsmith.models.decoder import Decoder
from oddsmith.models.gguf_config import GgufKeys
from oddsmith.models.gguf_names import as_stored, interleaved_heads


@dataclass(frozen=True)
class ModelSource:
    checkpoint: Checkpoint
    size: ModelSize
    architecture: Architecture | None
    """None for a model that runs through Transformers."""
    scheme: Scheme | None = None
    interleaved: dict[str, InterleavedHeads] = field(default_factory=dict)
    """The modules of a GGUF file whose rows conversion has reordered."""

    def quantization(self) -> Quantization:
        if self.checkpoint.files.is_gguf:
            return self.checkpoint.files.gguf().quantization()
        return self.scheme.quantization() if self.scheme else Quantization()

    def least_bytes(self) -> int:
        """That the weights could take in memory, by what is known before their download."""
        if self.checkpoint.files.is_gguf:  # Its config is in the same file.
            return self.loaded_bytes()
        return self.size.weights * (self.scheme.least_bits if self.scheme else 16) // 8

    def loaded_bytes(self) -> int:
        """What they take where the kernels keep their format. This downloads them."""
        if self.checkpoint.files.is_gguf:
            return self.checkpoint.files.gguf().loaded_bytes()
        stored = sum(file.stat().st_size for file in self.checkpoint.files.weight_files())
        return 4 * self.size.weights if self.scheme and self.scheme.widened_formats else stored

    def load(
        self, backend: Backend, args: EngineArgs, weights: Weights, sites: AdapterSites | None
    ) -> tuple[Network, Parameters]:
        if (model := self.architecture) is None:
            from oddsmith.models.transformers_model import TransformersFiles

            return TransformersFiles(self.checkpoint.files, args).load(backend, self.size, weights)
        tensors = OverlaidTensors(lambda: self._tensors(model), weights)
        decoder = Decoder(backend, model, tensors, sites)
        return decoder, replace(tensors.taken, tied=[model.table_names] if decoder.is_tied else [])

    def read_adapter(self, folder: Path) -> Adapter:
        model = self.architecture
        assert model is not None

        def read_table(module: str) -> Weight:
            tensors = self._tensors(model)
            stored = next(name for name in (f"{module}.weight", *model.table_names) if name in tensors)  # If tied.
            return tensors.take(stored, model.vocab_size, model.hidden_size)

        return fit_adapter(model, read_adapter(folder), read_table)

    def is_described_by(self, config: JsonObject, args: EngineArgs) -> bool:
        """Whether that config.json computes the same from the same weights, however it is spelled or wrapped."""
        if self.architecture is None:
            from oddsmith.models.transformers_model import TransformersFiles

            return TransformersFiles(self.checkpoint.files, args).are_alike(self.checkpoint.config, config)
        both = self.architecture, families.describe(ModelConfig(config, args.max_model_len))
        ours, theirs = (replace(model, prefixes=(), unused=(), context_length=0) for model in both)
        return ours == theirs

    def _tensors(self, model: Architecture) -> TensorSource:
        if self.checkpoint.files.is_gguf:
            return GgufTensors(self.checkpoint.files.gguf(), self.interleaved)
        return Tensors(self.checkpoint.files.weight_files(), model.prefixes, self.scheme)


def choose_source(checkpoint: Checkpoint, args: EngineArgs) -> ModelSource:
    if checkpoint.files.is_gguf:
        return _from_gguf(checkpoint, args)
    config = ModelConfig(checkpoint.config, args.max_model_len)
    config.require(is_causal=True)
    model_type = config.get("model_type")
    has_no_family = isinstance(model_type, str) and model_type not in families.model_types()
    if args.model_impl == "transformers":
        return _through_transformers(checkpoint, args, 'model_impl="transformers"')
    if has_no_family and args.model_impl == "auto" and args.backend != "native":
        return _through_transformers(checkpoint, args, f"The model_type {shown(model_type)} has no native file, so it")
    architecture = families.describe(config)
    return ModelSource(checkpoint, architecture.size, architecture, read_scheme(checkpoint.config))


def _from_gguf(checkpoint: Checkpoint, args: EngineArgs) -> ModelSource:
    model, settings = checkpoint.files.gguf(), checkpoint.gguf_settings(checkpoint.files)
    file, name, known = model.header.file, str(settings.get("general.architecture")), families.gguf_architectures()
    if name not in known:
        ModelConfig(settings, origin=str(file)).refuse("general.architecture", ", ".join(known))
    keys = GgufKeys(model, settings, name)
    derived = known[name].config(keys)
    keys.require_all_read()

    config = ModelConfig(derived | checkpoint.config, args.max_model_len, f"The config made from {file}")
    config.require(quantization_config=None, is_causal=True)
    architecture = as_stored(families.describe(config), model.tensors, known[name].renamed, tuple(keys.spare_tensors))
    interleaved = interleaved_heads(architecture) if known[name].interleaved else {}
    return ModelSource(checkpoint, architecture.size, architecture, interleaved=interleaved)


def _through_transformers(checkpoint: Checkpoint, args: EngineArgs, needed_by: str) -> ModelSource:
    require_unquantized(checkpoint.config, needed_by)
    if args.enable_lora:
        raise ModelLoadError(f"{needed_by} cannot take adapters. Merge the adapter with PEFT, and load the result.")
    require_torch_extra(needed_by, "transformers")
    if args.backend == "native":
        refuse("backend", args.backend, 'torch or auto with model_impl="transformers"')
    from transformers import CONFIG_MAPPING

    from oddsmith.models.transformers_model import TransformersFiles

    model_type, has_own_code = checkpoint.config.get("model_type"), checkpoint.config.get("auto_map")
    if str(model_type) not in CONFIG_MAPPING and not (has_own_code and args.trust_remote_code):
        remedy = "Choose one from docs/models.md."
        if has_own_code:
            remedy = "To run the code that comes with it, set trust_remote_code."
        raise ModelLoadError(f"Neither Oddsmith nor Transformers knows the model_type {shown(model_type)}. {remedy}")
    if checkpoint.files.is_pytorch:  # Asked for safetensors, Transformers might have the Hub convert the model.
        raise ModelLoadError(
            f"{needed_by} needs safetensors weights, but {checkpoint.files.name} has only "
            f"{checkpoint.files.weights_name}. Load it with Transformers, and save it with save_pretrained."
        )
    return ModelSource(checkpoint, TransformersFiles(checkpoint.files, args).size(), None)
