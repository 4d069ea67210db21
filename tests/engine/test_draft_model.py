"""A draft model changes how many steps a request takes, and nothing else."""

import asyncio
import random

import pytest
from helpers import assert_joins_to, essence, ids, run, stream, with_blocks
from random_requests import random_options
from recent_models import save_recent

from oddsmith import LLM, AsyncLLM, InvalidRequestError, SamplingParams, StructuredOutputsParams
from oddsmith.engine import draft_model

LONG = {"max_tokens": 96, "ignore_eos": True, "seed": 0, "logprobs": 2}


@pytest.fixture(autouse=True)
def guesses_are_cheap(monkeypatch):
    """These draft models are as large as their targets, and would stand aside."""
    monkeypatch.setattr(draft_model, "_TOKENS_PER_STEP", 0.1)


@pytest.fixture
def draft_steps(monkeypatch):
    steps, step = [], draft_model.DraftModelProposer._step
    monkeypatch.setattr(draft_model.DraftModelProposer, "_step", lambda *args: steps.append(step(*args)))
    return steps


@pytest.fixture(scope="module")
def plain(tiny):
    return LLM(tiny, max_logprobs=-1, num_speculative_tokens=0)


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return save_recent(tmp_path_factory.mktemp("hybrid"), "qwen3_5")


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 0, "no_repeat_ngram_size": 2},
        {"temperature": 1.5, "top_p": 0.9, "frequency_penalty": 1},
        {"structured_outputs": StructuredOutputsParams(regex="[a-z ]{900}")},
    ],
)
def test_a_perfect_draft_is_always_accepted(tiny, plain, fields, monkeypatch):
    """So it must have the sample's random numbers and rules."""
    monkeypatch.setattr(draft_model, "_TOKENS_PER_STEP", 0)
    llm = LLM(tiny, speculative_config={"model": tiny, "num_speculative_tokens": 3})
    deltas = stream(llm, ids(20), **LONG, **fields)
    assert_joins_to(deltas, run(plain, ids(20), **LONG, **fields))
    assert len(deltas) <= 2 + 96 / 4


@pytest.mark.parametrize("seed", range(6))
def test_any_draft_gives_the_same_bits(tiny, hybrid, seed, draft_steps):
    rng = random.Random(seed)
    target, draft = [(tiny, tiny), (hybrid, hybrid), (tiny, hybrid)][seed % 3]
    options = {"speculative_config": {"model": draft, "quantization": "int8"}, "max_num_batched_tokens": 16}
    llm = LLM(target, max_logprobs=-1, **options)
    if seed >= 3:
        pages = 5 * llm._engine.config.draft.footprint.pages_for(48)
        llm = with_blocks(llm, pages, **options, enable_prefix_caching=False)
    plain = LLM(target, max_logprobs=-1, num_speculative_tokens=0)
    for count in (1, 1, 1, 2, 3):
        prompts, params = [ids(rng.randint(1, 50)) for _ in range(count)], [random_options(rng) for _ in range(count)]
        found, expected = (engine.generate(prompts, params, use_tqdm=False) for engine in (llm, plain))
        assert list(map(essence, found)) == list(map(essence, expected))
    assert draft_steps


def test_it_stands_aside_in_a_full_batch(tiny, draft_steps):
    llm = LLM(tiny, speculative_config={"model": tiny})
    llm.generate([ids(1, seed) for seed in range(12)], SamplingParams(**LONG), use_tqdm=False)
    assert not draft_steps


def test_a_useless_draft_is_seldom_asked(tiny, hybrid, draft_steps):
    run(LLM(tiny, speculative_config={"model": hybrid}), ids(20), **LONG | {"max_tokens": 300})
    assert 0 < len(draft_steps) < 100


def test_an_engine_process_takes_a_draft_model(tiny, plain):
    async def generate():
        llm = AsyncLLM(tiny, speculative_config={"model": tiny})
        try:
            return [output async for output in llm.generate(ids(20), SamplingParams(**LONG))][-1]
        finally:
            llm.shutdown()

    assert essence(asyncio.run(generate())) == essence(run(plain, ids(20), **LONG))


def test_both_caches_come_out_of_one_budget(tiny, caplog):
    alone, both = (LLM(tiny, kv_cache_memory_bytes=8 << 20, speculative_config=own) for own in (None, {"model": tiny}))
    assert both.llm_engine.get_stats().num_blocks == alone.llm_engine.get_stats().num_blocks // 2
    assert both.fingerprint == alone.fingerprint
    assert "too large to save time" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"speculative_config": {"method": "eagle", "model": "m"}}, "speculative_config.method must be"),
        ({"speculative_config": {"prompt_lookup_max": 4}}, "prompt_lookup_max"),
        ({"speculative_config": {"revision": "main"}}, "has a revision, but no model"),
        ({"speculative_config": {"model": "m"}, "num_speculative_tokens": 0}, "at least 1 with speculative_config"),
    ],
)
def test_refusals(tiny, options, message):
    with pytest.raises(InvalidRequestError, match=message):
        LLM(tiny, **options)


def test_another_vocabulary_is_refused(tiny, tmp_path):
    with pytest.raises(InvalidRequestError, match="vocabulary of 410 tokens, and the model has 403"):
        LLM(tiny, speculative_config={"model": save_recent(tmp_path, "qwen3_5", vocab_size=410)})
