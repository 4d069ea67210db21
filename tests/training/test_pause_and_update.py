"""Updates and pauses of an engine process, through `AsyncLLM` and over HTTP."""

import asyncio
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from faults import Faults
from helpers import essence, run
from safetensors.torch import load_file, save_file
from serving import serving, wait_for

from oddsmith import LLM, AsyncLLM, EngineDeadError, EnginePausedError, InvalidRequestError, SamplingParams
from oddsmith.engine.weight_stores import files_of
from oddsmith.server.settings import Settings

FIELDS = {"seed": 0, "logprobs": 1, "max_tokens": 25, "ignore_eos": True}
SLOW = {"fault": "slow"}


@pytest.fixture(scope="module")
def other(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("admin") / "step-1")
    tensors = load_file(tiny / "model.safetensors")
    save_file({name: tensor * 0.9 for name, tensor in tensors.items()}, folder / "model.safetensors")
    return folder


@pytest.fixture(scope="module")
def expected(llm, other):
    """Under the first weights, and under the other ones."""
    return [run(each, "The cat", **FIELDS) for each in (llm, LLM(other))]


@pytest.fixture(scope="module")
def shared_engine(tiny):
    engine = AsyncLLM(tiny, logits_processors=[Faults])
    yield engine
    files = files_of(engine._engine.supervisor.version.weights)
    assert set(min(files).parent.iterdir()) == files
    engine.shutdown()
    assert not min(files).parent.exists()


@pytest.fixture
def engine(shared_engine, tiny):
    asyncio.run(shared_engine.resume_generation())
    asyncio.run(shared_engine.update_weights(tiny))
    return shared_engine


async def last(outputs):
    return [output async for output in outputs][-1]


def request(engine):
    return engine.generate("The cat", SamplingParams(extra_args=SLOW, **FIELDS))


async def begun(engine):
    outputs = request(engine)
    await anext(outputs)
    return asyncio.create_task(last(outputs))


def kill(engine):
    engine._engine.supervisor._child.process.kill()


def test_each_request_sees_one_version_even_across_a_crash(engine, other, expected, tmp_path):
    async def main():
        version, folder = engine.weight_version, shutil.copytree(other, tmp_path / "gone")
        old = await begun(engine)
        update = asyncio.create_task(engine.update_weights(folder))
        await asyncio.to_thread(wait_for, lambda: engine._engine.control._updating or update.done())
        new = asyncio.create_task(last(request(engine)))
        kill(engine)
        assert await update == version + 1
        shutil.rmtree(folder)
        outputs, fingerprint = [await old, await new], engine.fingerprint
        kill(engine)
        outputs.append(await last(request(engine)))
        assert [output.weight_version - version for output in outputs] == [0, 1, 1]
        assert list(map(essence, outputs)) == [essence(expected[index]) for index in (0, 1, 1)]
        assert engine.fingerprint == fingerprint

    asyncio.run(main())


def test_an_update_that_fails_changes_nothing(engine, other, expected, monkeypatch):
    async def main():
        before, child = engine.fingerprint, engine._engine.supervisor._child
        with pytest.raises(InvalidRequestError, match="no parameter 'absent'"):
            await engine.update_weights(load_file(other / "model.safetensors") | {"absent": tensor})
        monkeypatch.setattr(child, "send", lambda message: hasattr(message, "weights") and kill(engine))
        with pytest.raises(EngineDeadError, match="before it had carried out"):
            await engine.update_weights(other)
        assert (essence(await last(request(engine))), engine.fingerprint) == (essence(expected[0]), before)

    tensor = load_file(other / "model.safetensors")["model.norm.weight"]
    asyncio.run(main())


@pytest.mark.parametrize(("mode", "reason"), [("abort", "abort"), ("wait", "length")])
def test_a_pause_ends_open_requests_and_refuses_new_ones(engine, mode, reason):
    async def main():
        open_request = await begun(engine)
        await engine.pause_generation(mode=mode)
        assert await engine.is_paused()
        assert engine.get_stats().num_running_requests == 0
        assert (await open_request).outputs[0].finish_reason == reason
        with pytest.raises(EnginePausedError):
            await last(request(engine))
        await engine.resume_generation()
        assert (await last(request(engine))).num_cached_tokens == 0

    asyncio.run(main())


@pytest.mark.parametrize("updates", [False, True])
def test_a_pause_that_keeps_requests(engine, other, expected, updates):
    async def main():
        frozen = await begun(engine)
        await engine.pause_generation(mode="keep", clear_cache=False)
        queued = asyncio.create_task(last(request(engine)))
        assert not (await asyncio.wait([frozen, queued], timeout=0.4))[0]
        if updates:
            await engine.update_weights(other)
            assert not queued.done()
        await engine.resume_generation()
        assert [essence(await frozen), essence(await queued)] == [essence(expected[0]), essence(expected[updates])]
        assert bool((await queued).num_cached_tokens) != updates

    asyncio.run(main())


def test_admin_routes_need_their_flag_and_a_key(server, tmp_path):
    for route in ["/pause", "/resume", "/reset_prefix_cache", "/update_weights_from_disk"]:
        server.post(route, 404)
    for settings, message in [
        ({"enable_admin_routes": True}, "needs --api-key"),
        ({"admin_folder": tmp_path}, "needs --enable-admin-routes"),
        ({"admin_folder": tmp_path / "absent"}, "must be a folder"),
    ]:
        with pytest.raises(InvalidRequestError, match=message):
            Settings(**settings)


@pytest.fixture(scope="module")
def admin(tiny, other):
    flags = ["--enable-admin-routes", "--admin-folder", other.parent, "--api-key", "key", "--max-open-requests", 1]
    with serving(tiny, *flags) as server:
        server.post("/pause", 401)
        server.http.headers["Authorization"] = "Bearer key"
        yield server


def test_folders_outside_the_operators_are_not_read(admin, tiny, other):
    (other.parent / "link").symlink_to(tiny)
    (other.parent / "links").mkdir()
    (other.parent / "links/model.safetensors").symlink_to(tiny / "model.safetensors")
    for path in [str(tiny), f"../{tiny.name}", "../absent", f"{other.parent}-sibling", "link", "links"]:
        assert "outside" in admin.post("/update_weights_from_disk", 403, model_path=path)["error"]["message"]
    for path, status in [("absent", 404), ("x" * 5000, 404), ("", 400), ("a\0b", 400), (".", 403), (7, 400)]:
        assert admin.post("/update_weights_from_disk", status, model_path=path)["error"]["param"] == "model_path"
    assert admin.http.get("/weight_info").json()["weight_version"] == "0"


def test_a_trainers_round_over_http(admin, expected):
    def complete(status=200):
        return admin.post("/v1/completions", status, **FIELDS)

    def cached_tokens():
        return complete()["usage"]["prompt_tokens_details"]["cached_tokens"]

    before = complete()
    assert cached_tokens() > 0
    assert admin.post("/reset_prefix_cache") == {"success": True}
    assert cached_tokens() == 0
    assert admin.post("/pause") == {"status": "paused"}
    assert "paused" in complete(503)["error"]["message"]

    admin.post("/pause?mode=keep&clear_cache=false")
    with ThreadPoolExecutor() as threads:
        queued = threads.submit(complete)  # It fills the queue.
        wait_for(lambda: admin.metric("num_requests_waiting"))
        info = admin.post("/update_weights_from_disk", model_path="step-1")
        assert admin.http.get("/is_paused").json() == {"is_paused": True}
        assert admin.post("/resume") == {"status": "resumed"}
        after = queued.result()
    assert info == {"weight_version": "1", "system_fingerprint": after["system_fingerprint"]}
    assert after["system_fingerprint"] != before["system_fingerprint"]
    totals = [reply["choices"][0]["cumulative_logprob"] for reply in (before, after)]
    assert totals == [output.outputs[0].cumulative_logprob for output in expected]


def test_what_clients_get_when_a_pause_aborts_them(admin):
    with ThreadPoolExecutor() as threads:
        running = threads.submit(admin.post, "/v1/completions", max_tokens=400, ignore_eos=True, vllm_xargs=SLOW)
        wait_for(lambda: admin.metric("num_requests_running"))
        admin.post("/pause")
        assert running.result()["choices"][0]["finish_reason"] == "abort"
        admin.post("/pause?mode=keep")
        pairs = [{"context": "The", "continuation": " cat"}]
        unstarted = threads.submit(admin.post, "/v1/loglikelihood", 503, requests=pairs)
        wait_for(lambda: admin.metric("num_requests_waiting"))
        admin.post("/pause")
        assert "Send it again" in unstarted.result()["error"]["message"]
    admin.post("/pause?mode=nap", 400)
    admin.post("/resume")
