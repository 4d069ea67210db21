import functools
import re
from collections import Counter

import numpy as np
import pytest
from helpers import assert_joins_to, essence, ids, run, stream, with_blocks
from tiny_models import EOS, TOKENS

from oddsmith import BeamSearchParams, InvalidRequestError, SamplingParams


def diverse(width, groups, penalty, **fields):
    return {"use_beam_search": True, "n": width, "num_beam_groups": groups, "diversity_penalty": penalty, **fields}


def plain_search(logprobs, width, groups, penalty, steps, stop_ids, length_penalty):
    """Algorithm 1 of Vijayakumar et al., with Hamming diversity, run to the end. Returns (tokens, score)."""
    share = width // groups
    live, finished = [[((), 0.0)] for _ in range(groups)], [[] for _ in range(groups)]
    for _ in range(steps):
        taken = Counter()
        for group in range(groups):
            losses, candidates = penalty * np.array([taken[token] for token in range(TOKENS)]), []
            for tokens, total in live[group]:
                totals = total + logprobs(tokens)
                for token in np.argsort(losses - totals)[: 2 * share].tolist():
                    candidates.append((losses[token] - totals[token], (*tokens, token), totals[token]))
            ranked = [candidate[1:] for candidate in sorted(candidates)]
            finished[group] += [beam for beam in ranked if beam[0][-1] in stop_ids]
            live[group] = [beam for beam in ranked if beam[0][-1] not in stop_ids][:share]
            taken.update(tokens[-1] for tokens, _ in live[group])
    results = {}
    for ended, open_ in zip(finished, live, strict=True):
        scores = {tokens: total / len(tokens) ** length_penalty for tokens, total in ended + open_}
        new = sorted(scores.keys() - results.keys(), key=scores.get, reverse=True)
        results |= {tokens: scores[tokens] for tokens in new[:share]}
    return sorted(results.items(), key=lambda result: -result[1])


@pytest.mark.parametrize(("width", "groups", "penalty"), [(4, 4, 0.5), (6, 3, 1.0), (6, 2, 100.0), (4, 2, 0.05)])
@pytest.mark.parametrize(("stop_ids", "length_penalty"), [([], 1), (range(2, 40), 1), (range(2, 40), 0)])
def test_same_as_the_plain_search(llm, oracle, width, groups, penalty, stop_ids, length_penalty):
    prompt = ids(9, width)
    logprobs = functools.cache(lambda tokens: oracle.logprobs([*prompt, *tokens])[-1, :TOKENS])
    expected = plain_search(logprobs, width, groups, penalty, 7, {EOS, *stop_ids}, length_penalty)
    fields = diverse(width, groups, penalty, max_tokens=7, stop_token_ids=list(stop_ids), length_penalty=length_penalty)
    beams = run(llm, prompt, **fields).outputs
    assert [tuple(beam.token_ids) for beam in beams] == [tokens for tokens, _ in expected]
    assert [beam.score for beam in beams] == pytest.approx([score for _, score in expected], abs=1e-3)
    assert run(llm, prompt, **fields | {"n": 2, "best_of": width}).outputs == beams[:2]


@pytest.mark.parametrize("fields", [{}, {"stop": "e"}, {"structured_outputs": {"regex": "[a-z ]{3,9}"}}])
def test_one_group_is_ordinary_beam_search(llm, fields):
    ordinary = run(llm, ids(9), use_beam_search=True, n=4, logprobs=2, **fields)
    assert essence(run(llm, ids(9), **diverse(4, 1, 2.0, logprobs=2, **fields))) == essence(ordinary)


def test_the_first_group_is_an_ordinary_search_and_the_others_avoid_it(llm):
    (result,) = llm.beam_search([ids(9)], BeamSearchParams(6, 8, True, num_beam_groups=3, diversity_penalty=1e4))
    beams = [beam.tokens[9:] for beam in result.sequences]
    narrow = run(llm, ids(9), use_beam_search=True, n=2, max_tokens=8, ignore_eos=True).outputs
    assert all(beam.token_ids in beams for beam in narrow)
    assert all(len(set(tokens)) >= 3 for tokens in zip(*beams, strict=True))


def test_with_every_control_in_a_stream_and_under_preemption(llm, server):
    controls = {
        "structured_outputs": {"regex": "[a-z]{4,8}( [a-z]{2,8}){3,9}"},
        "bad_words": ["the"],
        "no_repeat_ngram_size": 2,
        "repetition_penalty": 1.2,
        "logit_bias": {EOS: 3.0},
        "min_tokens": 3,
        "token_healing": True,
    }
    fields = diverse(6, 3, 1.5, max_tokens=60, logprobs=1, **controls)
    whole = run(llm, "The ca", **fields)
    assert len({beam.text for beam in whole.outputs}) == 6
    assert all(re.fullmatch(controls["structured_outputs"]["regex"], beam.text) for beam in whole.outputs)
    assert_joins_to(stream(llm, "The ca", **fields), whole)
    assert essence(run(with_blocks(llm, 10, max_num_seqs=2), "The ca", **fields)) == essence(whole)
    served = server.post("/v1/completions", prompt="The ca", **fields)["choices"]
    assert [(one["text"], one["score"]) for one in served] == [(beam.text, beam.score) for beam in whole.outputs]


def test_groups_give_distinct_choices_however_small_the_penalty(llm):
    choices = [" the cat", " the", " she", "and"]
    beams = run(llm, ids(9), **diverse(4, 4, 1e-6, structured_outputs={"choice": choices})).outputs
    assert sorted(beam.text for beam in beams) == sorted(choices)


def test_early_stopping_ends_each_group_by_itself(llm):
    beams = run(llm, ids(9), **diverse(4, 2, 50.0, stop="e", early_stopping=True, max_tokens=50)).outputs
    assert [beam.stop_reason for beam in beams] == ["e"] * 4


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (diverse(5, 2, 1.0), "must divide the beam width, 5"),
        (diverse(4, 2, 0.0), "need a diversity_penalty"),
        (diverse(4, None, 1.0), "needs num_beam_groups"),
        (diverse(4, 2, -1.0), "at least 0"),
        ({"n": 4, "num_beam_groups": 2, "diversity_penalty": 1.0}, "needs use_beam_search"),
    ],
)
def test_refusals(fields, message):
    with pytest.raises(InvalidRequestError, match=message):
        SamplingParams(**fields)
