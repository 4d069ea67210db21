"""The engine as a step of a Ray Data pipeline."""

import warnings
from typing import Any, TypeAlias

from oddsmith.base import checks as check
from oddsmith.base.json_data import JsonObject
from oddsmith.data.actor import EngineActor, RowFunction
from oddsmith.data.config import EngineProcessorConfig, warn_not_a_stage
from oddsmith.data.node import DriverPaths
from oddsmith.data.placement import NodeTurns, live_nodes, place
from oddsmith.data.ray_start import start_ray

Dataset: TypeAlias = Any
"""Ray Data's, which is imported only when a job runs."""
# Ray's default has no limit, so a row that always crashes its actor would never let the job end.
_MAX_TASK_RETRIES = 3


def map_on_actors(dataset: Dataset, actor: type, config: EngineProcessorConfig, **arguments: object) -> Dataset:
    """Makes each actor as `actor(config, neighbours=..., paths=..., **arguments)`, and calls it with Arrow tables."""
    import ray

    fewest, most = config.concurrency if isinstance(config.concurrency, tuple) else (config.concurrency,) * 2
    placement = place(config, most, list(live_nodes().values()))
    config = config.model_copy(update={"engine_kwargs": config.engine_kwargs | {"device": placement.device}})
    optional = {name: getattr(config, name) for name in ("accelerator_type", "runtime_env")}
    arguments |= {"config": config, "neighbours": placement.neighbours, "paths": DriverPaths.of(config)}
    # Ray is to drop the options for retries and nodes. Our bound on its version sees to that, and the user need not.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return dataset.map_batches(
            actor,
            fn_constructor_kwargs=arguments,
            batch_size=config.batch_size,
            batch_format="pyarrow",
            compute=ray.data.ActorPoolStrategy(
                min_size=fewest,
                max_size=most,
                max_concurrent_calls_per_actor=config.max_concurrent_batches,
                max_tasks_in_flight_per_actor=config.max_tasks_in_flight_per_actor or 2 * config.max_concurrent_batches,
                enable_true_multi_threading=True,
            ),
            max_task_retries=_MAX_TASK_RETRIES,
            num_cpus=placement.num_cpus,
            num_gpus=placement.num_gpus,
            ray_remote_args_fn=None if placement.num_gpus else NodeTurns(),
            **{name: value for name, value in optional.items() if value is not None},
        )


class Processor:
    """Takes a Dataset and gives a Dataset, lazily. `build_processor` makes one."""

    def __init__(
        self, config: EngineProcessorConfig, preprocess: RowFunction | None, postprocess: RowFunction | None
    ) -> None:
        self.config, self._functions = config, {"preprocess": preprocess, "postprocess": postprocess}

    def __call__(self, dataset: Dataset) -> Dataset:
        # A task works through its batches one by one, so only a block for each puts several in flight.
        # `strict` makes each block exactly one batch, with no row left over to run alone.
        blocks = dataset.repartition(target_num_rows_per_block=self.config.batch_size, strict=True)
        return map_on_actors(blocks, EngineActor, self.config, **self._functions)


def build_processor(
    config: EngineProcessorConfig,
    preprocess: RowFunction | None = None,
    postprocess: RowFunction | None = None,
    preprocess_map_kwargs: JsonObject | None = None,
    postprocess_map_kwargs: JsonObject | None = None,
    builder_kwargs: JsonObject | None = None,
) -> Processor:
    """Starts Ray, if this process has not yet."""
    if not isinstance(config, EngineProcessorConfig):
        check.refuse("config", config, "an EngineProcessorConfig")
    for name, function, options in [
        ("preprocess", preprocess, preprocess_map_kwargs),
        ("postprocess", postprocess, postprocess_map_kwargs),
    ]:
        if function is not None and (not callable(function) or isinstance(function, type)):
            check.refuse(name, function, "a function from a row to a dict")
        if options:
            warn_not_a_stage(f"{name}_map_kwargs")
    for name in builder_kwargs or {}:
        check.one_of("builder_kwargs", name, ["chat_template_kwargs"])
    config = config.model_copy(
        update={"chat_template_stage": config.chat_template_stage.model_copy(update=builder_kwargs)}
    )
    start_ray()
    return Processor(config, preprocess, postprocess)
