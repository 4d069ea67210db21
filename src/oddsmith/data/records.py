"""What the readers of every format give."""

from collections.abc import Collection
from typing import NamedTuple

from oddsmith.data.schema import Row
from oddsmith.errors import InvalidRequestError


class Record(NamedTuple):
    place: str
    """Such as "Line 3"."""
    cells: Row
    fault: InvalidRequestError | None = None


class WantedColumns:
    """The columns that a job looks for. A file may have them in any case, and padded."""

    def __init__(self, names: list[str]) -> None:
        self.names = list(dict.fromkeys(names))
        self._by_folded_name = {name.casefold(): name for name in names}

    def among(self, given: Collection[str]) -> bool:
        return any(name.strip().casefold() in self._by_folded_name for name in given)

    def respell(self, given: Collection[str]) -> list[str]:
        """Gives wanted columns the job's spelling, unless two would then have one name."""
        spelled = [self._by_folded_name.get(name.strip().casefold(), name) for name in given]
        return [name if spelled.count(new) > 1 else new for name, new in zip(given, spelled, strict=True)]
