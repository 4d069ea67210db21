"""The SHA-256 digests of a model's files, which are read only when they are first asked for."""

import copy
import functools
import hashlib
import re
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from oddsmith.base.files import digest
from oddsmith.base.machine import usable_cores
from oddsmith.checkpoints.overlay import KeptTensor, as_weight
from oddsmith.errors import ModelLoadError


class FileDigests:
    """Of the files as they were when this was made. Nothing is stored on the disk, where it could go stale."""

    def __init__(self, files: Iterable[Path]) -> None:
        self._stamps = {file: stamp_of(file) for file in files}

    @functools.cached_property
    def by_file(self) -> dict[Path, str]:
        self.require_unchanged()
        with ThreadPoolExecutor(usable_cores(), "oddsmith-digest") as threads:
            digests = dict(zip(self._stamps, threads.map(_sha256, self._stamps), strict=True))
        self.require_unchanged()
        return digests

    def only(self, file: Path) -> "FileDigests":
        part = copy.copy(self)  # With the digests, if they have been read.
        part._stamps = {file: self._stamps[file]}  # noqa: SLF001
        return part

    def changed_files(self) -> list[Path]:
        return [file for file, stamp in self._stamps.items() if stamp_of(file) != stamp]

    def require_unchanged(self) -> None:
        if changed := self.changed_files():
            raise ModelLoadError(
                f"{changed[0]} has changed or gone since the model began to load, so it cannot give the model's "
                "fingerprint. Load the model again, or read its fingerprint before the files change."
            )


def tensor_digests(tensors: Mapping[str, KeptTensor]) -> dict[str, str]:
    """Of their formats and values. A tensor with two names is read once."""
    distinct = list(set(tensors.values()))
    with ThreadPoolExecutor(usable_cores(), "oddsmith-digest") as threads:
        digests = dict(zip(distinct, threads.map(_tensor_digest, distinct), strict=True))
    return {name: digests[tensor] for name, tensor in tensors.items()}


def _tensor_digest(tensor: KeptTensor) -> str:
    weight = as_weight(tensor)
    return f"{weight.format} {hashlib.sha256(weight.data.data).hexdigest()}"


def stamp_of(file: Path) -> tuple[int, int, int] | None:
    """A program can set a file's mtime back, but not its ctime."""
    if not file.exists():
        return None
    status = file.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _sha256(file: Path) -> str:
    try:
        return _name_in_hub_cache(file) or digest(file)
    except OSError as error:
        raise ModelLoadError(f"Could not read {file}: {error.strerror}.") from error


def _name_in_hub_cache(file: Path) -> str | None:
    """The Hub's client names a large file after its digest, and then links to it. A later write voids the name."""
    if not file.is_symlink():
        return None
    blob, status = file.readlink(), file.stat()
    is_named_by_digest = blob.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", blob.name)
    is_untouched = max(status.st_mtime_ns, status.st_ctime_ns) <= file.lstat().st_mtime_ns
    return blob.name if is_named_by_digest and is_untouched else None
