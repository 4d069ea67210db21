"""A folder of Parquet files, as one table that is cut into parts. Only `read_parts` reads more than their footers."""

import hashlib
import itertools
import posixpath
from collections.abc import Container, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pyarrow as pa
import pyarrow.dataset
import pyarrow.fs
import pyarrow.parquet

from oddsmith.data.arrow_types import Schema, Table
from oddsmith.data.location import Location, refusing
from oddsmith.data.readers import PARQUET_ENDINGS
from oddsmith.data.records import Record
from oddsmith.data.schema import Row
from oddsmith.errors import InvalidRequestError


class InputFile(NamedTuple):
    location: Location
    name: str
    """Its path within the folder."""
    numbers: range
    """Those of its rows, among all the folder's."""
    partition: Row
    """The columns that its path gives, as in language=en/."""

    def parts(self, part_rows: int) -> list[range]:
        return [self.numbers[start : start + part_rows] for start in range(0, len(self.numbers), part_rows)]


class Part(NamedTuple):
    file: InputFile
    numbers: range
    arrow_stream: bytes
    """A pickled slice of a table would bring the whole table along."""

    def records(self, names: list[str]) -> list[Record]:
        columns = [column.combine_chunks() for column in pa.ipc.open_stream(self.arrow_stream).read_all().columns]
        first = self.numbers.start - self.file.numbers.start + 1
        return [
            Record(
                f"Row {first + at} of {self.file.name}",
                {name: column.slice(at, 1) for name, column in zip(names, columns, strict=True)},
            )
            for at in range(len(self.numbers))
        ]


class InputFolder:
    def __init__(self, location: Location) -> None:
        """`location` may also be one file."""
        self.location, self._listed = location, _parquet_files(location)
        if not self._listed:
            raise InvalidRequestError(f"{location} has no files that end in .parquet, which a job over folders needs.")
        with refusing(f"read {location} as Parquet"):
            paths = [file.path for file, _ in self._listed.values()]
            dataset = pyarrow.dataset.dataset(
                paths, filesystem=location.filesystem, partitioning="hive", partition_base_dir=location.path
            )
            fragments = list(dataset.get_fragments())
            with ThreadPoolExecutor(16) as threads:
                footers = list(threads.map(_Footer.of, fragments))
        with refusing(f"join the columns of the files in {location}"):
            schemas = [*(footer.schema for footer in footers), dataset.schema]
            self.schema = pa.unify_schemas(schemas, promote_options="permissive").remove_metadata()
        self.rows, self.bytes = 0, sum(footer.bytes for footer in footers)
        self.files: list[InputFile] = []
        for (name, (file, _)), fragment, footer in zip(self._listed.items(), fragments, footers, strict=True):
            partition = pyarrow.dataset.get_partition_keys(fragment.partition_expression)
            self.files.append(InputFile(file, name, range(self.rows, self.rows + footer.rows), partition))
            self.rows += footer.rows

    def stamp(self) -> str:
        """Changes if the files do. It goes by their sizes and times, since the driver does not read them."""
        return _stamp(self._listed)

    def has_changed(self) -> bool:
        return _stamp(_parquet_files(self.location)) != self.stamp()


class _Footer(NamedTuple):
    schema: Schema
    rows: int
    bytes: int

    @classmethod
    def of(cls, fragment: pyarrow.dataset.ParquetFileFragment) -> "_Footer":
        size = sum(group.total_byte_size for group in fragment.row_groups)
        return cls(fragment.physical_schema, fragment.metadata.num_rows, size)


_Listing = dict[str, tuple[Location, pyarrow.fs.FileInfo]]


def _parquet_files(location: Location) -> _Listing:
    with refusing(f"list {location}"):
        info = location.info()
        if info.type == pyarrow.fs.FileType.NotFound:
            raise InvalidRequestError(f"There is no file or folder {location}.")
        if info.is_file:
            found = {posixpath.basename(location.path): (location, info)}
        else:
            found = {name: (location / name, info) for name, info in location.contents(recursive=True).items()}
    return {name: (file, info) for name, (file, info) in found.items() if info.is_file and _is_data(name)}


def _is_data(name: str) -> bool:
    """By the usual rule, a name that begins with _ or . is a writer's own."""
    is_hidden = any(step.startswith(("_", ".")) for step in name.split("/"))
    return name.lower().endswith(PARQUET_ENDINGS) and not is_hidden


def _stamp(listing: _Listing) -> str:
    facts = [(name, info.size, info.mtime_ns) for name, (_, info) in listing.items()]
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def read_parts(file: InputFile, schema: Schema, part_rows: int, finished: Container[int]) -> Iterator[Part]:
    """Leaves out those whose first rows are `finished`."""
    with file.location.filesystem.open_input_file(file.location.path) as stream:
        reader = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        if reader.metadata.num_rows != len(file.numbers):
            raise OSError(f"it has {reader.metadata.num_rows} rows here, where the job began with {len(file.numbers)}")
        batches, held = reader.iter_batches(part_rows, use_threads=False), reader.schema_arrow.empty_table()
        for numbers in file.parts(part_rows):
            while len(held) < len(numbers):  # Arrow may cut a batch short.
                held = pa.concat_tables([held, pa.Table.from_batches([next(batches)])])
            table, held = held.slice(0, len(numbers)), held.slice(len(numbers))
            if numbers.start not in finished:
                yield Part(file, numbers, _as_stream(_conformed(table, schema, file.partition)))


def _conformed(table: Table, schema: Schema, partition: Row) -> Table:
    """A column that the file lacks comes from its path, or is null."""
    for field in schema:
        if field.name not in table.schema.names:
            values = itertools.repeat(partition.get(field.name), len(table))
            table = table.append_column(field.name, pa.array(values, field.type))
    return table.select(schema.names).cast(pa.schema(field.with_nullable(True) for field in schema))


def _as_stream(table: Table) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return bytes(sink.getvalue())
