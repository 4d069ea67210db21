"""A model's files, in a folder or on the Hugging Face Hub."""

import glob
import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from oddsmith.base.checks import shown
from oddsmith.base.json_data import JsonObject
from oddsmith.base.secret import Secret
from oddsmith.checkpoints.gguf_choice import choose_gguf, is_gguf, shards_of
from oddsmith.checkpoints.gguf_model import GgufModel, open_gguf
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
    gguf_shards: tuple[str, ...] = ()
    """The files within `folder` of a model in GGUF, which has no small files."""

    @property
    def is_gguf(self) -> bool:
        return bool(self.gguf_shards)

    def gguf(self) -> GgufModel:
        return open_gguf(self.weight_files())

    @property
    def token(self) -> str | bool | None:
        """As the Hub's client takes it."""
        return _revealed(self.hf_token)

    def fingerprint(self) -> str:
        """Changes if the model does. A folder's weights go by size and time, since reading them is slow."""
        if self.commit:
            return f"{self.name}@{self.commit}"
        names = [] if self.is_gguf else _SMALL_FILES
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
            return [self._weight_file(name, "a split model needs all of its shards") for name in self.gguf_shards]
        names = [_SINGLE_FILE]
        if (self.folder / _SHARD_INDEX).exists() and not (self.folder / _SINGLE_FILE).exists():
            shards = self.json(_SHARD_INDEX).get("weight_map")
            if not isinstance(shards, dict) or not all(_is_file_name(name) for name in shards.values()):
                raise ModelLoadError(f"{self.folder / _SHARD_INDEX} must map each tensor to a file beside it.")
            names = sorted(set(shards.values()))
        return [self._weight_file(name, "only safetensors and GGUF files are read") for name in names]

    def _weight_file(self, name: str, rule: str) -> Path:
        if (self.folder / name).is_file():
            return self.folder / name
        if self.commit is None:
            raise ModelLoadError(f"The weights file {self.folder / name} is missing. Download it again; {rule}.")
        from huggingface_hub import hf_hub_download

        repo, _, _ = _hub_parts(self.name)
        with _fetching(f"{name} of {repo!r}" if len(self.gguf_shards) == 1 else f"{name} of {repo!r} ({rule})"):
            file = hf_hub_download(repo, name, revision=self.commit, cache_dir=self.download_dir, token=self.token)
        return Path(file)


def find_model(
    name: str,
    revision: str | None = None,
    download_dir: object = None,
    hf_token: object = None,
    preferred: str = ".safetensors",
) -> ModelFiles:
    """Takes a GGUF file, a folder or a Hugging Face id. A `:TAG` after the last two picks among their GGUF files.

    Without one, those are passed over if any file's name ends in `preferred`.
    """
    if local := _find_local(name, preferred):
        if revision is not None:
            kind = "file" if local.is_gguf else "folder"
            raise ModelLoadError(f"A revision applies to a Hugging Face id, but {name!r} is a {kind}. Leave it out.")
        return local
    _refuse_if_path(name)
    repo, file, tag = _hub_parts(name)
    cache = str(download_dir) if download_dir else None
    small_files = _SMALL_FILES if repo == name else []
    folder = _fetch_snapshot(repo, revision, cache, _revealed(hf_token), small_files)
    files = ModelFiles(name, folder, folder.name, cache, hf_token)
    if file:
        return replace(files, gguf_shards=shards_of(file))
    return replace(files, gguf_shards=_gguf_shards(repo, _names_on_hub(repo, files), tag, preferred))


def _find_local(name: str, preferred: str) -> ModelFiles | None:
    path, tag = Path(os.path.expanduser(name)), None
    if os.path.isfile(path):
        return ModelFiles(name, path.parent, gguf_shards=shards_of(path.name))
    if not os.path.isdir(path) and ":" in name[1:]:
        place, _, tag = name.rpartition(":")
        path = Path(os.path.expanduser(place))
    if not os.path.isdir(path):
        return None
    return ModelFiles(name, path, gguf_shards=_gguf_shards(str(path), _names_in(path), tag, preferred))


def _refuse_if_path(name: str) -> None:
    """For a name that is not on the disk, and was meant to be."""
    is_rooted = name.startswith(("/", ".", "~"))
    if is_gguf(name) and ":" not in name:
        if is_rooted or "/" not in name or os.path.isdir(name.partition("/")[0]):
            raise ModelLoadError(f"There is no file {name!r}. For one on Hugging Face, give owner/repo/FILE.gguf.")
    elif is_rooted or name.partition(":")[0].count("/") > 1:
        raise ModelLoadError(
            f"{name!r} is not a folder. Give the folder that holds config.json, a GGUF file or a Hugging Face id."
        )


def _hub_parts(name: str) -> tuple[str, str | None, str | None]:
    """The repository, and the file or the tag that follows it."""
    place, colon, tag = name.partition(":")
    if colon:
        return place, None, tag
    parts = name.split("/", 2)
    return "/".join(parts[:2]), parts[2] if len(parts) == 3 else None, None


def _gguf_shards(place: str, names: list[str], tag: str | None, preferred: str) -> tuple[str, ...]:
    has_preferred = any(name.endswith(preferred) and "/" not in name for name in names)
    if tag is None and (has_preferred or not any(map(is_gguf, names))):
        return ()
    return choose_gguf(place, names, tag)


def _names_in(folder: Path) -> list[str]:
    """Large quantisations often have a folder each."""
    return [*glob.glob("*", root_dir=folder), *glob.glob("*/*.gguf", root_dir=folder)]


def _names_on_hub(repo: str, files: ModelFiles) -> list[str]:
    """Fetching a snapshot has cached the list, unless we are offline and another program filled the cache."""
    from huggingface_hub import get_cached_repo_tree
    from huggingface_hub.errors import CachedRepoTreeNotFoundError

    try:
        return [file.path for file in get_cached_repo_tree(repo, revision=files.commit, cache_dir=files.download_dir)]
    except CachedRepoTreeNotFoundError:
        return _names_in(files.folder)


def _revealed(hf_token: object) -> str | bool | None:
    if isinstance(hf_token, Secret):
        return hf_token.revealed
    return False if hf_token is False else None


def _fetch_snapshot(
    name: str, revision: str | None, cache: str | None, token: str | bool | None, files: list[str]
) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class NoBar(tqdm):
        def __init__(self, *args: object, **options: object) -> None:
            super().__init__(*args, **{**options, "disable": True})  # type: ignore[no-untyped-call]

    at_revision = f" at revision {revision!r}" if revision else ""
    with _fetching(f"the model {name!r}{at_revision}"):
        return Path(
            snapshot_download(
                name, revision=revision, cache_dir=cache, token=token, allow_patterns=files, tqdm_class=NoBar
            )
        )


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
