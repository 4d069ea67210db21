import math
import pickle
import tracemalloc

import numpy as np
import pytest
from helpers import essence, first, forcing, ids, run
from reference import filtered, log_softmax
from tiny_models import BOS, PROSE, TOKENS, VOCAB_SIZE, save_llama

from oddsmith import LLM, FlatLogprobs, InvalidRequestError, SamplingParams
from oddsmith.cli.terminal import print_logprobs
from oddsmith.data.positions import as_positions

PROMPT = ids(6)


@pytest.mark.parametrize("k", [0, 1, True, 5, 25, -1])
def test_positions_hold_the_actual_token_then_the_best(llm, oracle, k):
    output = run(llm, PROMPT, seed=0, temperature=3, max_tokens=5, logprobs=k, prompt_logprobs=k, entropy=True)
    completion, tokens = output.outputs[0], PROMPT + output.outputs[0].token_ids
    assert output.prompt_logprobs[0] is None
    positions, expected = [*output.prompt_logprobs[1:], *completion.logprobs], oracle.logprobs(tokens)[:-1]
    for position, token, row in zip(positions, tokens[1:], expected, strict=True):
        order = np.argsort(-row).tolist()
        assert position[token].rank == order.index(token) + 1
        assert list(position) == list(dict.fromkeys([token, *order[: VOCAB_SIZE if k == -1 else k]]))
        assert len(position) == len(list(position))
        for id, entry in position.items():
            assert (entry.logprob, entry.rank) == (pytest.approx(row[id], abs=1e-3), order.index(id) + 1)
        assert VOCAB_SIZE not in position
    assert completion.cumulative_logprob == sum(
        p[t].logprob for p, t in zip(completion.logprobs, tokens[6:], strict=True)
    )
    entropies = np.concatenate([output.prompt_logprobs.arrays.entropy[1:], completion.logprobs.arrays.entropy])
    np.testing.assert_allclose(entropies, -(np.exp(expected) * expected).sum(1), atol=1e-3)


def test_nothing_is_reported_unasked(llm):
    output = run(llm, PROMPT)
    assert (output.prompt_logprobs, output.outputs[0].logprobs, output.outputs[0].cumulative_logprob) == (None,) * 3


@pytest.mark.parametrize("mode", ["raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits"])
def test_modes(llm, tiny, oracle, mode):
    options = {"seed": 0, "max_tokens": 1, "temperature": 0.7, "top_k": 3, "logprobs": -1, "prompt_logprobs": -1}
    output = run(llm, PROMPT, logprobs_mode=mode, **options)
    assert essence(output) == essence(run(LLM(tiny, logprobs_mode=mode, max_logprobs=-1), PROMPT, **options))
    logits = oracle.logits(PROMPT)
    if mode.startswith("processed"):
        logits[-1, TOKENS:] = -np.inf
        logits[-1] = filtered(logits[-1], 0.7, top_k=3)
    actual = np.vstack([output.prompt_logprobs.arrays.full[1:], output.outputs[0].logprobs.arrays.full])
    np.testing.assert_allclose(actual, logits if mode.endswith("logits") else log_softmax(logits), atol=1e-3)


def test_arrays_are_the_same_numbers(llm):
    top, full = (run(llm, PROMPT, max_tokens=0, prompt_logprobs=k).prompt_logprobs for k in (4, -1))
    arrays = top.arrays
    assert (arrays.chosen.shape, arrays.top_ids.shape, full.arrays.full.shape) == ((6,), (6, 4), (6, VOCAB_SIZE))
    assert math.isnan(arrays.chosen[0])
    assert arrays.token_ids.tolist() == PROMPT
    for i in range(1, 6):
        assert arrays.chosen[i] == top[i][PROMPT[i]].logprob == full.arrays.full[i, PROMPT[i]]
        assert arrays.top_values[i].tolist() == [top[i][token].logprob for token in arrays.top_ids[i]]
        assert all(full[i][token] == entry for token, entry in top[i].items())
    assert len(repr(full)) < 400


def test_logprob_token_ids(llm):
    chosen = first(llm, PROMPT, seed=0, logprob_token_ids=[9, 4])
    full = first(llm, PROMPT, seed=0, logprobs=-1).logprobs.arrays.full
    assert [list(position) for position in chosen.logprobs] == [[token, 9, 4] for token in chosen.token_ids]
    np.testing.assert_array_equal(chosen.logprobs.arrays.top_values, full[:, [9, 4]])


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_requested_ids_have_true_ranks_in_prompts_too(tiny, oracle, backend):
    wanted = np.random.default_rng(0).choice(VOCAB_SIZE, 128, replace=False).tolist()
    output = run(LLM(tiny, backend=backend), PROMPT, seed=0, logprob_token_ids=wanted, prompt_logprobs=0)
    (completion,) = output.outputs
    rows = oracle.logprobs(PROMPT + completion.token_ids)[:-1]
    positions = [*output.prompt_logprobs[1:], *completion.logprobs]
    stored = as_positions(output.prompt_logprobs, -np.inf)[1:] + as_positions(completion.logprobs, -np.inf)
    for row, position, written in zip(rows, positions, stored, strict=True):
        ranks = [position[token].rank for token in wanted]
        assert ranks == [entry["rank"] for entry in written["top"]]
        for token, rank in zip(wanted, ranks, strict=True):  # Float32 can swap two that nearly tie.
            assert (row > row[token] + 1e-4).sum() < rank <= (row >= row[token] - 1e-4).sum()
        assert [position[token].logprob for token in wanted] == pytest.approx(row[wanted], abs=1e-3)
    with pytest.raises(InvalidRequestError, match="logprob_token_ids may have at most 128"):
        SamplingParams(logprob_token_ids=range(129))


def test_the_terminal_shows_every_requested_id(llm, capsys):
    wanted = [llm.get_tokenizer().encode(text)[0] for text in "#$"]
    print_logprobs(first(llm, PROMPT, temperature=0, max_tokens=1, logprob_token_ids=wanted).logprobs, 2)
    heading, row = capsys.readouterr().out.splitlines()
    assert heading.endswith("requested")
    assert row.split()[-4::2] == ["'#'", "'$'"]


def test_flat_logprobs(llm):
    flat, plain = (run(llm, PROMPT, prompt_logprobs=2, flat_logprobs=flag).prompt_logprobs for flag in (True, False))
    assert isinstance(flat, FlatLogprobs)
    assert list(flat) == list(plain)
    for position, start, end in zip(plain, flat.start_indices, flat.end_indices, strict=True):
        entries = list(zip(flat.token_ids, flat.logprobs, flat.ranks, flat.decoded_tokens, strict=True))[start:end]
        assert entries == [(token, *vars(entry).values()) for token, entry in (position or {}).items()]


def test_prompt_logprob_start(llm):
    late = run(llm, PROMPT, prompt_logprobs=1, prompt_logprob_start=2).prompt_logprobs
    assert list(late) == [None] * 3 + run(llm, PROMPT, prompt_logprobs=1).prompt_logprobs[3:]


def test_decoded_tokens(llm):
    tokens = llm.get_tokenizer().encode("a🦉")
    output = first(llm, "The", logprobs=0, logits_processors=[forcing(tokens)])
    decoded = [position[token].decoded_token for position, token in zip(output.logprobs, output.token_ids, strict=True)]
    assert decoded == ["a", "", "", "", "🦉", "</s>"]
    assert b"".join(map(llm.get_tokenizer().token_bytes, tokens)) == output.text.encode()
    silent = first(llm, "The", logprobs=0, detokenize=False)
    assert (silent.text, silent.logprobs[0][silent.token_ids[0]].decoded_token) == ("", None)


def test_tokens_that_decode_alike_stay_distinct(llm):
    (position,) = first(llm, "The", max_tokens=1, logprobs=VOCAB_SIZE).logprobs
    assert len(position) == VOCAB_SIZE > len({entry.decoded_token for entry in position.values()})


def test_results_pickle_without_the_tokenizer(llm):
    output = run(llm, PROMPT, logprobs=2, prompt_logprobs=1)
    data = pickle.dumps(output)
    assert pickle.loads(data) == output
    assert list(pickle.loads(data).outputs[0].logprobs) == list(output.outputs[0].logprobs)
    assert len(data) < 4000


def test_scoring_memory_does_not_grow_with_length_times_vocabulary(tmp_path, monkeypatch):
    llm = LLM(save_llama(tmp_path, vocab_size=50_000, max_position_embeddings=2048), max_num_batched_tokens=8000)
    decoder, slices = llm._engine.driver._core._runner._executor._network, []
    logits = decoder.logits
    # A copy is memory that tracemalloc can see.
    monkeypatch.setattr(decoder, "logits", lambda hidden: slices.append(len(hidden)) or logits(hidden).copy())
    tracemalloc.start()
    llm.generate(
        [ids(2000, seed) for seed in range(4)], SamplingParams(max_tokens=0, prompt_logprobs=1), use_tqdm=False
    )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sum(slices) == 4 * 1999
    assert peak < 60e6  # All the logits at once would be 1.6 GB.


@pytest.mark.parametrize(
    ("context", "continuation", "split"),
    [("The keeper", " rose at five", "The keeper"), ("The keeper\n", "rose", "The keeper\n"), ("", "The cat", "<s>")],
)
def test_loglikelihood(llm, oracle, context, continuation, split):
    (result,) = llm.loglikelihood([(context, continuation)], use_tqdm=False)
    tokens, start = oracle.tokenizer.encode((context or "<s>") + continuation), len(oracle.tokenizer.encode(split))
    assert (result.token_ids, result.is_greedy) == (tokens[start:], False)
    np.testing.assert_allclose(result.token_logprobs, oracle.token_logprobs(tokens)[start - 1 :], atol=1e-3)
    assert result.logprob == pytest.approx(sum(result.token_logprobs))


def test_loglikelihood_of_the_greedy_continuation(llm):
    greedy = first(llm, PROMPT, temperature=0, max_tokens=4, logprobs=0)
    result, empty = llm.loglikelihood([(PROMPT, greedy.token_ids), ("The", "")], use_tqdm=False)
    assert (result.is_greedy, result.token_logprobs) == (True, greedy.logprobs.arrays.chosen.tolist())
    assert (empty.logprob, empty.token_ids) == (0, [])
    with pytest.raises(InvalidRequestError, match="pairs"):
        llm.loglikelihood([("a", "b", "c")])


@pytest.mark.parametrize("stride", [None, 7])
def test_perplexity_of_a_text_longer_than_the_context(tiny, oracle, stride):
    short, long = LLM(tiny, max_model_len=32).perplexity(["The cat", PROSE[:200]], stride=stride, use_tqdm=False)
    assert short.perplexity == pytest.approx(math.exp(-oracle.token_logprobs([BOS, *short.token_ids]).mean()), rel=1e-3)
    tokens = [BOS, *oracle.tokenizer.encode(PROSE[:200])]
    expected = list(oracle.token_logprobs(tokens[:32]))
    while (done := len(expected) + 1) < len(tokens):
        end = min(len(tokens), done + (stride or 31))
        expected += list(oracle.token_logprobs(tokens[end - 32 : end])[done - end :])
    assert long.token_ids == tokens[1:]
    np.testing.assert_allclose(long.token_logprobs, expected, atol=1e-3)
