"""Picks one model among the GGUF files of a repository or a folder, by their names."""

import os
import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from oddsmith.base.checks import shown
from oddsmith.errors import ModelLoadError

_SHARD_SUFFIX = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_SIDE_FILE = re.compile(r"mmproj|imatrix|^mtp-", re.IGNORECASE)


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def shards_of(name: str) -> tuple[str, ...]:
    """The files of the model that this one belongs to, in order."""
    match = _SHARD_SUFFIX.search(name)
    if not match or not int(match[1]):
        return (name,)
    numbers = range(1, int(match[1]) + 1)
    return tuple(_SHARD_SUFFIX.sub(f"-{number:05}-of-{match[1]}", name) for number in numbers)


def choose_gguf(place: str, names: Iterable[str], tag: str | None) -> tuple[str, ...]:
    """`names` are the files in `place`. Quantisations give different results, so there is no default among them."""
    models = _models_by_tag(names)
    if not models:
        raise ModelLoadError(f"{place} has no GGUF files, so the tag {shown(tag)} picks nothing. Leave it out.")
    matches = list(models) if tag is None else _matching(models, tag)
    if len(matches) == 1:
        return shards_of(models[matches[0]])
    problem = "several GGUF models" if matches else "no GGUF model"
    if tag is not None:
        problem += f" with the tag {shown(tag)}"
    choices = matches or list(models)
    raise ModelLoadError(f"{place} has {problem}. Add one of these after a colon: {', '.join(choices)}.")


def _models_by_tag(names: Iterable[str]) -> dict[str, str]:
    """A file of each model, under what tells its name from the others."""
    files = sorted(filter(is_gguf, names))
    models = [name for name in files if not _SIDE_FILE.search(PurePosixPath(name).name)] or files
    by_path = {_SHARD_SUFFIX.sub("", name)[: -len(".gguf")]: name for name in models}
    stems = [PurePosixPath(path).name for path in by_path]
    if len(set(stems)) < len(stems):
        return by_path
    shared_words = re.sub(r"[^-.]*$", "", os.path.commonprefix(stems))  # noqa: RUF071
    return {stem.removeprefix(shared_words): name for stem, name in zip(stems, by_path.values(), strict=True)}


def _matching(models: dict[str, str], tag: str) -> list[str]:
    """Q4_K_M means UD-Q4_K_M only where there is no plain one, and F16 never means BF16."""
    exact = [own for own in models if own.lower() == tag.lower()]
    as_word = re.compile(rf"(^|[-./]){re.escape(tag)}([-./]|$)", re.IGNORECASE)
    return exact or [own for own, name in models.items() if as_word.search(name)]
