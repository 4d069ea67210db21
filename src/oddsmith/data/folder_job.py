"""`oddsmith batch --ray` over folders of Parquet. The nodes read and write the rows, and the driver keeps count."""

import functools
import itertools
import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pyarrow.fs
import pyarrow.parquet

from oddsmith.base.options import changed
from oddsmith.config import EngineArgs
from oddsmith.data.arrow_types import Schema, Table
from oddsmith.data.input_folder import InputFolder, Part, read_parts
from oddsmith.data.journal import Counts
from oddsmith.data.location import Location, locate, refusing
from oddsmith.data.node import node_name
from oddsmith.data.output_folder import COUNTS_KEY, OutputFolder, draft_name
from oddsmith.data.progress import FinishedRows, Progress
from oddsmith.data.ray_command import Maker, packed, results_of, spread, start_quietly, unpacked
from oddsmith.data.readers import has_format
from oddsmith.data.recipe import Recipe
from oddsmith.data.records import WantedColumns
from oddsmith.data.table_job import write_row_groups
from oddsmith.data.table_rows import EngineTables, TableRows
from oddsmith.errors import InvalidRequestError

_FEWEST_PART_ROWS, _MOST_PART_ROWS, _MOST_PART_BYTES = 32, 1024, 16 << 20
# With many parts each, the actors end together, and a kill loses little.
_PARTS_PER_ACTOR = 64


class FolderJob:
    def __init__(
        self, source: str, target: str, args: EngineArgs, recipe: Recipe, actors: int, note: Callable[[str], None]
    ) -> None:
        self._source, self._target = locate(source), locate(target)
        if has_format(Path(self._target.path)) and not target.partition("?")[0].endswith("/"):
            raise InvalidRequestError(f"This job writes a folder of Parquet, and {self._target} is the name of a file.")
        self._args, self._recipe, self._actors, self._note = args, recipe, actors, note

    def run(self, overwrite: bool) -> Counts:
        if self._source.holds(self._target) or self._target.holds(self._source):
            raise InvalidRequestError(f"{self._target} overlaps the input, {self._source}. Choose another output.")
        source = InputFolder(self._source)
        rows = self._survey(source)
        settings = {"input": source.stamp(), "model": self._args.model, **changed(self._args), **vars(self._recipe)}
        writing = functools.partial(refusing, f"write {self._target}")
        with writing():
            target = OutputFolder(self._target, settings, self._part_rows(source), overwrite)
        before = functools.reduce(Counts.plus, (part.counts for part in target.finished.values()), Counts())
        progress = Progress(before, source.rows, self._note)

        def publish(counts: Counts, draft: bytes) -> None:
            with writing():
                target.publish(draft.decode())

        if before.rows < source.rows:
            start_quietly(in_order=False)
            progress.follow(self._drafts(source, target, rows), publish)
        if source.has_changed():
            raise InvalidRequestError(f"{self._source} changed while the job ran. Run it again with --overwrite.")
        with writing():
            target.finish()
        progress.sum_up(self._target)
        return progress.counts

    def _survey(self, source: InputFolder) -> TableRows:
        if not source.rows:
            raise InvalidRequestError(f"{self._source} has no rows.")
        names = WantedColumns(self._recipe.header_columns()).respell(source.schema.names)
        rows = TableRows(self._recipe, dict(zip(names, source.schema.types, strict=True)))
        rows.check_columns(self._source)
        for note in rows.notes():
            self._note(note)
        return rows

    def _part_rows(self, source: InputFolder) -> int:
        by_count = max(_FEWEST_PART_ROWS, source.rows // (_PARTS_PER_ACTOR * self._actors))
        by_size = math.ceil(source.rows * _MOST_PART_BYTES / source.bytes)
        return min(by_count, by_size, _MOST_PART_ROWS)

    def _drafts(self, source: InputFolder, target: OutputFolder, rows: TableRows) -> Iterator[FinishedRows]:
        import ray

        files, left = [], []
        for file in source.files:
            parts = file.parts(target.part_rows)
            if unfinished := [len(part) for part in parts if part.start not in target.finished]:
                files.append(packed((file, {part.start for part in parts if part.start in target.finished})))
                left += unfinished
        read = functools.partial(_read, schema=source.schema, part_rows=target.part_rows)
        pieces = ray.data.from_arrow(files).map_batches(read, batch_size=1, batch_format="pyarrow")
        pieces = pieces.repartition(target_num_rows_per_block=1, strict=True)
        seed = target.seed if self._args.seed is None else self._args.seed
        config = spread(rows.config(self._args, seed, self._actors), len(left), sum(left))
        first = next((Maker.of("the finished parts", part.provenance) for part in target.finished.values()), None)
        yield from results_of(pieces, config, first, make_work=_PartWriter, rows=rows, drafts=target.drafts)


def _read(files: Table, schema: Schema, part_rows: int) -> Iterator[Table]:
    """A task of Ray's, on any node."""
    for file, finished in unpacked(files):
        try:
            with refusing(f"read {file.location} on {node_name()}"):
                yield from map(packed, read_parts(file, schema, part_rows, finished))
        except InvalidRequestError as error:
            yield packed(error)


class _PartWriter:
    def __init__(self, rows: TableRows, drafts: Location, node: str, **engine: Any) -> None:
        self._rows, self._drafts, self._node = rows, drafts, node
        sampling = rows.recipe.sampling | rows.recipe.generation_defaults
        self._tables = EngineTables(
            sampling=sampling, impossible=-math.inf, reading=rows.reading(), node=node, **engine
        )
        self.provenance = self._tables.provenance

    def __call__(self, part: Part) -> Iterator[FinishedRows]:
        records, draft = part.records(list(self._rows.inputs)), draft_name(part.numbers.start)
        waiting, errors, tokens = iter(records), [], []

        def tables() -> Iterator[Table]:
            for table in self._tables(map(self._rows.request, part.numbers, records)):
                answered = self._rows.answered(list(itertools.islice(waiting, len(table))), table)
                errors.extend(answered.errors)
                tokens.append(answered.tokens)
                yield self._rows.with_inputs(answered.records, answered.table)

        with refusing(f"write {self._drafts} on {self._node}"):
            if self._drafts.info().type == pyarrow.fs.FileType.NotFound:
                raise OSError("it is not there. The output must be a URL, or a folder that all nodes share.")
            rest = tables()
            first = next(rest)
            path, filesystem = (self._drafts / draft).path, self._drafts.filesystem
            with pyarrow.parquet.ParquetWriter(path, first.schema, filesystem) as writer:
                write_row_groups(writer, itertools.chain([first], rest))
                writer.add_key_value_metadata({COUNTS_KEY: json.dumps(Counts(len(records), len(errors), sum(tokens)))})
        yield FinishedRows(len(records), errors, sum(tokens), draft.encode())
