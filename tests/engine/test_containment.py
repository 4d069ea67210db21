"""No request can change another's result, starve it, or make it pay for its own size."""

import hashlib
import random
import threading
import tracemalloc
from array import array

import pytest
from helpers import drain, essence, ids, run, stream, with_blocks

from oddsmith import LLM, LLMEngine, RequestOutputKind, SamplingParams
from oddsmith.decoding.bad_words import BadWords
from oddsmith.logprobs import LogprobArrays

ENDLESS = {"max_tokens": 200, "ignore_eos": True, "output_kind": RequestOutputKind.DELTA}


@pytest.mark.parametrize(
    "salt",
    [
        "unsalted" + "\x05\0\0\0" * 16,
        "block\0unsalted" + "\x05\0\0\0" * 16,
        hashlib.sha256(b"unsalted" + array("i", [5] * 16).tobytes()).hexdigest(),
        "unsalted",
        "request 0",
        "",
    ],
)
def test_no_salt_spells_another_requests_key(tiny, llm, salt):
    attacked, options = LLM(tiny), {"seed": 0, "logprobs": 1}
    run(attacked, [5] * 16, max_tokens=1)
    assert run(attacked, {"prompt_token_ids": [7] * 16, "cache_salt": salt}).num_cached_tokens == 0
    victim = run(attacked, [5] * 16 + [7] * 16, **options)
    assert victim.num_cached_tokens == 16
    assert essence(victim) == essence(run(llm, [5] * 16 + [7] * 16, skip_reading_prefix_cache=True, **options))
    assert run(attacked, [7] * 16).num_cached_tokens == 0


HOGS = {
    "samples": (ids(5), {"n": 64}),
    "more samples than seats": (ids(5), {"n": 500}),
    "beams": (ids(5), {"n": 64, "use_beam_search": True, "max_tokens": 50}),
    "a long prompt": (ids(500), {"max_tokens": 5}),
}


@pytest.mark.parametrize("blocks", [70, 4000])
@pytest.mark.parametrize("priority", [-1, 0, 1])
@pytest.mark.parametrize("hog", HOGS)
def test_a_small_request_starts_within_three_steps_and_streams_keep_pace(llm, hog, priority, blocks):
    limits = {"max_num_seqs": 64, "max_num_batched_tokens": 64, "num_speculative_tokens": 0}
    engine, (prompt, fields) = with_blocks(llm, blocks, **limits).llm_engine, HOGS[hog]
    engine.add_request("stream", ids(3, 1), SamplingParams(**ENDLESS))
    engine.step()
    engine.add_request("hog", prompt, SamplingParams(**ENDLESS | fields))
    steps = [{output.request_id for output in engine.step()} for _ in range(3)]
    engine.add_request("small", ids(20, 2), SamplingParams(**ENDLESS), priority=priority)
    steps += [{output.request_id for output in engine.step()} for _ in range(30)]
    assert all("stream" in step for step in steps)
    assert all("small" in step for step in steps[3 + 2 :])


def test_a_stream_keeps_pace_behind_a_more_urgent_prompt(tiny):
    engine = LLMEngine(tiny, max_num_batched_tokens=32, num_speculative_tokens=0)
    engine.add_request("stream", ids(3), SamplingParams(**ENDLESS))
    engine.step()
    engine.add_request("urgent", ids(31 * 10, 1), SamplingParams(**ENDLESS), priority=-1)
    steps = [[output.request_id for output in engine.step()] for _ in range(10)]
    assert steps == [["stream"]] * 9 + [["urgent", "stream"]]


@pytest.mark.parametrize("seed", range(6))
def test_taking_turns_changes_no_result(llm, seed):
    rng = random.Random(seed)
    limits = {"max_num_seqs": rng.choice([2, 7]), "max_num_batched_tokens": rng.choice([3, 40])}
    engine, requests, outputs = with_blocks(llm, rng.choice([9, 30]), **limits).llm_engine, {}, []
    for name in "abcdefgh":
        fields = {"n": rng.randint(1, 4), "use_beam_search": rng.random() < 0.3, "seed": 0, "logprobs": 1}
        requests[name] = ids(rng.randint(1, 70), rng.randrange(2)), fields
        engine.add_request(name, requests[name][0], SamplingParams(**fields), priority=rng.randrange(3))
        outputs += engine.step()
    final = {output.request_id: output for output in [*outputs, *drain(engine)]}
    for name, (prompt, fields) in requests.items():
        assert essence(final[name]) == essence(run(llm, prompt, **fields))


def test_what_prompts_share_is_built_once(llm, monkeypatch):
    built, build = [], BadWords.rule
    monkeypatch.setattr(BadWords, "rule", lambda self, words: built.append(words) or build(self, words))
    words, tokens = [f"word{number}" for number in range(1000)], list(range(2, 400))
    params = SamplingParams(max_tokens=1, bad_words=words, logit_bias=dict.fromkeys(tokens, 1), stop_token_ids=tokens)
    tracemalloc.start()
    llm.generate([[5]] * 1000, params, use_tqdm=False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(built) == 1
    assert peak < 15e6  # A copy of the params for each prompt would take 60 MB.


def test_reading_the_stats_disturbs_nothing(llm):
    seen, done = [], threading.Event()

    def read_stats(output_ids, logits):
        seen.append(llm.llm_engine.get_stats())
        return logits

    def keep_reading():
        while not done.wait(1e-4):
            llm.llm_engine.get_stats()

    (reader := threading.Thread(target=keep_reading)).start()
    try:
        output = run(llm, "The", seed=0, n=3, ignore_eos=True, logits_processors=[read_stats])
    finally:
        done.set()
        reader.join()
    assert essence(output) == essence(run(llm, "The", seed=0, n=3, ignore_eos=True))
    assert (len(seen), seen[-1].num_running_requests) == (3 * 16, 1)


def test_cumulative_output_costs_about_as_much_for_each_token_however_long_it_gets(llm, monkeypatch):
    calls, length = [], LogprobArrays.__len__
    monkeypatch.setattr(LogprobArrays, "__len__", lambda self: calls.append(None) or length(self))

    def visits_per_token(tokens):
        calls.clear()
        stream(llm, [5], RequestOutputKind.CUMULATIVE, max_tokens=tokens, ignore_eos=True, logprobs=1, seed=0)
        return len(calls) / tokens

    assert visits_per_token(500) < 2 * visits_per_token(50)
