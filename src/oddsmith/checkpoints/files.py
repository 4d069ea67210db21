"""A model's files, in a folder or on the Hugging Face Hub."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

from oddsmith.base.checks import shown
from oddsmith.base.json_data import JsonObject
from oddsmith.checkpoints import hub
from oddsmith.checkpoints.gguf.model import GgufModel, open_gguf
from oddsmith.errors import ModelLoadError, first_line

_SAFETENSORS = "model.safetensors"
_SAFETENSORS_INDEX = "model.safetensors.index.json"
_PYTORCH = "pytorch_model.bin"
_PYTORCH_INDEX = "pytorch_model.bin.index.json"
SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    _SAFETENSORS_INDEX,
]


def read_json(file: Path) -> JsonObject:
    """The object in a file; empty if there is no such file."""
    if not file.exists():
        return {}
    try:
        content = json.loads(file.read_bytes())  # Given bytes, json copes with a BOM and with UTF-16.
    except (OSError, ValueError, RecursionError) as error:
        raise ModelLoadError(
            f"{file} is not valid JSON ({first_line(error)}). Mend it or download it again."
        ) from error
    if not isinstance(content, dict):
        raise ModelLoadError(f"{file} must hold a JSON object, not {shown(content)}.")
    return content


@dataclass(frozen=True)
class ModelFiles:
    """The small files are in `folder`. Weights are fetched only when asked for: the config may yet be refused."""

    name: str
    folder: Path
    commit: str | None = None
    """None unless it is from the Hub."""
    download_dir: str | None = None
    hf_token: object = None
    gguf_shards: tuple[str, ...] = ()
    """The files within `folder` of a model in GGUF, which has no small files."""
    weights_name: str = _SAFETENSORS
    """The file that holds any other model's weights, or the index of its shards."""

    @property
    def is_gguf(self) -> bool:
        return bool(self.gguf_shards)

    @property
    def is_pytorch(self) -> bool:
        return self.weights_name in (_PYTORCH, _PYTORCH_INDEX)

    def gguf(self) -> GgufModel:
        return open_gguf(self.weight_files())

    @property
    def token(self) -> str | bool | None:
        """As the Hub's client takes it."""
        return hub.revealed(self.hf_token)

    def stamp(self) -> str:
        """Changes if the model does. A folder's weights go by size and time, since reading them is slow."""
        if self.commit:
            return f"{self.name}@{self.commit}"
        names = [] if self.is_gguf else SMALL_FILES
        small = [(self.folder / name).read_bytes() for name in names if (self.folder / name).is_file()]
        weights = [(file.stat().st_size, file.stat().st_mtime_ns) for file in self.weight_files()]
        return f"files@{hashlib.sha256(repr((small, weights)).encode()).hexdigest()[:16]}"

    def required(self, name: str) -> Path:
        if not (self.folder / name).is_file():
            raise ModelLoadError(f"{self.name} has no {name}. Save the model with Transformers' save_pretrained.")
        return self.folder / name

    def json(self, name: str) -> JsonObject:
        return {} if self.is_gguf else read_json(self.folder / name)

    def weight_files(self) -> list[Path]:
        if self.is_gguf:
            return [self._weight_file(name) for name in self.gguf_shards]
        file = self._weight_file(self.weights_name)
        if file.suffix != ".json":
            return [file]
        shards = read_json(file).get("weight_map")
        if not isinstance(shards, dict) or not all(_is_file_name(name) for name in shards.values()):
            raise ModelLoadError(f"{file} must map each tensor to a file beside it.")
        return [self._weight_file(name) for name in sorted(set(shards.values()))]

    def _weight_file(self, name: str) -> Path:
        if (self.folder / name).is_file():
            return self.folder / name
        note = f" (only safetensors, {_PYTORCH} and GGUF weights are read)" if name == _SAFETENSORS else ""
        if self.commit is None:
            raise ModelLoadError(f"The weights file {self.folder / name} is missing{note}. Download it again.")
        repo, _, _ = hub.split_name(self.name)
        return hub.fetch_file(repo, name, self.commit, self.download_dir, self.token, note)


def choose_weights(folder: Path, names: list[str]) -> str:
    """The `weights_name` of a model with these files, which need not have been fetched into `folder` yet."""
    if (folder / _SAFETENSORS).exists():
        return _SAFETENSORS
    by_preference = (_SAFETENSORS_INDEX, _SAFETENSORS, _PYTORCH, _PYTORCH_INDEX)
    return next((name for name in by_preference if name in names), _SAFETENSORS)


def _is_file_name(name: object) -> bool:
    return isinstance(name, str) and Path(name).name == name
