import pytest

import oddsmith

pytest.register_assert_rewrite("helpers", "jobs", "serving")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a small random Llama."""
    import tiny_models

    return tiny_models.save_llama(tmp_path_factory.mktemp("tiny"))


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


@pytest.fixture(scope="module")
def ray():
    """A Ray of our own, even where a cluster is running."""
    import ray

    from oddsmith.data import start_ray

    start_ray(address="local", num_cpus=2, object_store_memory=200 << 20)
    ray.data.DataContext.get_current().enable_progress_bars = False
    yield ray
    ray.shutdown()


def pytest_addoption(parser):
    parser.addoption("--fuzz-examples", type=int, default=30, help="Schemathesis examples for each route.")
