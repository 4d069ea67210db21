"""What each Ray actor runs: preprocess, the engine and postprocess, with nothing serialised between them."""

import logging
import time
import uuid
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import orjson

from oddsmith.base.checks import shown
from oddsmith.data.arrow_types import Table
from oddsmith.data.blocks import in_blocks
from oddsmith.data.config import EngineProcessorConfig
from oddsmith.data.generation_config import generation_defaults
from oddsmith.data.node import DriverPaths, node_name
from oddsmith.data.placement import share_node
from oddsmith.data.postprocess import Postprocessor
from oddsmith.data.schema import ERROR, Row, kept_name, with_provenance
from oddsmith.data.scored_columns import without_rivals
from oddsmith.data.worker import InputRow, Worker, stable_hash
from oddsmith.errors import GenerationError, InvalidRequestError

RowFunction = Callable[[Row], Row]
_CONSUMED = ("sampling_params", "tokenized_prompt", "tokenization_kwargs", "task_kwargs")
_log = logging.getLogger("oddsmith")


class _Prepared(NamedTuple):
    given: Row
    preprocessed: Row


def _content(value: object) -> object:
    """A value without the nulls that Arrow lends it from its neighbours."""
    if isinstance(value, dict):
        return {str(key): _content(item) for key, item in value.items() if item is not None}
    if isinstance(value, np.ndarray):
        value = value.tolist()
    return [_content(item) for item in value] if isinstance(value, list) else value


class EngineActor:
    def __init__(
        self,
        config: EngineProcessorConfig,
        preprocess: RowFunction | None,
        postprocess: RowFunction | None,
        neighbours: int,
        paths: DriverPaths,
    ) -> None:
        self._config, self._preprocess = config, preprocess
        with paths.loading():
            defaults = generation_defaults(config.model_source, config.engine_kwargs, config.task_type)
            self._worker = Worker[_Prepared](share_node(config, neighbours), defaults, node=node_name())
        keeps_errors = config.should_continue_on_error
        self._postprocessor = Postprocessor(postprocess, self._worker.types, config.output_types, keeps_errors)

    def __call__(self, batch: Table) -> Iterator[Table]:
        """Ray calls this on several threads at once."""
        started, batch_uuid, outputs = time.monotonic(), uuid.uuid4().hex, self._worker.types
        for block in in_blocks(self._worker.run(map(self._prepare, batch.to_pylist()))):
            rows, types = [], dict(zip(batch.schema.names, batch.schema.types, strict=True))
            for (given, prepared), columns, _ in block:
                if columns[ERROR] and not self._config.should_continue_on_error:
                    raise GenerationError(
                        f"The row {self._name(given)} failed. {columns[ERROR]} "
                        "Set should_continue_on_error=True to record such errors and go on."
                    )
                types = {name: kind for name, kind in types.items() if prepared.get(name) is given[name]}
                row = {kept_name(k, outputs, prepared): v for k, v in prepared.items() if k not in _CONSUMED}
                if "prompt" in columns and not columns["prompt"] and isinstance(row.get("prompt"), str):
                    del columns["prompt"]  # A failed row still shows what it asked.
                rows.append(row | columns | {"batch_uuid": batch_uuid})
            types = {kept_name(name, outputs, types): kind for name, kind in types.items()}
            yield with_provenance(self._postprocessor.table(rows, types), self._worker.provenance)
        if self._config.log_engine_metrics:
            _log.info("A batch of %d rows took %.1f s.", len(batch), time.monotonic() - started)

    def _name(self, row: Row) -> str:
        column = self._config.id_column
        return f"with {column} = {shown(row[column])}" if column else shown(_content(row))

    def _prepare(self, row: Row) -> InputRow[_Prepared]:
        column = self._config.id_column
        if column and column not in row:
            raise InvalidRequestError(f"id_column is {column!r}, but the columns are {', '.join(row)}.", "id_column")
        content = _content(row[column] if column else row)
        if column and type(content) is int and 0 <= content < 2**63:
            identity = content
        else:
            identity = stable_hash(orjson.dumps(content, default=repr, option=orjson.OPT_SORT_KEYS))
        try:
            prepared = row | self._preprocess(dict(row)) if self._preprocess else row
        except Exception as error:
            return InputRow(_Prepared(row, row), identity, error)
        cells = without_rivals(row, prepared) if self._config.task_type == "score" else prepared
        return InputRow(_Prepared(row, prepared), identity, cells)
