"""A folder of numbered Parquet files, which is also the record from which its job resumes.

Actors write drafts, and the driver alone gives one its name. So a part is there whole or not at all, however often it
was computed, and an actor that outlives its job publishes nothing.
"""

import json
import re
import secrets
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet

from oddsmith.data.journal import FORMAT_VERSION, Counts, resumable_state
from oddsmith.data.location import Location
from oddsmith.data.schema import Row, provenance_of
from oddsmith.errors import InvalidRequestError

COUNTS_KEY = b"oddsmith.counts"
_STATE, _DRAFTS, _SUCCESS = "_job.json", "_drafts", "_SUCCESS"
_PART = re.compile(r"part-(\d{12})\.parquet")


class FinishedPart(NamedTuple):
    counts: Counts
    provenance: Row


def draft_name(first_row: int) -> str:
    """It does not end in .parquet, so that no reader of the folder takes it."""
    return f"{first_row}.{secrets.token_hex(8)}"


class OutputFolder:
    def __init__(self, location: Location, settings: Row, part_rows: int, overwrite: bool) -> None:
        """`settings` must be the same to resume. A job that resumes keeps its seed and its `part_rows`."""
        self._location, self._filesystem = location, location.filesystem
        names = self._own_names(overwrite)
        parts = {int(found[1]): name for name in names if (found := _PART.fullmatch(name))}
        settings, state = json.loads(json.dumps(settings, default=str)), None
        if parts and _SUCCESS not in names:
            state = resumable_state((location / _STATE).read, settings, location, overwrite)
        if state is None:
            self._delete(names)
            parts = {}
            state = {"version": FORMAT_VERSION, "settings": settings, "part_rows": part_rows}
            state["seed"] = secrets.randbits(53)
            self._filesystem.create_dir(location.path)
            (location / _STATE).write(json.dumps(state).encode())
        self.seed: int = state["seed"]
        self.part_rows: int = state["part_rows"]
        with ThreadPoolExecutor(16) as threads:
            footers = dict(zip(parts, threads.map(self._read_footer, parts.values()), strict=True))
        self.finished = {first_row: part for first_row, part in footers.items() if part}
        """By their first rows."""
        # Taking the drafts of any other run away stops it, before its parts can mix with ours.
        self._delete({_DRAFTS} & location.contents().keys())
        self.drafts = location / _DRAFTS / secrets.token_hex(8)
        self._filesystem.create_dir(self.drafts.path)

    def _own_names(self, overwrite: bool) -> set[str]:
        if self._location.info().is_file:
            raise InvalidRequestError(f"{self._location} is a file, and this job writes a folder.")
        names = {name for name in self._location.contents() if not name.startswith(".")}
        own = {name for name in names if name in (_STATE, _DRAFTS, _SUCCESS) or _PART.fullmatch(name)}
        if others := (names - own if _STATE in names else names):
            raise InvalidRequestError(
                f"{self._location} holds {min(others)}, which is not a job's. Choose a new or empty folder."
            )
        if _SUCCESS in names and not overwrite:
            raise InvalidRequestError(
                f"{self._location} holds a finished job. Choose another output, or pass --overwrite."
            )
        return names

    def _delete(self, names: set[str]) -> None:
        """The mark of success goes first, and the state stays, so that a kill leaves the folder a job's."""
        for name in sorted(names - {_STATE}):
            remove = self._filesystem.delete_dir if name == _DRAFTS else self._filesystem.delete_file
            remove((self._location / name).path)

    def _read_footer(self, name: str) -> FinishedPart | None:
        """None for a part that a power cut left unfinished. It is made again."""
        try:
            footer = pyarrow.parquet.read_metadata((self._location / name).path, filesystem=self._filesystem)
        except pa.ArrowInvalid:
            return None
        counts = Counts(*json.loads(footer.metadata[COUNTS_KEY]))
        return FinishedPart(counts, provenance_of(footer.schema.to_arrow_schema()) or {})

    def publish(self, draft: str) -> None:
        first_row = int(draft.partition(".")[0])
        self._filesystem.move((self.drafts / draft).path, (self._location / f"part-{first_row:012}.parquet").path)

    def finish(self) -> None:
        self._delete({_DRAFTS})
        (self._location / _SUCCESS).write(b"")
