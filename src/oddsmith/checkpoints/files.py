"""A model's files, in a folder or on the Hugging Face Hub."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from oddsmith.base.checks import shown
from oddsmith.base.json_data import JsonObject
from oddsmith.base.secret import Secret
from oddsmith.errors import ModelLoadError, first_line

_SINGLE_FILE = "model.safetensors"
_SHARD_INDEX = "model.safetensors.index.json"
_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    _SHARD_INDEX,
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

    @property
    def token(self) -> str | bool | None:
        """As the Hub's client takes it."""
        return _revealed(self.hf_token)

    def fingerprint(self) -> str:
        """Changes if the model does. A folder's weights go by size and time, since reading them is slow."""
        if self.commit:
            return f"{self.name}@{self.commit}"
        small = [(self.folder / name).read_bytes() for name in _SMALL_FILES if (self.folder / name).is_file()]
        weights = [(file.stat().st_size, file.stat().st_mtime_ns) for file in self.weight_files()]
        return f"files@{hashlib.sha256(repr((small, weights)).encode()).hexdigest()[:16]}"

    def required(self, name: str) -> Path:
        if not (self.folder / name).is_file():
            raise ModelLoadError(f"{self.name} has no {name}. Save the model with Transformers' save_pretrained.")
        return self.folder / name

    def json(self, name: str) -> JsonObject:
        return read_json(self.folder / name)

    def weight_files(self) -> list[Path]:
        names = [_SINGLE_FILE]
        if (self.folder / _SHARD_INDEX).exists() and not (self.folder / _SINGLE_FILE).exists():
            shards = self.json(_SHARD_INDEX).get("weight_map")
            if not isinstance(shards, dict) or not all(_is_file_name(name) for name in shards.values()):
                raise ModelLoadError(f"{self.folder / _SHARD_INDEX} must map each tensor to a file beside it.")
            names = sorted(set(shards.values()))
        return [self._weight_file(name) for name in names]

    def _weight_file(self, name: str) -> Path:
        if (self.folder / name).is_file():
            return self.folder / name
        if self.commit is None:
            raise ModelLoadError(
                f"The weights file {self.folder / name} is missing. Download it again; only safetensors files are read."
            )
        from huggingface_hub import hf_hub_download

        with _fetching(f"{name} of {self.name!r} (only safetensors weights are read)"):
            file = hf_hub_download(self.name, name, revision=self.commit, cache_dir=self.download_dir, token=self.token)
        return Path(file)


def find_model(
    name: str, revision: str | None = None, download_dir: object = None, hf_token: object = None
) -> ModelFiles:
    """Takes a folder or a Hugging Face id."""
    folder = Path(name).expanduser()
    if _is_folder(folder):
        if revision is not None:
            raise ModelLoadError(f"A revision applies to a Hugging Face id, but {name!r} is a folder. Leave it out.")
        return ModelFiles(name, folder)
    if name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise ModelLoadError(f"{name!r} is not a folder. Give the folder that holds config.json, or a Hugging Face id.")
    cache = str(download_dir) if download_dir else None
    folder = _fetch_small_files(name, revision, cache, _revealed(hf_token))
    return ModelFiles(name, folder, folder.name, cache, hf_token)


def _revealed(hf_token: object) -> str | bool | None:
    if isinstance(hf_token, Secret):
        return hf_token.revealed
    return False if hf_token is False else None


def _fetch_small_files(name: str, revision: str | None, cache: str | None, token: str | bool | None) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class NoBar(tqdm):
        def __init__(self, *args: object, **options: object) -> None:
            super().__init__(*args, **{**options, "disable": True})  # type: ignore[no-untyped-call]

    at_revision = f" at revision {revision!r}" if revision else ""
    with _fetching(f"the model {name!r}{at_revision}"):
        return Path(
            snapshot_download(
                name, revision=revision, cache_dir=cache, token=token, allow_patterns=_SMALL_FILES, tqdm_class=NoBar
            )
        )


def _is_folder(path: Path) -> bool:
    try:
        return path.is_dir()
    except OSError:  # A name too long for the file system, say.
        return False


def _is_file_name(name: object) -> bool:
    return isinstance(name, str) and Path(name).name == name


@contextmanager
def _fetching(what: str) -> Iterator[None]:
    """Turns whatever the Hub's client raises into one line."""
    from huggingface_hub.errors import GatedRepoError

    try:
        yield
    except GatedRepoError as error:
        # The Hub knows whether a token is missing, or a request for access is still to be made or granted.
        advice = " ".join((error.server_message or str(error)).split())
        raise ModelLoadError(
            f"Could not fetch {what}: the model is gated. Ask for access on its page, then run `hf auth login` "
            f"or set hf_token. Hugging Face says: {advice}"
        ) from error
    except Exception as error:
        raise ModelLoadError(
            f"Could not fetch {what} from Hugging Face. Check the name and the connection, run "
            f"`hf auth login` if the model is private, or give a folder. ({first_line(error.__cause__ or error, 160)})"
        ) from error
