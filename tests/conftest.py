import os
import shutil
import signal

import pytest

import oddsmith

pytest.register_assert_rewrite("browsing", "helpers", "jobs", "random_requests", "serving")
# A background job ignores Ctrl-C, and so would the processes that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"  # Arrow's S3 client would ask a cloud's metadata address.
if not shutil.which("nvidia-smi"):
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this as it is imported.


@pytest.fixture(scope="session", autouse=True)
def room_for_many_engines():
    """By default, one engine takes most of a GPU."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("oddsmith.backends.choice._GPU_SHARE", 0.01)
        yield


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a small random Llama."""
    import tiny_models

    return tiny_models.save_llama(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def sentencepiece(tmp_path_factory):
    import tiny_models

    return tiny_models.save_sentencepiece(tmp_path_factory.mktemp("sentencepiece"))


@pytest.fixture(scope="session")
def llm(tiny):
    return oddsmith.LLM(tiny, max_logprobs=-1)


@pytest.fixture(scope="session")
def oracle(tiny):
    import reference

    return reference.Oracle(tiny)


@pytest.fixture(scope="session")
def smol():
    return oddsmith.LLM("HuggingFaceTB/SmolLM2-135M-Instruct", max_model_len=2048, max_logprobs=-1)


@pytest.fixture(scope="session")
def server(tiny):
    import serving

    with serving.serving(tiny, "--max-logprobs", -1, "--disable-uvicorn-access-log") as running:
        yield running


@pytest.fixture(scope="session")
def tiny_thinker(tmp_path_factory):
    """The folder of a small random model with Qwen3's chat template and control tokens."""
    import reply_families

    return reply_families.save_model(tmp_path_factory.mktemp("thinker"), "qwen3")


@pytest.fixture(scope="session")
def thinker(tiny_thinker):
    return oddsmith.LLM(tiny_thinker)


@pytest.fixture(scope="session")
def thinking_server(tiny_thinker):
    """Tests may pause it, and kill its engine."""
    import serving

    flags = ["--sanitize-control-tokens", "--default-chat-template-kwargs", '{"enable_thinking": true}']
    flags += ["--enable-admin-routes", "--api-key", "none", "--max-json-logprobs", 20_000]
    with serving.serving(tiny_thinker, *flags, "--disable-uvicorn-access-log") as running:
        running.http.headers["Authorization"] = "Bearer none"
        yield running


@pytest.fixture(scope="module")
def ray():
    """A Ray of our own, even where a cluster is running."""
    import ray

    from oddsmith.data import start_ray

    start_ray(address="local", num_cpus=2, object_store_memory=200 << 20)
    ray.data.DataContext.get_current().enable_progress_bars = False
    yield ray
    ray.shutdown()


@pytest.fixture(scope="module")
def browser():
    """The system's Chromium, kept to loopback."""
    from playwright.sync_api import sync_playwright

    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not installed.")
    flags = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--no-proxy-server"]
    flags.append("--disable-gpu")  # An emulated one is slower than none.
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=program, args=[*flags, "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        )


@pytest.fixture(scope="module")
def tabs(browser):
    from browsing import SIZES, open_tab

    return {size: open_tab(browser, size) for size in SIZES}


@pytest.fixture(params=["desktop", "phone"])
def page(tabs, request):
    from browsing import watched

    with watched(tabs[request.param]) as page:
        yield page


def pytest_addoption(parser):
    parser.addoption("--write-digests", action="store_true", help="Record the bits that tests/bits finds.")
    parser.addoption("--every-family", action="store_true", help="Run every family on the Triton kernels.")
    parser.addoption("--fuzz-examples", type=int, default=30, help="Schemathesis examples for each route.")
