"""A LoRA adapter as PEFT saves it."""

import math
import os
import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple, NoReturn

import numpy as np

from oddsmith.backends.weights import LowRank
from oddsmith.base.arrays import Floats
from oddsmith.base.checks import shown
from oddsmith.checkpoints import hub, pytorch_file
from oddsmith.checkpoints.files import read_json
from oddsmith.checkpoints.safetensors_file import FLOAT_FORMATS, StoredTensor, tensors_in
from oddsmith.errors import ModelLoadError

_CONFIG, _SAFETENSORS, _PYTORCH = "adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"
_TENSOR = re.compile(
    r"(?:base_model\.model\.)?(?P<module>.+)\.(?P<part>lora_[AB]\.weight|lora_embedding_[AB]|base_layer\.weight)"
)
_MERGE = "Merge the adapter into its model with PEFT, and load the result."

# Any other key that is set asks for a variant of LoRA, so one that PEFT adds later is refused too.
_KNOWN_KEYS = {
    *("peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "bias", "init_lora_weights"),
    # The tensors tell which modules are adapted.
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "ensure_weight_tying"),
    # These tell of its training.
    *("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision", "inference_mode"),
    *("lora_dropout", "fan_in_fan_out", "eva_config", "runtime_config", "megatron_core", "qalora_group_size"),
}
# The others, such as PiSSA and LoftQ, change the base model's weights.
_PLAIN_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")


class StoredAdapter(NamedTuple):
    factors: dict[str, LowRank]
    """By the module's path, with the scale in `up`. An embedding counts as a matrix with a row for each token."""
    base_copies: dict[str, StoredTensor]
    """Where it adapts the embedding or the output layer, PEFT also saves their own weights."""


def find_adapter(name: str, download_dir: object, hf_token: object) -> Path:
    """The folder, for a path or a Hugging Face id."""
    folder = Path(os.path.expanduser(name))
    if os.path.isdir(folder):
        return folder
    if name.startswith(("/", ".", "~")) or name.count("/") != 1:
        raise ModelLoadError(f"{name!r} is not a folder. Give the one that holds {_CONFIG}, or a Hugging Face id.")
    cache = str(download_dir) if download_dir else None
    return hub.fetch_snapshot(name, None, cache, hub.revealed(hf_token), [_CONFIG, _SAFETENSORS, _PYTORCH])


def adapter_files(folder: Path) -> tuple[Path, Path]:
    """Its config and its weights."""
    weights = [folder / name for name in (_SAFETENSORS, _PYTORCH) if (folder / name).is_file()]
    if not (folder / _CONFIG).is_file() or not weights:
        raise ModelLoadError(f"{folder} is not an adapter, which has {_CONFIG} and {_SAFETENSORS}.")
    return folder / _CONFIG, weights[0]


def read_adapter(folder: Path) -> StoredAdapter:
    config_file, weights_file = adapter_files(folder)
    config = _Config(config_file)
    modules: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
    base_copies = {}
    for stored in pytorch_file.tensors_in(weights_file) if weights_file.suffix == ".bin" else tensors_in(weights_file):
        if stored.dtype not in FLOAT_FORMATS or len(stored.shape) != 2 or 0 in stored.shape:
            raise ModelLoadError(f"{weights_file} holds {shown(stored.name)}, which is no matrix of floats. {_MERGE}")
        if not (found := _TENSOR.fullmatch(stored.name)):
            # With one table adapted, the other is saved under its plain name.
            base_copies[stored.name.removeprefix("base_model.model.").removesuffix(".weight")] = stored
        elif found["part"] == "base_layer.weight":
            base_copies[found["module"]] = stored
        else:
            modules[found["module"]][found["part"]] = stored
    return StoredAdapter({name: _factors(name, parts, config) for name, parts in modules.items()}, base_copies)


class _Config:
    def __init__(self, file: Path) -> None:
        self.file, self._values = file, read_json(file)
        if self._values.get("peft_type") != "LORA":
            self._refuse("peft_type", f"Oddsmith runs only LORA. {_MERGE}")
        if self._values.get("bias") not in (None, "none"):
            self._refuse("bias", f"Oddsmith does not run trained biases. {_MERGE}")
        if self._values.get("init_lora_weights", True) not in _PLAIN_INITIALISATIONS:
            self._refuse("init_lora_weights", f"that changes the base model's weights. {_MERGE}")
        if not isinstance(self._values.get("use_rslora", False), bool):
            self._refuse("use_rslora", "it must be true or false.")
        for key, value in self._values.items():
            if value and key not in _KNOWN_KEYS:
                self._refuse(key, f"Oddsmith runs only plain and rank-stabilised LoRA. {_MERGE}")

    def rank(self, module: str) -> float:
        return self._number(module, "r", "rank_pattern")

    def scale(self, module: str) -> float:
        alpha, rank = self._number(module, "lora_alpha", "alpha_pattern"), self.rank(module)
        return alpha / (math.sqrt(rank) if self._values.get("use_rslora") else rank)

    def _number(self, module: str, key: str, overrides: str) -> float:
        value, patterns = self._values.get(key, 8), self._values.get(overrides) or {}
        if not isinstance(patterns, dict):
            self._refuse(overrides, "it must be an object.")
        try:
            pattern = next((each for each in patterns if re.fullmatch(rf"(.*\.)?({each})", module)), None)
        except re.error as error:
            self._refuse(overrides, f"its keys must be regular expressions ({error}).")
        if pattern is not None:
            value, key = patterns[pattern], overrides
        if type(value) not in (int, float) or not abs(value) < 1e30:
            self._refuse(key, "that is no number.")
        return float(value)

    def _refuse(self, key: str, reason: str) -> NoReturn:
        raise ModelLoadError(f"{self.file} has {key} = {shown(self._values.get(key))}, but {reason}")


def _factors(module: str, parts: dict[str, StoredTensor], config: _Config) -> LowRank:
    if parts.keys() == {"lora_A.weight", "lora_B.weight"}:
        up, down = _values(parts["lora_B.weight"]), _values(parts["lora_A.weight"])
    elif parts.keys() == {"lora_embedding_A", "lora_embedding_B"}:
        up, down = _values(parts["lora_embedding_A"]).T, _values(parts["lora_embedding_B"]).T
    else:
        raise ModelLoadError(f"The adapter needs an A and a B for {shown(module)}, and has {', '.join(parts)}.")
    if not up.shape[1] == len(down) == config.rank(module):
        raise ModelLoadError(
            f"{config.file} gives {shown(module)} rank {config.rank(module):g}, but its factors have "
            f"{len(down)} and {up.shape[1]}. Use the config that came with the weights."
        )
    return LowRank(up * np.float32(config.scale(module)), down)


def _values(stored: StoredTensor) -> Floats:
    values = stored.floats().widened()
    if not np.isfinite(values).all():
        raise ModelLoadError(f"{stored.name} of {stored.file} holds NaN or infinity. Its training may have diverged.")
    return values
