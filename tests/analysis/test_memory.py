"""A small cache may refuse a request, but never changes its result."""

import random

import pytest
from helpers import essence, ids, run, with_blocks
from jobs import run_job
from tiny_models import PROSE

from oddsmith import LLM, InvalidRequestError
from oddsmith.analysis.compare import compare
from oddsmith.data import blocks, journal
from oddsmith.errors import GenerationError

REMEDY = r"kv_cache_memory_bytes.*max_model_len=64"


@pytest.fixture(scope="module")
def small_cache(llm):
    return {"kv_cache_memory_bytes": 4 * llm._engine.config.block_bytes}


def generated(engine, prompt, **params):
    output = run(engine, prompt, seed=0, ignore_eos=True, logprobs=0, **params)
    if output.error:
        raise GenerationError(output.error)
    return essence(output)


def test_a_result_is_the_same_or_is_refused(llm):
    small, rng, refusals = with_blocks(llm, 4), random.Random(0), []
    for seed in range(60):
        prompt, length = ids(rng.randint(2, 90), seed), rng.choice([0, 5, 40, None])
        work = rng.choice(
            [
                lambda engine: engine.perplexity(prompt, use_tqdm=False),  # noqa: B023
                lambda engine: generated(engine, prompt, max_tokens=length),  # noqa: B023
                lambda engine: generated(engine, prompt, max_tokens=1, truncate_prompt_tokens=-1),  # noqa: B023
            ]
        )
        try:
            result = work(small)
        except (InvalidRequestError, GenerationError) as error:
            refusals.append(str(error))
        else:
            assert result == work(llm)
    assert 10 < len(refusals) < 50
    assert all("kv_cache_memory_bytes" in refusal and "max_model_len" in refusal for refusal in refusals)


def test_max_model_len_fixes_the_window(tiny, small_cache):
    with pytest.raises(InvalidRequestError, match=REMEDY):
        LLM(tiny, **small_cache).perplexity(PROSE)
    cramped, roomy = (LLM(tiny, max_model_len=64, **options).perplexity(PROSE) for options in (small_cache, {}))
    assert cramped == roomy


def test_the_window_of_a_comparison(tiny, small_cache):
    roomy, cramped = (str(tiny), {}), (str(tiny), small_cache)
    with pytest.raises(InvalidRequestError, match=REMEDY):
        compare(roomy, cramped, [PROSE], None, 0)
    assert compare(roomy, cramped, [PROSE[:300]], 64, 0) == compare(roomy, roomy, [PROSE[:300]], 64, 0)


def test_a_job_stops_rather_than_write_other_rows(tiny, small_cache, tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "_BLOCK_BYTES", 1)
    (source := tmp_path / "in.txt").write_text("".join(f"{'The cat sat. ' * count}\n" for count in (1, 2, 40, 3)))
    for _ in range(2):
        with pytest.raises(InvalidRequestError, match=f"Line 3.*{REMEDY}"):
            run_job(tiny, source, "score", engine=small_cache, overwrite=False)
        assert (tmp_path / "out.parquet.partial" / journal._BLOCKS).stat().st_size
    resumed = run_job(tiny, source, "score", overwrite=False)
    assert resumed == run_job(tiny, source, "score", target=tmp_path / "undisturbed.parquet")
