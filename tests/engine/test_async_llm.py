import asyncio
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
from faults import Faults
from helpers import assert_joins_to, essence, ids, run
from serving import wait_for

from oddsmith import AsyncEngineArgs, AsyncLLM, EngineDeadError, InvalidRequestError, RequestOutputKind, SamplingParams
from oddsmith.engine import watchdog

SLOW = {"extra_args": {"fault": "slow"}, "ignore_eos": True}


@pytest.fixture(scope="module")
def engine(tiny):
    engine = AsyncLLM.from_engine_args(AsyncEngineArgs(tiny, logits_processors=[Faults]))
    yield engine
    engine.shutdown()


async def collect(engine, prompt, request_id=None, on_output=lambda count: None, **params):
    outputs = []
    async for output in engine.generate(prompt, SamplingParams(**params), request_id):
        outputs.append(output)
        on_output(len(outputs))
    return outputs


def kill(engine):
    engine._engine.supervisor._child.process.kill()


@pytest.mark.parametrize("kind", RequestOutputKind)
@pytest.mark.parametrize("search", [{}, {"n": 3}, {"best_of": 3}, {"use_beam_search": True, "n": 2}, {"max_tokens": 0}])
def test_results_are_the_offline_ones(engine, llm, kind, search):
    options = {"seed": 0, "logprobs": 2, "prompt_logprobs": 1, "stop": "e ", **search}
    options["logits_processors"] = [lambda output_ids, logits: logits * 1.5]
    outputs, expected = (
        asyncio.run(collect(engine, "The cat", output_kind=kind, **options)),
        run(llm, "The cat", **options),
    )
    if kind is RequestOutputKind.DELTA:
        assert_joins_to(outputs, expected)
    else:
        assert (essence(outputs[-1]), outputs[-1].prompt) == (essence(expected), "The cat")
        assert kind is RequestOutputKind.CUMULATIVE or len(outputs) == 1


def test_refusals(engine):
    lock = threading.Lock()
    with pytest.raises(InvalidRequestError, match="empty"):
        asyncio.run(collect(engine, ""))
    with pytest.raises(InvalidRequestError, match="logits_processors cannot be sent"):
        asyncio.run(collect(engine, "The", logits_processors=[lambda ids, logits: lock and logits]))


@pytest.mark.parametrize("wait", [0, 0.2])
def test_abort_and_cancel(engine, wait):
    async def main():
        aborted, cancelled = (
            asyncio.create_task(collect(engine, "The", name, max_tokens=500, **SLOW)) for name in "ab"
        )
        await asyncio.sleep(wait)
        await engine.abort("a")
        cancelled.cancel()
        return await aborted

    last = asyncio.run(main())[-1]
    assert (last.finished, last.outputs[0].finish_reason) == (True, "abort")
    wait_for(lambda: engine.get_stats().num_held_blocks == 0, 2)


def test_after_a_crash_streams_go_on_with_the_very_same_tokens(engine, llm):
    common = {"logprobs": 1, "prompt_logprobs": 0, "max_tokens": 30, "ignore_eos": True}
    kinds = [{}, {"n": 2, "stop": "e "}, {"use_beam_search": True, "n": 2}]

    async def main():
        def crash(count):
            return count == 8 and kill(engine)

        options = {**common, **SLOW, "output_kind": RequestOutputKind.DELTA}
        streams = [collect(engine, ids(9), on_output=crash if not kind else bool, **options, **kind) for kind in kinds]
        return await asyncio.gather(*streams, collect(engine, "The", max_tokens=30, extra_args={"fault": "impure"}))

    before = engine._engine.supervisor.restarts
    *results, impure = asyncio.run(main())
    assert engine._engine.supervisor.restarts == before + 1
    for kind, deltas in zip(kinds, results, strict=True):
        assert_joins_to(deltas, run(llm, ids(9), seed=deltas[0].seed, **common, **kind))
    assert "did not repeat its tokens" in impure[-1].error


def test_a_request_that_keeps_crashing_the_engine_fails_alone(engine, llm):
    async def main():
        good = [collect(engine, "The", seed=seed, max_tokens=40, **SLOW) for seed in range(2)]
        return await asyncio.gather(
            good[0], collect(engine, "The", ignore_eos=True, extra_args={"fault": "crash"}), good[1]
        )

    one, culprit, two = asyncio.run(main())
    assert (culprit[-1].outputs[0].finish_reason, len(culprit[-1].outputs[0].token_ids)) == ("error", 3)
    assert "crashed the engine" in culprit[-1].error
    for seed, outputs in enumerate([one, two]):
        assert essence(outputs[-1]) == essence(run(llm, "The", seed=seed, max_tokens=40, ignore_eos=True))


def test_a_hang_is_told_from_slow_work(engine, llm, monkeypatch):
    monkeypatch.setattr(watchdog, "_CHECK_SECONDS", 0.1)
    monkeypatch.setattr(watchdog, "_CHECKS_WHILE_STALLED", 15)
    supervisor = engine._engine.supervisor
    asyncio.run(collect(engine, "The"))  # An earlier test's restart may still be under way.
    before = supervisor.restarts
    time.sleep(2)  # Idle; then one long step; then many steps that only sleep.
    assert asyncio.run(collect(engine, "The", extra_args={"fault": "computes"}))[-1].error is None
    assert asyncio.run(collect(engine, "The", max_tokens=200, **SLOW))[-1].error is None
    assert supervisor.restarts == before

    async def main():
        hanging = collect(engine, "The", ignore_eos=True, extra_args={"fault": "deadlock"})
        return await asyncio.gather(hanging, collect(engine, "The", seed=0, max_tokens=40, **SLOW))

    culprit, bystander = asyncio.run(main())
    assert "made it hang" in culprit[-1].error
    assert essence(bystander[-1]) == essence(run(llm, "The", seed=0, max_tokens=40, ignore_eos=True))


def test_a_suspended_machine_is_no_hang(tiny):
    script = f"""
import asyncio, oddsmith
from oddsmith.engine import watchdog
watchdog._CHECK_SECONDS, watchdog._CHECKS_WHILE_STALLED = 0.1, 8
engine = oddsmith.AsyncLLM({str(tiny)!r}, logits_processors=["faults:Faults"])

async def main():
    async for output in engine.generate("The", oddsmith.SamplingParams(max_tokens=100, **{SLOW})):
        print(flush=True)

asyncio.run(main())
print(engine._engine.supervisor.restarts)
"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with psutil.Popen([sys.executable, "-c", script], cwd=Path(__file__).parents[1], **pipes) as parent:
        parent.stdout.readline()
        (child,) = parent.children()
        parent.suspend()
        child.suspend()
        time.sleep(2)
        child.resume()
        parent.resume()
        output, errors = parent.communicate()
    assert (output.split(), errors) == (["0"], "")


def test_an_engine_that_cannot_restart_says_so_and_recovers(tiny, tmp_path):
    weights = shutil.copytree(tiny, tmp_path / "model") / "model.safetensors"
    engine = AsyncLLM(weights.parent)
    weights.rename(tmp_path / "aside")
    kill(engine)
    with pytest.raises(EngineDeadError, match=r"could not be restarted.*missing"):
        asyncio.run(collect(engine, "The"))
    (tmp_path / "aside").rename(weights)
    wait_for(lambda: engine._engine.supervisor.healthy)
    assert asyncio.run(collect(engine, "The"))[-1].finished
    engine.shutdown()
    assert engine._engine.supervisor._child.process.poll() is not None
    with pytest.raises(EngineDeadError, match="shut down"):
        asyncio.run(collect(engine, "The"))
