"""Token healing, against a search of the whole vocabulary at every step."""

import random
import re

import numpy as np
import pytest
from helpers import assert_joins_to, first, run, stream
from jobs import ERROR, run_job, write_jsonl
from reference import Oracle, log_softmax
from tiny_models import BOS, EOS, PROSE, TOKENS

from oddsmith import LLM, BeamSearchParams, InvalidRequestError, SamplingParams

WORDS = " ".join(PROSE.encode("ascii", "ignore").decode().split())


def cut_prompts(count):
    starts = random.Random(0).sample(range(len(WORDS) - 30), count)
    return [WORDS[start : start + 1 + start % 25] for start in starts]


def pieces_of(llm):
    return [b"", b"", *map(llm.get_tokenizer().token_bytes, range(2, TOKENS))]


def backed_up(pieces, ids):
    for kept in range(max(0, len(ids) - 8), len(ids)):
        ending = b"".join(pieces[token] for token in ids[kept:])
        if all(pieces[token] for token in ids[kept:]) and any(p.startswith(ending) and p != ending for p in pieces):
            return ids[:kept] or [BOS], ids[kept:]
    return ids, []


def allowed_next(pieces, removed, generated, fits=lambda text: True):
    held, written = (b"".join(pieces[token] for token in ids) for ids in (removed, generated))
    if len(written) >= len(held):
        return list(range(TOKENS))
    texts = {token: written + piece for token, piece in enumerate(pieces)}
    covering = {token for token, text in texts.items() if text.startswith(held) and fits(text[len(held) :])}
    return sorted({removed[len(generated)], *covering})


@pytest.mark.parametrize("model", ["tiny", "sentencepiece"])
def test_same_as_brute_force(model, request):
    folder = request.getfixturevalue(model)
    llm, oracle = LLM(folder, max_logprobs=-1), Oracle(folder)
    pieces, prompts = pieces_of(llm), cut_prompts(40)
    params = SamplingParams(
        token_healing=True, seed=0, max_tokens=5, ignore_eos=True, logprobs=-1, logprobs_mode="processed_logprobs"
    )
    lengths = set()
    for prompt, output in zip(prompts, llm.generate(prompts, params, use_tqdm=False), strict=True):
        kept, removed = backed_up(pieces, oracle.tokenizer.encode(prompt))
        assert (output.prompt_token_ids, output.healed_token_ids) == (kept, removed)
        (completion,) = output.outputs
        logits = oracle.logits(kept + completion.token_ids)[len(kept) - 1 :]
        for step, row in enumerate(completion.logprobs.arrays.full):
            allowed = allowed_next(pieces, removed, completion.token_ids[:step])
            assert np.flatnonzero(np.isfinite(row)).tolist() == allowed
            np.testing.assert_allclose(row[allowed], log_softmax(logits[step, allowed]), atol=1e-3)
        whole = b"".join(pieces[token] for token in kept + completion.token_ids).decode(errors="replace")
        assert whole.lstrip() == (prompt + completion.text).lstrip()
        lengths.add(len(removed))
    assert lengths >= {0, 1, 2}


@pytest.mark.parametrize("prompt", ["The ", "The c", "I saw th"])
def test_a_grammar_begins_where_the_prompt_ends(llm, prompt):
    fields = {"token_healing": True, "structured_outputs": {"regex": "[a-h][a-t]{1,3}[.]"}}
    output = run(llm, prompt, n=12, seed=0, logprobs=-1, logprobs_mode="processed_logprobs", **fields)
    assert all(re.fullmatch("[a-h][a-t]{1,3}[.]", sample.text) for sample in output.outputs)
    begins = re.compile(rb"([a-h]([a-t]{1,3}[.]?)?)?").fullmatch
    allowed = allowed_next(pieces_of(llm), output.healed_token_ids, [], begins)
    assert len(allowed) > 1
    assert np.flatnonzero(np.isfinite(output.outputs[0].logprobs.arrays.full[0])).tolist() == allowed


def test_a_wide_beam_search_finds_the_best_healed_outputs(llm, oracle):
    output = run(
        llm, "The cat s", token_healing=True, use_beam_search=True, best_of=64, n=5, max_tokens=2, ignore_eos=True
    )
    kept, removed, totals = output.prompt_token_ids, output.healed_token_ids, {}
    for token in allowed_next(pieces_of(llm), removed, []):
        before, after = oracle.logprobs([*kept, token])[-2:]
        totals |= {
            (token, then): before[token] + after[then] for then in allowed_next(pieces_of(llm), removed, [token])
        }
    assert [tuple(beam.token_ids) for beam in output.outputs] == sorted(totals, key=totals.get, reverse=True)[:5]


def test_beams_give_every_choice(llm):
    choices = ["cat", "cats sat", "the", "zebra"]
    params = BeamSearchParams(4, 12, structured_outputs={"choice": choices}, token_healing=True)
    (result,) = llm.beam_search("I saw ", params)
    assert sorted(beam.text for beam in result.sequences) == [f"I saw {choice}" for choice in choices]


def test_other_controls_leave_the_prompts_own_tokens_alone(llm):
    digits = llm.get_tokenizer().convert_tokens_to_ids(list("0123456789"))
    assert first(llm, "The cat", token_healing=True, allowed_token_ids=digits).text.isdigit()
    assert not run(llm, "a cat, a cat", token_healing=True, bad_words=["cat", "cats"], no_repeat_ngram_size=1).error
    assert first(llm, "The cat", token_healing=True, stop="cat", seed=0).text
    cat = llm.get_tokenizer().encode(" cat")
    assert run(llm, "The cat", token_healing=True, stop_token_ids=cat).healed_token_ids == []
    assert run(llm, [5, EOS], token_healing=True).healed_token_ids == []
    with pytest.raises(InvalidRequestError, match="token_healing needs max_tokens"):
        SamplingParams(token_healing=True, max_tokens=0)


@pytest.mark.parametrize("search", [{"n": 2}, {"n": 2, "use_beam_search": True}])
def test_a_stream_joins_to_the_whole(llm, search):
    fields = {"token_healing": True, "seed": 0, "logprobs": 1, "stop": "e t", **search}
    for prompt in cut_prompts(5):
        assert_joins_to(stream(llm, prompt, **fields), run(llm, prompt, **fields))


def test_over_http_and_in_jobs(llm, server, tiny, tmp_path):
    fields = {"token_healing": True, "temperature": 0, "max_tokens": 4, "structured_outputs": {"regex": "[a-z ]+"}}
    expected, ids = first(llm, "The ca", logprobs=0, **fields), llm.get_tokenizer().encode("The ca")
    (choice,) = server.post("/v1/completions", prompt="The ca", logprobs=0, **fields)["choices"]
    assert choice["text"] == expected.text
    assert choice["text"][choice["logprobs"]["text_offset"][-1] :] == choice["logprobs"]["tokens"][-1]
    assert (
        server.post("/v1/completions", prompt=ids, echo=True, **fields)["choices"][0]["text"]
        == "The ca" + expected.text
    )

    run_job(tiny, write_jsonl(tmp_path / "in.jsonl", [{"prompt": "The ca"}]), sampling=fields)
    (row,) = run_job(tiny, tmp_path / "out.parquet", "score", target=tmp_path / "scored.parquet")
    assert (row["generated_text"], row[ERROR]) == (expected.text, "")
    assert row["cumulative_logprob"] == pytest.approx(expected.cumulative_logprob, abs=1e-9)


@pytest.mark.real
@pytest.mark.parametrize(
    ("prompt", "start"),
    [("The capital of France is Par", "is"), ("The capital of France is ", "Paris"), ("def f(x):\n    ", "return")],
)
def test_on_a_real_model(smol, prompt, start):
    assert first(smol, prompt, token_healing=True, temperature=0, max_tokens=3).text.startswith(start)
    assert not first(smol, prompt, temperature=0, max_tokens=3).text.startswith(start)
