import copy
import pickle
import random
import re

import numpy as np
import pytest
from helpers import drain, essence, first, ids, run, stream, with_blocks
from reference import Oracle
from tiny_models import EOS, PROSE, TOKENS, save_llama

from oddsmith import LLM, BeamSearchParams, InvalidRequestError, SamplingParams, StructuredOutputsParams


def search(llm, prompt, width, **params):
    return run(llm, prompt, use_beam_search=True, **{"best_of": width, "n": width, **params}).outputs


def plain_search(llm, prompt, width, steps, penalty, stop_ids, stop=None, bias=None, early=False):
    """The rule as the docs state it, with no shortcut. Returns (tokens, score), best first."""
    live, finished = [([], 0.0)], []
    for _ in range(steps):
        candidates = []
        for parent, (tokens, total) in enumerate(live):
            gains = (
                first(llm, prompt + tokens, max_tokens=1, logprobs=-1).logprobs.arrays.full[0, :TOKENS].astype(float)
            )
            for token, amount in (bias or {}).items():
                gains[token] += amount
            best = np.argsort(-gains, kind="stable")[: 2 * width].tolist()
            candidates += [(-(total + gains[token]), parent, token, [*tokens, token]) for token in best]
        live = []
        for loss, _, token, tokens in sorted(candidates):
            if token in stop_ids:
                finished.append((tokens, -loss))
            elif len(live) < width:
                (finished if stop and stop in llm.get_tokenizer().decode(tokens) else live).append((tokens, -loss))
        if early and len(finished) >= width:
            live = []
    scored = [(tokens, total / len(tokens) ** penalty) for tokens, total in finished + live]
    return sorted(scored, key=lambda pair: -pair[1])[:width]


def assert_same(beams, expected):
    assert [beam.token_ids for beam in beams] == [tokens for tokens, _ in expected]
    assert [beam.score for beam in beams] == pytest.approx([score for _, score in expected], rel=1e-5, abs=1e-5)


@pytest.mark.parametrize("width", [2, 5, 12])
def test_same_as_transformers(tmp_path, width):
    folder = save_llama(tmp_path, vocab_size=TOKENS)
    expected = Oracle(folder).generate(ids(9), num_beams=width, num_return_sequences=width, max_new_tokens=20)
    assert [beam.token_ids for beam in search(LLM(folder), ids(9), width, ignore_eos=True, max_tokens=20)] == expected


@pytest.mark.real
def test_same_as_transformers_on_a_real_model(smol):
    prompt = smol.get_tokenizer().encode("The keeper of the lighthouse")
    oracle = Oracle("HuggingFaceTB/SmolLM2-135M-Instruct")
    expected = oracle.generate(prompt, num_beams=4, num_return_sequences=4, max_new_tokens=12)
    assert [beam.token_ids for beam in search(smol, prompt, 4, ignore_eos=True, max_tokens=12)] == expected


def test_width_one_is_greedy(llm):
    (beam,) = search(llm, ids(9), 1, ignore_eos=True)
    assert beam.token_ids == first(llm, ids(9), temperature=0, ignore_eos=True).token_ids


@pytest.mark.parametrize("penalty", [-1, 0, 0.6, 1, 2])
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "ending",
    [{"stop_token_ids": list(range(2, 30))}, {"logit_bias": {EOS: 4.0}}, {"stop": "e"}],
    ids=["stop ids", "EOS", "stop string"],
)
def test_same_as_the_plain_search(llm, penalty, seed, ending):
    prompt, stop_ids = ids(100, seed), [EOS, *ending.get("stop_token_ids", [])]
    for early in (False, True):
        beams = search(llm, prompt, 4, max_tokens=12, length_penalty=penalty, early_stopping=early, **ending)
        assert_same(
            beams,
            plain_search(llm, prompt, 4, 12, penalty, stop_ids, ending.get("stop"), ending.get("logit_bias"), early),
        )


def test_search_ends_once_no_beam_can_win(llm):
    def steps(**options):
        params = SamplingParams(use_beam_search=True, n=3, max_tokens=100, length_penalty=0, stop="e", **options)
        llm.llm_engine.add_request("a", ids(9), params)
        count, outputs = 0, []
        while llm.llm_engine.has_unfinished_requests():
            count, outputs = count + 1, llm.llm_engine.step()
        return count, outputs[0].outputs

    (short, result), (full, same) = steps(), steps(logits_processors=[lambda ids, logits: logits])
    assert short < 20 < full
    assert result == same


def test_each_beam_has_its_own_raw_logprobs_and_ending(llm):
    beams = search(llm, ids(9), 6, logprobs=3, stop="e", stop_token_ids=[40], repetition_penalty=1.3, max_tokens=6)
    assert len({tuple(beam.token_ids) for beam in beams}) == 6
    for beam in beams:
        assert beam.logprobs == run(llm, ids(9) + beam.token_ids, prompt_logprobs=3).prompt_logprobs[9:]
        assert beam.cumulative_logprob == sum(beam.logprobs.arrays.chosen.tolist())
        whole = llm.get_tokenizer().decode(beam.token_ids, skip_special_tokens=True)
        assert (beam.text, beam.stop_reason) == (whole.split("e")[0], "e" if "e" in whole else None)


def test_sampling_settings_play_no_part(llm):
    noisy = search(llm, ids(9), 3, temperature=0.2, top_k=1, top_p=0.1, min_p=0.9)
    assert noisy == search(llm, ids(9), 3, temperature=0)
    assert search(llm, ids(9), 3, n=1) == noisy[:1]


@pytest.mark.parametrize("given", [{}, {"length_penalty": 1.0}])
def test_choices_rank_as_brute_force_does(llm, oracle, given):
    import llguidance

    choices, tokenizer = [" the cat", " the", " she", "and"], llm.get_tokenizer()
    trie = llguidance.LLTokenizer(tokenizer.to_json(), eos_token=EOS)
    likeliest = {}

    def walk(matcher, tokens):
        for token in np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8)).tolist():
            if token == EOS:
                total, text = oracle.token_logprobs([9, *tokens, EOS]).sum(), tokenizer.decode(tokens)
                likeliest[text] = max(likeliest.get(text, (-np.inf,)), (total, [*tokens, EOS]))
            else:
                branch = matcher.deep_copy()
                branch.consume_token(token)
                walk(branch, [*tokens, token])

    walk(llguidance.LLMatcher(trie, llguidance.grammar_from("choice", choices)), [])
    beams = search(llm, [9], 64, structured_outputs=StructuredOutputsParams(choice=choices), **given)
    assert sorted(beam.text for beam in beams) == sorted(choices)
    scored = [(tokens, total / len(tokens) if given else total) for total, tokens in likeliest.values()]
    assert_same(beams, sorted(scored, key=lambda pair: -pair[1]))


@pytest.mark.parametrize("seed", range(12))
def test_n_texts_return_if_n_exist_and_none_is_spelled_worse_than_usual(llm, oracle, seed):
    rng = random.Random(seed)
    words = [f" {word}" for word in rng.sample(sorted(set(re.findall("[a-z]+", PROSE))), rng.randint(2, 5))]
    words.append(words[0] + words[1])
    for constraint in ({"regex": "|".join(words)}, {"choice": words}):
        for n in (2, len(words) + 1, len(words)):
            beams = search(llm, ids(5, seed), n, max_tokens=40, structured_outputs=constraint)
            assert len({beam.text for beam in beams} & set(words)) == len(beams) == min(n, len(words))
    for beam in beams:
        usual = [*oracle.tokenizer.encode(beam.text), EOS]
        assert beam.score > oracle.token_logprobs(ids(5, seed) + usual)[4:].sum() - 1e-3
    totals = [beam.cumulative_logprob for beam in beams]
    assert totals == sorted(totals, reverse=True)


@pytest.mark.real
@pytest.mark.parametrize(
    ("prompt", "choices"),
    [
        ("The capital of France is", [" Paris", " Rome", " London"]),
        ("Is the sky green? Answer:", [" no", " yes", " unanswerable"]),
    ],
)
def test_choices_on_a_real_model(smol, prompt, choices):
    encode, eos = smol.get_tokenizer().encode, smol.get_tokenizer().eos_token_id
    usual = smol.loglikelihood([(encode(prompt), [*encode(choice), eos]) for choice in choices])
    expected = sorted(((one.token_ids, sum(one.token_logprobs)) for one in usual), key=lambda pair: -pair[1])
    assert_same(search(smol, prompt, 3, structured_outputs={"choice": choices}), expected)
    assert_same(search(smol, prompt, 3, structured_outputs={"regex": "|".join(choices)}, length_penalty=0), expected)


def test_a_copy_remembers_whether_length_penalty_was_given(llm):
    choice = StructuredOutputsParams(choice=[" the cat"])
    for copied in (copy.deepcopy, lambda params: pickle.loads(pickle.dumps(params))):
        for given in ({}, {"length_penalty": 1}):
            params = copied(SamplingParams(use_beam_search=True, structured_outputs=choice, **given))
            wrapped = copied(BeamSearchParams(1, 16, structured_outputs=choice, **given))
            (beam,) = llm.generate("The", params, use_tqdm=False)[0].outputs
            assert beam.score == llm.beam_search("The", wrapped)[0].sequences[0].score
            assert beam.score == pytest.approx(beam.cumulative_logprob / (len(beam.token_ids) if given else 1))


def test_the_extra_beams_of_a_grammar_need_no_more_cache(llm):
    params = {"max_tokens": 12, "logprobs": 1, "structured_outputs": {"choice": [" the cat", " then", " she", " that"]}}
    cramped = with_blocks(llm, 4, max_num_seqs=2)
    assert search(cramped, ids(9), 3, **params) == search(llm, ids(9), 3, **params)


def test_beams_with_no_legal_token_are_dropped(llm):
    def only_after_five(output_ids, logits):
        return logits if output_ids[:1] in ([], [5]) else logits - np.inf

    beams = search(llm, [9], 4, allowed_token_ids=[5, 6], max_tokens=2, logits_processors=[only_after_five])
    assert sorted(beam.token_ids for beam in beams) == [[5, 5], [5, 6]]


def test_ties_go_by_parent_then_token(llm):
    # So large a logit swallows the log-sum-exp, and every candidate gains the same.
    beams = search(
        llm, [9], 3, max_tokens=2, ignore_eos=True, logits_processors=[lambda ids, x: np.full(len(x), -1e30)]
    )
    assert [beam.token_ids for beam in beams] == [[0, 0], [0, 1], [0, 2]]


def test_the_settled_prefix_streams_before_the_end(llm):
    deltas = stream(llm, ids(9), use_beam_search=True, n=2, best_of=3, max_tokens=60, ignore_eos=True)
    assert sum(len(piece.token_ids) for delta in deltas[:-1] for piece in delta.outputs if piece.index == 1) > 20


def test_preemption_and_abort_leak_nothing(llm):
    cramped = with_blocks(llm, 12, max_num_seqs=3, max_num_batched_tokens=7)
    prompts, params = (
        [ids(20, seed) for seed in range(3)],
        SamplingParams(use_beam_search=True, n=8, max_tokens=40, logprobs=1),
    )
    outputs = cramped.generate(prompts, params, use_tqdm=False)
    assert list(map(essence, outputs)) == list(map(essence, llm.generate(prompts, params, use_tqdm=False)))
    engine = cramped.llm_engine
    assert engine.get_stats().num_preemptions
    for steps in range(0, 90, 7):
        for name, prompt in zip("ab", prompts, strict=False):
            engine.add_request(name, prompt, params)
        for _ in range(steps):
            engine.step()
        engine.abort_request(["a", "b"])
        assert (drain(engine), engine.get_stats().num_held_blocks) == ([], 0)
    with pytest.raises(InvalidRequestError, match=r"width 12 needs at least 14 cache blocks.*kv_cache_memory_bytes"):
        search(cramped, ids(20), 12)


def test_cache_memory_follows_distinct_tokens(tiny):
    llm = LLM(tiny, max_num_seqs=8)
    assert len(search(llm, ids(320), 64, max_tokens=64, ignore_eos=True)) == 64
    assert llm.llm_engine.get_stats().num_touched_blocks < 20 + 2 * 64  # Unshared, it would be 64 * 24.


def test_the_vllm_wrapper(llm):
    prompts, params = ["The cat", {"prompt_token_ids": [7, 8]}], BeamSearchParams(beam_width=12, max_tokens=5)
    outputs = llm.beam_search(prompts, params)
    assert outputs == llm.beam_search(prompts, params, concurrency_limit=1)
    prompt = llm.get_tokenizer().encode("The cat")
    for sequence, beam in zip(outputs[0].sequences, search(llm, prompt, 12, max_tokens=5), strict=True):
        assert (sequence.tokens, sequence.text) == (prompt + beam.token_ids, "The cat" + beam.text)
        assert (sequence.cum_logprob, len(sequence.logprobs)) == (beam.cumulative_logprob, len(beam.token_ids))


@pytest.mark.parametrize(("limit", "length"), [({}, 256), ({"max_tokens": None}, 256), ({"max_tokens": 16}, 16)])
def test_chat_beam_search_defaults_to_256_tokens(llm, limit, length):
    params = SamplingParams(use_beam_search=True, best_of=2, ignore_eos=True, **limit)
    assert len(llm.chat([{"role": "user", "content": "Hi"}], params)[0].outputs[0].token_ids) == length
