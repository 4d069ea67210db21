import pytest

import oddsmith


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
