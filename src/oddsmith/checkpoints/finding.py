"""From the name that a user gives a model to its files."""

import glob
import os
from dataclasses import replace
from pathlib import Path

from oddsmith.checkpoints import hub
from oddsmith.checkpoints.files import SMALL_FILES, ModelFiles, choose_weights
from oddsmith.checkpoints.gguf.choice import choose_gguf, is_gguf, shards_of
from oddsmith.errors import ModelLoadError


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
    repo, file, tag = hub.split_name(name)
    cache = str(download_dir) if download_dir else None
    small_files = SMALL_FILES if repo == name else []
    folder = hub.fetch_snapshot(repo, revision, cache, hub.revealed(hf_token), small_files)
    files = ModelFiles(name, folder, folder.name, cache, hf_token)
    if file:
        return replace(files, gguf_shards=shards_of(file))
    names = hub.listed_files(repo, folder.name, cache) or _names_in(folder)
    gguf_shards = _gguf_shards(repo, names, tag, preferred)
    return replace(files, gguf_shards=gguf_shards, weights_name=choose_weights(folder, names))


def _find_local(name: str, preferred: str) -> ModelFiles | None:
    path, tag = Path(os.path.expanduser(name)), None
    if os.path.isfile(path):
        return ModelFiles(name, path.parent, gguf_shards=shards_of(path.name))
    if not os.path.isdir(path) and ":" in name[1:]:
        place, _, tag = name.rpartition(":")
        path = Path(os.path.expanduser(place))
    if not os.path.isdir(path):
        return None
    names = _names_in(path)
    gguf_shards = _gguf_shards(str(path), names, tag, preferred)
    return ModelFiles(name, path, gguf_shards=gguf_shards, weights_name=choose_weights(path, names))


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


def _gguf_shards(place: str, names: list[str], tag: str | None, preferred: str) -> tuple[str, ...]:
    has_preferred = any(name.endswith(preferred) and "/" not in name for name in names)
    if tag is None and (has_preferred or not any(map(is_gguf, names))):
        return ()
    return choose_gguf(place, names, tag)


def _names_in(folder: Path) -> list[str]:
    """Large quantisations often have a folder each."""
    return [*glob.glob("*", root_dir=folder), *glob.glob("*/*.gguf", root_dir=folder)]
