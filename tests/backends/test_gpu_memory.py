"""How engines divide a GPU's memory. The device is described to them, and none is used."""

import gc
import weakref

import pytest
from helpers import ids, run
from tiny_models import PROSE

from oddsmith import LLM, EngineArgs
from oddsmith.analysis import compare
from oddsmith.backends import choice
from oddsmith.engine import loaded_model, startup

GIB = 1 << 30


def configured(monkeypatch, folder, host=64 * GIB, free=80 * GIB, longest=None, **options):
    hardware = choice.Hardware(2, "baseline", host, {"cuda": choice.GpuMemory(free, 80 * GIB)})
    monkeypatch.setattr(startup, "probe_hardware", lambda args, needs_torch: hardware)
    return startup.configure(EngineArgs(folder, device="cuda", **options), longest)[0]


@pytest.mark.parametrize("host", [1 << 20, 1 << 40])
@pytest.mark.parametrize(("free", "budget"), [(80 * GIB, 40 * GIB), (10 * GIB, 8 * GIB)])
def test_the_budget_goes_to_weights_and_pages_whatever_the_host_has(tiny, monkeypatch, host, free, budget):
    config = configured(monkeypatch, tiny, host, free, gpu_memory_utilization=0.5)
    page_bytes = 16 * (2 * 2 * 2 * 10 + 60) * 4  # Keys and values of two layers' two heads, and the hidden state.
    assert config.num_blocks == (budget - (tiny / "model.safetensors").stat().st_size) // page_bytes


def test_one_sequence_at_a_time_leaves_the_gpu_to_others_unless_told_otherwise(tiny, monkeypatch):
    assert configured(monkeypatch, tiny, longest=160).num_blocks == 20
    assert configured(monkeypatch, tiny, longest=160, speculative_config={"model": tiny}).draft.num_blocks == 20
    for options in ({"gpu_memory_utilization": 0.4}, {"kv_cache_memory_bytes": 1 << 20}):
        sized = configured(monkeypatch, tiny, longest=160, **options)
        assert sized.num_blocks == configured(monkeypatch, tiny, **options).num_blocks


@pytest.mark.parametrize(("window", "pages"), [(160, 20), (None, 64)])
def test_each_side_of_a_comparison_takes_the_cache_of_two_windows(tiny, monkeypatch, window, pages):
    taken, runner = [], loaded_model.Runner
    monkeypatch.setattr(loaded_model, "Runner", lambda *parts: taken.append(parts[3]) or runner(*parts))
    result = compare.compare((str(tiny), {}), (str(tiny), {"backend": "torch", "num_threads": 1}), [PROSE], window, 0)
    assert taken == [pages, pages]
    assert result["max_logprob_diff_any_token"] < 1e-3


@pytest.mark.parametrize("options", [{"enable_lora": True}, {"model_impl": "transformers"}], ids=str)
def test_an_update_holds_no_cache_beside_two_models_nor_two_models_beside_a_cache(tiny, monkeypatch, options):
    llm = LLM(tiny, backend="torch", num_threads=1, **options)
    run(llm, ids(5), max_tokens=2)
    model, create, runner = llm._engine._model, loaded_model.create_backend, loaded_model.Runner
    cache = weakref.ref(model.runner()._executor.cache.memory)
    network = model._loaded.network
    table = weakref.ref(network._embedding.base.weight if "enable_lora" in options else network._model.lm_head.weight)
    del network
    alive = []
    monkeypatch.setattr(loaded_model, "create_backend", lambda config, beside: alive.append(cache()) or create(config))
    monkeypatch.setattr(loaded_model, "Runner", lambda *parts: alive.append(table()) or runner(*parts))
    gc.disable()
    try:
        llm.update_weights(tiny)
        run(llm, ids(5), max_tokens=1)
    finally:
        gc.enable()
    assert [each is None for each in alive] == [True, True]
