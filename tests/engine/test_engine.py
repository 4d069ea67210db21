import random
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.torch
from helpers import assert_joins_to, drain, essence, first, ids, run, stream

from oddsmith import LLM, EngineArgs, InvalidRequestError, LLMEngine, RequestOutputKind, SamplingParams, TokensPrompt
from oddsmith.models.decoder import Decoder

GREEDY = SamplingParams(temperature=0, ignore_eos=True)


@pytest.fixture
def work(monkeypatch):
    """Counts the rows that pass through the layers, and through the output layer."""
    counts = {"hidden_states": 0, "logits": 0}

    def counting(name, method):
        def count(self, rows, *others):
            counts[name] += len(rows.token_ids if name == "hidden_states" else rows)
            return method(self, rows, *others)

        return count

    for name in counts:
        monkeypatch.setattr(Decoder, name, counting(name, getattr(Decoder, name)))
    return counts


def test_prompt_forms(llm):
    tokens = llm.get_tokenizer().encode("The cat")
    expected = llm.generate("The cat", GREEDY)[0]
    assert (expected.prompt, expected.prompt_token_ids, expected.finished) == ("The cat", tokens, True)
    forms = [{"prompt": "The cat"}, tokens, np.array(tokens), TokensPrompt(prompt_token_ids=tokens)]
    for prompts in [*forms, forms, iter(forms), np.array([tokens]), np.array(["The cat"])]:
        assert {output.outputs[0].text for output in llm.generate(prompts, GREEDY)} == {expected.outputs[0].text}
    assert llm.generate([], GREEDY) == []


def test_the_engine_loop(tiny):
    engine = LLMEngine.from_engine_args(EngineArgs(tiny))
    assert engine.step() == []
    for name in "ab":
        engine.add_request(name, name, GREEDY)
    with pytest.raises(InvalidRequestError, match="'a' is in use"):
        engine.add_request("a", "again", GREEDY)
    assert [output.request_id for output in engine.step()] == ["a", "b"]
    engine.add_request("late", "c", GREEDY)
    engine.abort_request(["a", "unknown"])
    assert [(output.request_id, len(output.outputs[0].token_ids)) for output in engine.step()] == [
        ("b", 2),
        ("late", 1),
    ]
    assert [output.request_id for output in drain(engine) if output.finished] == ["b", "late"]
    assert engine.get_stats().num_held_blocks == 0


def test_priority(tiny):
    engine = LLMEngine(tiny, max_num_seqs=1)
    for name, priority in [("c", 5), ("a", -1), ("b", 0)]:
        engine.add_request(name, name, GREEDY, priority=priority)
    assert [output.request_id for output in drain(engine) if output.finished] == ["a", "b", "c"]


@pytest.mark.parametrize("options", [{}, {"n": 3}, {"n": 2, "best_of": 4}, {"n": 3, "use_beam_search": True}])
@pytest.mark.parametrize("seed", range(4))
def test_output_kinds_agree(llm, options, seed):
    options = {"seed": seed, "logprobs": 2, "prompt_logprobs": 1, "stop": ["e t", "in"], "max_tokens": 40, **options}
    (final,) = stream(llm, ids(9, seed), RequestOutputKind.FINAL_ONLY, **options)
    assert_joins_to(stream(llm, ids(9, seed), **options), final)
    growing = stream(llm, ids(9, seed), RequestOutputKind.CUMULATIVE, **options)
    assert essence(growing[-1]) == essence(final)
    assert all(final.outputs[c.index].text.startswith(c.text) for output in growing for c in output.outputs)


def test_best_of_returns_the_best_samples_at_the_end(llm):
    samples = run(llm, "The", n=6, seed=1, logprobs=0).outputs
    best = sorted(samples, key=lambda sample: -sample.cumulative_logprob)[:2]
    for extra in ({}, {"logprobs": 1, "logprobs_mode": "processed_logits"}):
        (output,) = stream(llm, "The", n=2, best_of=6, seed=1, **extra)
        assert [(c.index, c.token_ids, c.cumulative_logprob) for c in output.outputs] == [
            (i, c.token_ids, c.cumulative_logprob) for i, c in enumerate(best)
        ]


def test_prefix_cache(tiny, work):
    llm, prompt = LLM(tiny), ids(33)
    cold, again = (run(llm, prompt, prompt_logprobs=1, max_tokens=0) for _ in range(2))
    assert (cold.num_cached_tokens, again.num_cached_tokens, len(again.prompt_logprobs)) == (0, 33, 33)
    assert essence(again) == essence(cold)
    assert work == {"hidden_states": 33, "logits": 32}
    run(llm, prompt, prompt_logprobs=5, max_tokens=0)
    assert work == {"hidden_states": 33, "logits": 64}
    assert run(llm, [*prompt[:21], 1, 1]).num_cached_tokens == 21
    assert run(llm, prompt, skip_reading_prefix_cache=True).num_cached_tokens == 0
    salted = [run(llm, {"prompt_token_ids": prompt, "cache_salt": salt}).num_cached_tokens for salt in "aab"]
    assert salted == [0, 33, 0]
    assert llm.reset_prefix_cache()
    assert run(llm, prompt).num_cached_tokens == 0


def test_requests_that_arrive_together_compute_their_shared_prefix_once(tiny, work):
    LLM(tiny).loglikelihood([(ids(100), [token, 9, 9]) for token in range(2, 6)], use_tqdm=False)
    assert work == {"hidden_states": 100 + 4 * 3, "logits": 4 * 3}


@pytest.mark.parametrize("caching", [True, False])
def test_samples_share_their_prompt(tiny, work, caching):
    llm = LLM(tiny, enable_prefix_caching=caching)
    run(llm, ids(100), n=8, max_tokens=3, ignore_eos=True)
    assert work["hidden_states"] == 100 + 8 * 2
    assert run(llm, ids(100)).num_cached_tokens == (100 if caching else 0)


def test_a_large_n_runs_in_waves(llm, tiny):
    assert essence(run(LLM(tiny, max_num_seqs=4), "The", n=50, seed=0)) == essence(run(llm, "The", n=50, seed=0))


def interrupting_after(lines):
    """A tracer that stands in for Ctrl-C at a given line of the engine."""

    def trace(frame, event, argument):
        nonlocal lines
        if "oddsmith/engine" not in frame.f_code.co_filename and "oddsmith/decoding" not in frame.f_code.co_filename:
            return None
        lines -= event == "line"
        if lines == 0 and event == "line":
            raise KeyboardInterrupt
        return trace

    return trace


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_at_any_line_leaves_the_llm_working(llm, tiny):
    prompts = [ids(20), ids(30), ids(5, 1)]
    params = [SamplingParams(seed=0, n=2, prompt_logprobs=1, max_tokens=4, use_beam_search=i == 2) for i in range(3)]
    expected = list(map(essence, llm.generate(prompts, params, use_tqdm=False)))
    victim, interrupted = LLM(tiny, max_num_batched_tokens=16), 0
    for lines in random.Random(0).sample(range(1, 5000), 150):
        victim.reset_prefix_cache()
        sys.settrace(interrupting_after(lines))
        try:
            victim.generate(prompts, params, use_tqdm=False)
        except KeyboardInterrupt:
            interrupted += 1
        finally:
            sys.settrace(None)
        assert not victim.llm_engine.has_unfinished_requests()
        assert list(map(essence, victim.generate(prompts, params, use_tqdm=False))) == expected
        assert victim.llm_engine.get_stats().num_held_blocks == 0
    assert interrupted > 100


def test_a_stream_goes_on_after_ctrl_c_with_nothing_lost_or_repeated(llm):
    calls = iter(range(1000))

    def interrupt_once(output_ids, logits):
        if next(calls) == 9:
            raise KeyboardInterrupt
        return logits

    options, engine, deltas = {"n": 2, "seed": 0, "logprobs": 1, "prompt_logprobs": 0}, llm.llm_engine, []
    params = SamplingParams(logits_processors=[interrupt_once], output_kind=RequestOutputKind.DELTA, **options)
    engine.add_request("a", ids(5), params)
    with pytest.raises(KeyboardInterrupt):
        deltas.extend(output for _ in range(20) for output in engine.step())
    assert deltas
    assert_joins_to(deltas + drain(engine), run(llm, ids(5), **options))


def test_threads_can_share_an_llm(llm):
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda seed: first(llm, ids(9, seed), seed=seed), range(12)))
    assert outputs == [first(llm, ids(9, seed), seed=seed) for seed in range(12)]


def test_nan_in_the_model_fails_only_the_requests_that_meet_it(llm, tiny, tmp_path):
    file = shutil.copytree(tiny, tmp_path / "model") / "model.safetensors"
    tensors = safetensors.torch.load(file.read_bytes())
    tensors["model.embed_tokens.weight"][0] = float("nan")
    safetensors.torch.save_file(tensors, file)
    kinds = [{}, {"temperature": 0}, {"use_beam_search": True, "n": 2}, {"max_tokens": 0, "prompt_logprobs": 1}]
    params = [*(SamplingParams(**kind) for kind in kinds), GREEDY]
    *failed, healthy = LLM(file.parent).generate([[5, 6, 0, 7]] * 4 + [[5, 6, 8]], params, use_tqdm=False)
    assert {(output.outputs[0].finish_reason, output.error) for output in failed} == {
        ("error", "The logits hold NaN or infinity.")
    }
    assert essence(healthy) == essence(llm.generate([[5, 6, 8]], GREEDY, use_tqdm=False)[0])
