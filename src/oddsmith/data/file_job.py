"""What both kinds of file job do: count, resume, show progress, publish and sum up."""

import itertools
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from oddsmith.base.files import digest
from oddsmith.base.options import changed
from oddsmith.checkpoints.finding import find_model
from oddsmith.checkpoints.peft_folder import adapter_files, find_adapter
from oddsmith.config import EngineArgs, named_adapters
from oddsmith.data.journal import Counts, Journal, open_journal
from oddsmith.data.readers import Reader, Record
from oddsmith.data.schema import Row
from oddsmith.engine.resolve import CACHE_REMEDY
from oddsmith.errors import InvalidRequestError

# The most finished work that a kill can lose.
CHECKPOINT_SECONDS = 0.5
_ERRORS_SHOWN = 5

Numbered = Iterator[tuple[int, Record]]


class FinishedRows(NamedTuple):
    rows: int
    errors: list[str]
    tokens: int
    payload: bytes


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
            before, start = journal.counts, time.monotonic()
            if before.rows:
                self.note(f"Resuming after {before.rows} of {total} rows.")
            try:
                self._work(journal, total, stamp)
            except KeyboardInterrupt:
                self.note(f"Stopped after {journal.counts.rows} of {total} rows. The same command will resume.")
                raise
            journal.publish(self.targets, lambda *drafts: self.assemble(journal, *drafts), overwrite)
        rows, errors, tokens = journal.counts
        seconds = time.monotonic() - start
        self.note(
            f"Wrote {rows} rows to {target}: {rows - errors} good, {errors} failed. {tokens} tokens; "
            f"{seconds:.1f} s in this run, {(tokens - before.tokens) / seconds:.0f} tokens/s."
        )
        return journal.counts

    def _stamp(self) -> tuple[int, int]:
        status = self.reader.path.stat()
        return status.st_size, status.st_mtime_ns

    def _work(self, journal: Journal, total: int, stamp: tuple[int, int]) -> None:
        done, shown = journal.counts.rows, 0
        if done == total:
            return
        seed = journal.seed if self.args.seed is None else self.args.seed
        blocks = self.blocks(itertools.islice(enumerate(self.reader), done, None), seed, journal)
        # Rows finish in bursts, so the rate is taken over the whole run.
        with tqdm(total=total, initial=done, unit="row", smoothing=0, dynamic_ncols=True) as bar:
            for rows, errors, tokens, payload in blocks:
                if self._stamp() != stamp:
                    raise InvalidRequestError(f"{self.reader.path} changed while the job ran. Run it again.")
                # With more memory the row would not fail, and memory must not decide what the output holds.
                if shortage := next((error for error in errors if CACHE_REMEDY in error), None):
                    raise InvalidRequestError(f"{shortage} With a larger cache, the same command will resume.")
                journal.append(Counts(rows, len(errors), tokens), payload)
                for error in errors[: max(0, _ERRORS_SHOWN - shown)]:
                    with bar.external_write_mode():
                        self.note(error)
                shown += len(errors)
                bar.set_postfix_str(f"{journal.counts.errors} failed", refresh=False)
                bar.update(rows)
