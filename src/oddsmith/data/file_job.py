"""What both kinds of file job do: count, resume, show progress, publish and sum up."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from pathlib import Path

from oddsmith.base.files import digest
from oddsmith.base.options import changed
from oddsmith.checkpoints.finding import find_model
from oddsmith.checkpoints.peft_folder import adapter_files, find_adapter
from oddsmith.config import EngineArgs, named_adapters
from oddsmith.data.journal import Counts, Journal, open_journal
from oddsmith.data.progress import FinishedRows, Progress
from oddsmith.data.readers import Reader, Record
from oddsmith.data.schema import Row
from oddsmith.errors import InvalidRequestError

# The most finished work that a kill can lose.
CHECKPOINT_SECONDS = 0.5

Numbered = Iterator[tuple[int, Record]]


def _adapter_digests(args: EngineArgs) -> list[str]:
    given = filter(None, [args.lora, *named_adapters(args).values()])
    folders = [find_adapter(str(name), args.download_dir, args.hf_token) for name in given]
    return [digest(file) for folder in folders for file in adapter_files(folder)]


class FileJob(ABC):
    def __init__(self, reader: Reader, targets: list[Path], args: EngineArgs, note: Callable[[str], None]) -> None:
        self.reader, self.targets, self.args, self.note = reader, targets, args, note

    @abstractmethod
    def settings(self) -> Row:
        """All but the input, the model and the engine's options that decides the output."""

    def survey(self) -> int:
        """Reads the input through, so that a damaged file is refused before any work. Gives its number of rows."""
        return sum(1 for _ in self.reader)

    @abstractmethod
    def blocks(self, records: Numbered, seed: int, journal: Journal) -> Iterator[FinishedRows]: ...

    @abstractmethod
    def assemble(self, journal: Journal, *drafts: Path) -> None:
        """Writes a draft of each target."""

    def run(self, overwrite: bool) -> Counts:
        source, target, args = self.reader.path, self.targets[0], self.args
        if not (total := self.survey()):
            raise InvalidRequestError(f"{source} has no rows.")
        if any(path.exists() and path.samefile(source) for path in self.targets):
            raise InvalidRequestError(f"{source} is the input. Choose another output.")
        stamp = self._stamp()
        model = find_model(str(args.model), args.revision, args.download_dir, args.hf_token)
        settings = {"input": digest(source), "model": model.stamp(), **changed(args), **self.settings()}
        if adapters := _adapter_digests(args):
            settings["adapters"] = adapters
        with open_journal(self.targets, settings, overwrite) as journal:
            progress = Progress(journal.counts, total, self.note)
            if journal.counts.rows < total:
                self._work(journal, progress, stamp)
            journal.publish(self.targets, lambda *drafts: self.assemble(journal, *drafts), overwrite)
        progress.sum_up(target)
        return journal.counts

    def _stamp(self) -> tuple[int, int]:
        status = self.reader.path.stat()
        return status.st_size, status.st_mtime_ns

    def _work(self, journal: Journal, progress: Progress, stamp: tuple[int, int]) -> None:
        def keep(counts: Counts, payload: bytes) -> None:
            if self._stamp() != stamp:
                raise InvalidRequestError(f"{self.reader.path} changed while the job ran. Run it again.")
            journal.append(counts, payload)

        seed = journal.seed if self.args.seed is None else self.args.seed
        records = itertools.islice(enumerate(self.reader), journal.counts.rows, None)
        progress.follow(self.blocks(records, seed, journal), keep)
