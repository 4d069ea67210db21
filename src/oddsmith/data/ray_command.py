"""Runs the work of `oddsmith batch --ray` on actors, and brings their results and their refusals to the driver."""

import logging
import math
import pickle
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import pyarrow as pa

from oddsmith.data.arrow_types import Table
from oddsmith.data.config import EngineProcessorConfig
from oddsmith.data.node import DriverPaths, node_name
from oddsmith.data.processor import Dataset, map_on_actors
from oddsmith.data.ray_start import start_ray
from oddsmith.data.schema import Row
from oddsmith.errors import ModelLoadError, OddsmithError


class Work(Protocol):
    """What an actor does with each piece of a job."""

    provenance: Row

    def __call__(self, piece: Any) -> Iterator[object]: ...


class Maker(NamedTuple):
    """Who made some rows, and with what."""

    name: str
    model: str

    @classmethod
    def of(cls, name: str, provenance: Row) -> "Maker":
        adapters = sorted(provenance.get("adapters", {}).items())
        return cls(name, " ".join([provenance["fingerprint"], *(f"{key}={digest[:16]}" for key, digest in adapters)]))


def packed(value: object) -> Table:
    """A row of a Dataset that Ray carries without looking inside. An `OddsmithError` in it stops the job."""
    return pa.table({"pickled": pa.array([pickle.dumps(value)], pa.large_binary())})


def unpacked(table: Table) -> Iterator[Any]:
    for value in map(pickle.loads, table["pickled"].to_pylist()):
        if isinstance(value, OddsmithError):
            raise value
        yield value


class CommandActor:
    """Its errors travel as results. Raised, they would reach the user inside Ray's tracebacks."""

    def __init__(self, make_work: Callable[..., Work], paths: DriverPaths, **arguments: object) -> None:
        self._work: Work | OddsmithError
        try:
            with paths.loading():
                self._work = make_work(node=node_name(), **arguments)
        except OddsmithError as error:
            self._work = error

    def __call__(self, batch: Table) -> Iterator[Table]:
        try:
            if isinstance(self._work, OddsmithError):
                raise self._work
            maker = Maker.of(node_name(), self._work.provenance)
            for piece in unpacked(batch):
                yield from (packed((maker, result)) for result in self._work(piece))
        except OddsmithError as error:
            yield packed(error)


def start_quietly(in_order: bool) -> None:
    """The command has its own progress bar. `in_order` makes results wait for those before them."""
    start_ray(log_to_driver=False, logging_level=logging.WARNING)
    import ray

    logging.getLogger("ray.data").setLevel(logging.ERROR)
    context = ray.data.DataContext.get_current()
    context.execution_options.preserve_order, context.enable_progress_bars = in_order, False


def spread(config: EngineProcessorConfig, pieces: int, rows: int) -> EngineProcessorConfig:
    """For a job of so many rows in so many pieces. An actor takes enough to keep its engine full, and no more.

    Otherwise the first actor to start would take all of a small job, and the last pieces of a large one.
    """
    assert isinstance(config.concurrency, int)
    to_fill_engine = math.ceil(config.max_concurrent_batches * config.batch_size * pieces / rows)
    at_once = min(max(2, to_fill_engine), math.ceil(pieces / config.concurrency))
    limits = {"batch_size": 1, "max_concurrent_batches": at_once, "max_tasks_in_flight_per_actor": at_once}
    return config.model_copy(update=limits)


def results_of(
    pieces: Dataset, config: EngineProcessorConfig, first: Maker | None = None, **arguments: object
) -> Iterator[Any]:
    """`pieces` has a block for each. All results must come from one model, which is `first`'s if that is given."""
    import ray

    results = map_on_actors(pieces, CommandActor, config, **arguments)
    try:
        for table in results.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
            for maker, result in unpacked(table):
                first = first or maker
                if maker.model != first.model:
                    raise ModelLoadError(
                        f"The model differs between {first.name}, with {first.model}, and {maker.name}, with "
                        f"{maker.model}. Give every node the same files and the same version of Oddsmith."
                    )
                yield result
    except ray.exceptions.RayError as error:
        cause = str(error).strip().splitlines()[-1]
        raise OddsmithError(f"Ray could not finish the job, which the same command will resume: {cause}") from error
