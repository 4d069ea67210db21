"""From the records of a table to requests, and from their results to the table with the engine's columns added."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import pyarrow as pa

from oddsmith.base.checks import shown
from oddsmith.base.options import changed
from oddsmith.config import EngineArgs
from oddsmith.data.arrow_types import Table
from oddsmith.data.blocks import in_blocks
from oddsmith.data.column_types import as_array
from oddsmith.data.config import EngineProcessorConfig
from oddsmith.data.placement import share_node
from oddsmith.data.recipe import Recipe
from oddsmith.data.records import Record
from oddsmith.data.schema import ERROR, Row, kept_name, output_types, with_provenance
from oddsmith.data.word_rows import WORD_COLUMNS, by_word, check_repeated_size
from oddsmith.data.worker import InputRow, Worker
from oddsmith.errors import InvalidRequestError


class Answered(NamedTuple):
    records: list[Record]
    """One for each row of `table`."""
    table: Table
    errors: list[str]
    tokens: int


class TableRows:
    def __init__(self, recipe: Recipe, inputs: Row) -> None:
        """`inputs` has the types of the input's columns."""
        self.recipe, self.inputs, self._by_word = recipe, inputs, recipe.task == "surprisal"
        self.outputs = WORD_COLUMNS if self._by_word else output_types(recipe.task)

    def check_columns(self, source: object, first_fault: Exception | None = None) -> None:
        present = ", ".join(list(self.inputs)[:20])
        if self.recipe.template is not None:
            if missing := [name for name in self.recipe.named_columns() if name not in self.inputs]:
                raise InvalidRequestError(
                    f"{source} has no column {shown(missing[0])} for --template. It has {present}."
                )
        elif not self.inputs.keys() & self.recipe.columns():
            raise InvalidRequestError(
                f"{source} has none of the columns {', '.join(self.recipe.columns())}. "
                + (str(first_fault) if first_fault else f"It has {present}; choose one with --column.")
            )

    def kept(self, name: str) -> str:
        return kept_name(name, self.outputs, self.inputs)

    def notes(self) -> Iterator[str]:
        if renamed := [kept for name in self.inputs if (kept := self.kept(name)) != name]:
            yield f"Input columns whose names the output needs are kept as {', '.join(renamed)}."

    def config(self, args: EngineArgs, seed: int, actors: int) -> EngineProcessorConfig:
        return EngineProcessorConfig(
            model_source=str(args.model),
            engine_kwargs=changed(args) | {"seed": seed},
            task_type=self.recipe.task,
            concurrency=actors,
        )

    def reading(self) -> Row:
        """For the provenance."""
        return {"columns": list(self.inputs), "flags": self.recipe.flags()}

    def request(self, number: int, record: Record) -> InputRow[None]:
        if record.fault:
            return InputRow(None, number, record.fault)
        try:
            request = self.recipe.request(record.cells)
            if self._by_word:
                check_repeated_size(record.cells.values(), request)
            return InputRow(None, number, request)
        except InvalidRequestError as error:
            return InputRow(None, number, error)

    def answered(self, records: list[Record], table: Table) -> Answered:
        """`table` has the engine's columns for these records."""
        errors = [e and f"{record.place}: {e}" for record, e in zip(records, table[ERROR].to_pylist(), strict=True)]
        table = table.drop_columns([ERROR, *self.inputs.keys() & self.outputs & {"prompt"}])
        table = table.append_column(ERROR, pa.array(errors, pa.string()))
        counted = {"num_input_tokens", "num_generated_tokens"} & {*table.schema.names}
        tokens = sum(sum(table[name].to_pylist()) for name in counted)
        if self._by_word:
            records, table = by_word(records, table)
        table = table.select([name for name in table.schema.names if name in self.outputs])
        return Answered(records, table, list(filter(None, errors)), tokens)

    def with_inputs(self, records: list[Record], table: Table) -> Table:
        for at, (name, kind) in enumerate(self.inputs.items()):
            table = table.add_column(at, self.kept(name), as_array([r.cells.get(name) for r in records], kind))
        return table


class EngineTables:
    """Gives the engine's columns, as Arrow tables."""

    def __init__(
        self,
        config: EngineProcessorConfig,
        neighbours: int,
        sampling: Row,
        impossible: float,
        reading: Row,
        node: str | None = None,
    ) -> None:
        self._worker = Worker[None](share_node(config, neighbours), sampling, impossible, node)
        self.provenance = self._worker.provenance | {
            "engine": config.engine_kwargs,
            "sampling_params": sampling,
            "input": reading,
        }
        self._schema = with_provenance(pa.schema(self._worker.types), self.provenance)

    def __call__(self, requests: Iterable[InputRow[None]], seconds: float = float("inf")) -> Iterator[Table]:
        untimed = dict.fromkeys(("batch_uuid", "time_taken_llm", "metrics"))  # So that the file repeats.
        for block in in_blocks(self._worker.run(requests), seconds):
            yield pa.Table.from_pylist([result.columns | untimed for result in block], self._schema)
