import pytest

from oddsmith import EngineArgs
from oddsmith.backends import choice
from oddsmith.data import EngineProcessorConfig
from oddsmith.data.placement import NodeTurns, place, share_node
from oddsmith.engine.startup import configure

CPUS, MIXED = [{"CPU": 8}], [{"CPU": 8}, {"CPU": 4, "GPU": 2}]


@pytest.mark.parametrize(
    ("options", "accelerator", "nodes", "gpus"),
    [
        ({}, "L4", MIXED, 1),
        ({"device": "auto"}, "L4", CPUS, 1),
        ({"device": "cuda"}, None, CPUS, 1),
        ({"device": "auto"}, None, MIXED, 1),
        ({"backend": "torch"}, None, MIXED, 1),
        ({"device": "auto"}, None, CPUS, 0),
        ({"device": "auto", "quantization": "int8"}, None, MIXED, 0),
        ({}, None, MIXED, 0),
    ],
)
def test_a_gpu_is_used_just_when_it_is_reserved(options, accelerator, nodes, gpus):
    placement = place(
        EngineProcessorConfig(model_source="any", engine_kwargs=options, accelerator_type=accelerator), 2, nodes
    )
    assert placement.num_gpus == gpus
    assert placement.device in (("cuda", "mps") if gpus else ("cpu",))
    assert placement.neighbours == (1 if nodes is MIXED and not gpus else 2)


@pytest.mark.parametrize("options", [{"device": "cpu"}, {"backend": "native"}, {"quantization": "int8"}])
def test_an_accelerator_that_would_lie_idle_is_refused(options):
    with pytest.raises(ValueError, match="accelerator_type"):
        EngineProcessorConfig(model_source="any", engine_kwargs=options, accelerator_type="L4")


@pytest.mark.parametrize("actors", [2, 3, 16])
def test_actors_split_a_nodes_memory(tiny, monkeypatch, actors):
    monkeypatch.setattr(choice, "available_memory", lambda: 1 << 30)
    shared = share_node(EngineProcessorConfig(model_source=str(tiny)), actors)
    config, _ = configure(EngineArgs(tiny, **shared.engine_kwargs))
    assert 0.45 < actors * config.num_blocks * config.block_bytes / (1 << 30) <= 0.5

    chosen = EngineProcessorConfig(model_source=str(tiny), engine_kwargs={"kv_cache_memory_bytes": 900 << 20})
    assert share_node(chosen, actors).engine_kwargs["kv_cache_memory_bytes"] == 900 << 20


@pytest.mark.parametrize("cpus", [2, 3, 4, 5, 64])
@pytest.mark.parametrize("actors", [1, 3, 100])
def test_two_processors_leave_cpus_to_filter_a_checkpoint_and_to_read(cpus, actors):
    placement = place(EngineProcessorConfig(model_source="any"), actors, [{"CPU": cpus}])
    assert cpus - 2 * actors * placement.num_cpus >= 2


def test_actors_take_the_nodes_in_turn_from_the_largest(monkeypatch):
    head, small, large, late = (digit * 56 for digit in "1234")
    nodes, turns = {head: {}, small: {"CPU": 2}, large: {"CPU": 8}}, NodeTurns()
    monkeypatch.setattr("oddsmith.data.placement.live_nodes", lambda: nodes)
    assert [turns()["scheduling_strategy"].node_id for _ in range(4)] == [large, small, large, small]
    nodes[late] = {"CPU": 1}
    options = turns()
    assert options["scheduling_strategy"].node_id == late
    assert options["label_selector"] == {"ray.io/node-id": f"!in({head})"}
