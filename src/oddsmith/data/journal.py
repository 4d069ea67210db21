"""A file job's finished work, kept beside its output until the end, so that the same command can resume."""

import fcntl
import json
import os
import secrets
import shutil
import struct
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple

from oddsmith.base.checks import shown
from oddsmith.base.files import digest
from oddsmith.base.options import declared
from oddsmith.config import EngineArgs
from oddsmith.data.schema import Row
from oddsmith.errors import InvalidRequestError

FORMAT_VERSION = 1
_HEAD = struct.Struct("<QQQQI")  # The counts, then the payload's length, then a CRC-32 of those and the payload.
_STATE, _BLOCKS, _STAGED, _PUBLISHING = "job.json", "blocks", "staged", "publishing"
_FREE_TO_CHANGE = {name for name, option in declared(EngineArgs).items() if not option.changes_results}
# Version 0.1.0 did not record these. Its jobs go on without them, so that all their rows are made alike.
_RECORDED_LATER = {"generation_defaults", "later_columns"}


class Counts(NamedTuple):
    rows: int = 0
    errors: int = 0
    tokens: int = 0

    def plus(self, other: "Counts") -> "Counts":
        return Counts(*map(sum, zip(self, other, strict=True)))


def _write_whole(path: Path, text: str) -> None:
    draft = path.with_suffix(".draft")
    with draft.open("w") as stream:
        stream.write(text)
        stream.flush()
        os.fsync(stream.fileno())
    draft.replace(path)


def resumable_state(read: Callable[[], bytes], settings: Row, folder: object, overwrite: bool) -> Row | None:
    """That of the unfinished job in `folder`, if it had these settings. Another job's is refused, or discarded."""
    try:
        state: Row = json.loads(read())
        earlier = state["settings"]
        free = _FREE_TO_CHANGE | (_RECORDED_LATER - earlier.keys())
        compared = [key for key in {**earlier, **settings} if key not in free]
        changed = [key for key in compared if earlier.get(key) != settings.get(key)]
        if state["version"] > FORMAT_VERSION:
            reason = "is from a later version of Oddsmith"
        elif not changed:
            return state
        elif changed[0] == "input":
            reason = "had other input"
        else:
            reason = f"had {changed[0]} = {shown(earlier.get(changed[0]))}, not {shown(settings.get(changed[0]))}"
    except (OSError, ValueError, KeyError, TypeError):
        reason = "is damaged"
    if overwrite:
        return None
    raise InvalidRequestError(
        f"The unfinished job in {folder} {reason}. "
        "Run it as it was, choose another output, or pass --overwrite to discard it."
    )


class Journal:
    """`settings` must be the same to resume. `seed` is drawn once, for a job that was given none."""

    def __init__(self, folder: Path, blocks: IO[bytes], settings: Row, overwrite: bool) -> None:
        self._folder, self._blocks = folder, blocks
        settings = json.loads(json.dumps(settings, default=str))
        has_blocks = os.fstat(blocks.fileno()).st_size > 0
        state = resumable_state((folder / _STATE).read_bytes, settings, folder, overwrite) if has_blocks else None
        if state is None:
            blocks.truncate(0)
            (folder / _PUBLISHING).unlink(missing_ok=True)
            state = {
                "version": FORMAT_VERSION,
                "settings": settings,
                "seed": secrets.randbits(53),
                "time": int(time.time()),
            }
            _write_whole(folder / _STATE, json.dumps(state))
        self.settings: Row = state["settings"]
        """As they were when the job began."""
        self.seed: int = state["seed"]
        self.started: int = state["time"]
        self.counts, end = Counts(), 0
        for counts, _ in self.entries():
            self.counts, end = self.counts.plus(counts), blocks.tell()
        blocks.truncate(end)  # Drops a block that a kill cut short.

    def entries(self) -> Iterator[tuple[Counts, bytes]]:
        self._blocks.seek(0)
        size = os.fstat(self._blocks.fileno()).st_size
        while len(head := self._blocks.read(_HEAD.size)) == _HEAD.size:
            *counts, length, checksum = _HEAD.unpack(head)
            payload = self._blocks.read(min(length, size))
            if zlib.crc32(payload, zlib.crc32(head[:-4])) != checksum:
                return
            yield Counts(*counts), payload

    def payloads(self) -> Iterator[bytes]:
        return (payload for _, payload in self.entries())

    def append(self, counts: Counts, payload: bytes) -> None:
        head = _HEAD.pack(*counts, len(payload), 0)[:-4]
        self._blocks.write(head + struct.pack("<I", zlib.crc32(payload, zlib.crc32(head))) + payload)
        self._blocks.flush()
        self.counts = self.counts.plus(counts)

    def publish(self, targets: list[Path], write: Callable[..., None], overwrite: bool) -> None:
        """`write` is given a draft for each target. No target is ever seen half written."""
        drafts = [self._folder / f"{_STAGED}{number}" for number in range(len(targets))]
        write(*drafts)
        for draft in drafts:
            with draft.open("rb") as stream:
                os.fsync(stream.fileno())
        _require_free(self._folder, targets, overwrite)
        _write_whole(self._folder / _PUBLISHING, " ".join(map(digest, drafts)))
        for draft, target in zip(drafts, targets, strict=True):
            draft.replace(target)
        shutil.rmtree(self._folder)


def _require_free(folder: Path, targets: list[Path], overwrite: bool) -> None:
    # A job that was killed as it published may replace what it wrote itself.
    own = (folder / _PUBLISHING).read_text().split() if (folder / _PUBLISHING).is_file() else []
    for target in targets:
        if target.exists() and not target.is_file():
            raise InvalidRequestError(f"{target} is not a plain file. Choose another output.")
        if target.exists() and not overwrite and not (own and digest(target) in own):
            raise InvalidRequestError(f"{target} exists. Choose another output, or pass --overwrite.")


@contextmanager
def open_journal(targets: list[Path], settings: Row, overwrite: bool) -> Iterator[Journal]:
    folder = targets[0].with_name(f"{targets[0].name}.partial")
    try:
        _require_free(folder, targets, overwrite)
        if folder.exists() and not (folder / _BLOCKS).is_file() and (folder.is_file() or any(folder.iterdir())):
            raise InvalidRequestError(f"{folder} is in the way, and is not a job's. Move it, or choose another output.")
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / _BLOCKS).open("a+b") as blocks:
            try:
                fcntl.flock(blocks, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InvalidRequestError(f"Another job is writing {targets[0]}. Let it end first.") from None
            try:
                yield Journal(folder, blocks, settings, overwrite)
            finally:
                if not os.fstat(blocks.fileno()).st_size:  # There is nothing to resume.
                    shutil.rmtree(folder, ignore_errors=True)
    except OSError as error:
        raise InvalidRequestError(
            f"Could not write {targets[0]}: {error.strerror or error}. Mend that, and the same command will resume."
        ) from error
