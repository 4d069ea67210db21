"""What each Ray actor reserves, and what its engine then uses. The two must agree."""

import importlib.util
import math
import random
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from oddsmith.backends.choice import needs_native
from oddsmith.base.machine import usable_cores
from oddsmith.config import EngineArgs
from oddsmith.data.config import EngineProcessorConfig
from oddsmith.engine.resolve import cache_share
from oddsmith.engine.startup import configure

_GPU = "mps" if sys.platform == "darwin" else "cuda"


class Placement(NamedTuple):
    device: str
    num_cpus: float
    num_gpus: int
    neighbours: int
    """The most actors that one node should get."""


def place(config: EngineProcessorConfig, actors: int, nodes: Sequence[Mapping[str, float]]) -> Placement:
    """`nodes` has the resources of each node of the cluster."""
    gpu_nodes = [node for node in nodes if node.get("GPU")]
    device = _device(config, bool(gpu_nodes))
    # An autoscaler may yet bring a CUDA device.
    num_gpus = 1 if device.startswith("cuda") or (device != "cpu" and gpu_nodes) else 0
    hosts = gpu_nodes if num_gpus and gpu_nodes else nodes
    cpus = [node["CPU"] for node in hosts if node.get("CPU")] or [1]
    neighbours = math.ceil(actors / len(cpus))
    # Reading and writing need a whole CPU, and hang without one. So do the rows that a checkpoint filters. Both are
    # left theirs even beside a second processor. The engine's threads do not follow the reservation.
    reservable = max(0, min(cpus) // 2 - 1)
    num_cpus = math.floor(100 * min(1, reservable / neighbours)) / 100
    return Placement(device, num_cpus, num_gpus, neighbours)


def live_nodes() -> dict[str, Mapping[str, float]]:
    """The resources of each, by its id."""
    import ray

    return {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}


class NodeTurns:
    """Gives each new CPU actor its node. Left to Ray, they may all land on one, or on a head that was given no CPU."""

    def __init__(self) -> None:
        self._actors = Counter[str]()

    def __call__(self) -> dict[str, object]:
        """Options for Ray's next actor."""
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        cpus = {node: resources.get("CPU", 0) for node, resources in live_nodes().items()}
        # An actor that reserves nothing at all is placed at random, whatever else it asks for.
        options: dict[str, object] = {"memory": 1 << 20}
        if without_cpus := [node for node in cpus if not cpus[node]]:
            options["label_selector"] = {"ray.io/node-id": f"!in({','.join(without_cpus)})"}
        if hosts := [node for node in cpus if cpus[node]]:
            random.Random().shuffle(hosts)  # So that small jobs do not all begin on one node.
            node = min(hosts, key=lambda node: (self._actors[node], -cpus[node]))
            self._actors[node] += 1
            # If that node is full, or dies, the actor goes to another.
            options["scheduling_strategy"] = NodeAffinitySchedulingStrategy(node, soft=True, _spill_on_unavailable=True)
        return options


def _device(config: EngineProcessorConfig, cluster_has_gpus: bool) -> str:
    """Settled here, since an engine that chose for itself could take a GPU that Ray has given to another."""
    args = EngineArgs(config.model_source, **config.engine_kwargs)
    if args.device is not None and args.device != "auto":
        return args.device
    if config.accelerator_type:
        return _GPU
    wants_gpu = args.device == "auto" or args.backend == "torch" or args.model_impl == "transformers"
    can_use_gpu = not needs_native(args) and importlib.util.find_spec("torch")
    return _GPU if wants_gpu and can_use_gpu and cluster_has_gpus else "cpu"


def share_node(config: EngineProcessorConfig, neighbours: int) -> EngineProcessorConfig:
    """For one of `neighbours` actors on this node. Options that the user set are kept."""
    shares = {"num_threads": max(1, usable_cores() // neighbours)}
    if neighbours > 1 and "kv_cache_memory_bytes" not in config.engine_kwargs:
        alone, _ = configure(EngineArgs(config.model_source, **config.engine_kwargs))
        if not alone.backend.on_cuda:  # Each has a device of its own.
            shares["kv_cache_memory_bytes"] = cache_share(alone, neighbours)
    return config.model_copy(update={"engine_kwargs": shares | config.engine_kwargs})
