"""Surprisals, against the formula of Pimentel and Meister on Transformers in float64."""

import itertools
import json
import math
import random
from dataclasses import asdict

import numpy as np
import pytest
from helpers import cli
from reference import Oracle
from tiny_models import BOS, PROSE

from oddsmith import LLM, InvalidRequestError

AWKWARD = ["Café naïve e\u0301 我喜欢猫 🦉👩‍👩‍👧 ok.", "  The\tcat,  too\r\n\nsat\u00a0down \n", "<s>The </s> cat"]


def surprisal(llm, text, **options):
    return llm.surprisal([text], use_tqdm=False, **options)[0]


def plain_words(oracle, text, corrected):
    """In bits: each word's surprisal, and the entropy before it. The words must be one space apart."""
    tokenizer = oracle.tokenizer
    ids = [tokenizer.bos_token_id, *tokenizer.encode(text, add_special_tokens=False)]
    spaced = [token for piece, token in tokenizer.get_vocab().items() if piece.startswith(("Ġ", "▁", "<0x20>"))]
    logprobs = oracle.logprobs(ids)
    ends = np.log(np.exp(logprobs[:, spaced]).sum(1)) * corrected
    starts = [0, *(at for at in range(1, len(ids) - 1) if ids[at + 1] in spaced)]
    rows = []
    for start, end in zip(starts, [*starts[1:], len(ids) - 1], strict=True):
        own = sum(logprobs[at, ids[at + 1]] for at in range(start, end))
        rows.append([own + ends[end] - (ends[start] if start else 0), np.exp(logprobs[start]) @ logprobs[start]])
    return -np.array(rows) / math.log(2)


def assert_same_as_plain(llm, oracle, texts):
    for corrected in (True, False):
        for text, words in zip(texts, llm.surprisal(texts, boundary_correction=corrected, use_tqdm=False), strict=True):
            assert [word.text for word in words] == text.split()
            actual = [[word.surprisal, word.entropy] for word in words]
            np.testing.assert_allclose(actual, plain_words(oracle, text, corrected), atol=1e-3, rtol=0)
            assert [word.logprob for word in words] == pytest.approx([-w.surprisal * math.log(2) for w in words])


@pytest.mark.parametrize("model", ["tiny", "sentencepiece"])
def test_words_and_offsets(model, request):
    folder, words = request.getfixturevalue(model), PROSE.split()
    llm = LLM(folder)
    assert_same_as_plain(llm, Oracle(folder), [" ".join(words[at : at + 7]) for at in range(0, 70, 7)] + AWKWARD[:1])
    for text in AWKWARD:
        own_text = text.removeprefix("<s>")
        by_word, by_token = surprisal(llm, text), surprisal(llm, text, unit="token")
        assert all(text[unit.start : unit.end] == unit.text for unit in by_word + by_token)
        assert [word.text for word in by_word] == own_text.split()
        assert "".join(token.text for token in by_token) == own_text
        assert [token.logprob for token in by_token] == llm.perplexity(text, use_tqdm=False)[0].token_logprobs


@pytest.mark.real
def test_gpt2():
    texts = ["The horse raced past the barn fell.", AWKWARD[0]]
    assert_same_as_plain(LLM("openai-community/gpt2"), Oracle("openai-community/gpt2"), texts)


def test_the_torch_backend_agrees(llm, tiny):
    theirs = surprisal(LLM(tiny, backend="torch"), AWKWARD[0])
    assert [word.surprisal for word in theirs] == pytest.approx(
        [w.surprisal for w in surprisal(llm, AWKWARD[0])], abs=1e-3
    )


def test_a_word_does_not_depend_on_the_next_and_a_line_break_ends_it_too(llm, oracle):
    assert surprisal(llm, "The cat") == surprisal(llm, "The cat sat")[:2] == surprisal(llm, "The cat ")
    at_space, broken = surprisal(llm, "The cat"), surprisal(llm, "The cat\nsat")
    joint = math.exp(oracle.token_logprobs([BOS, *oracle.tokenizer.encode("The cat\n")]).sum())
    so_far = [math.exp(sum(word.logprob for word in words[:2])) for words in (at_space, broken)]
    assert so_far[1] == pytest.approx(so_far[0] + joint, rel=1e-4, abs=0)


def test_regions_sum_their_words(llm):
    words = surprisal(llm, "The old man the boats.")
    expected = [words[0].logprob + words[1].logprob, words[2].logprob, words[3].logprob + words[4].logprob]
    for regions in (["The old", "man", "the boats."], ["The old ", "man", " the boats."]):
        found = surprisal(llm, regions)
        assert [region.text for region in found] == regions
        assert all("The old man the boats."[region.start : region.end] == region.text for region in found)
        assert [region.logprob for region in found] == pytest.approx(expected, abs=1e-9)


def test_a_token_that_two_regions_share_is_divided(llm, oracle):
    ids = [BOS, *oracle.tokenizer.encode("The cats")]
    assert oracle.tokenizer.decode(ids[-1:]) == " cats"
    logprobs, vocabulary = oracle.logprobs(ids)[-2], oracle.tokenizer.get_vocab()
    c, ca = (
        np.logaddexp.reduce([logprobs[t] for p, t in vocabulary.items() if p.startswith(s)]) for s in ("Ġc", "Ġca")
    )
    found = surprisal(llm, ["The c", "a", "ts"], separator="", boundary_correction=False)
    expected = [oracle.token_logprobs(ids[:-1]).sum() + c, ca - c, logprobs[ids[-1]] - ca]
    assert [region.logprob for region in found] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("stride", [None, 5])
def test_any_cuts_of_a_long_text_sum_to_its_logprob(tiny, stride):
    llm, rng = LLM(tiny, max_model_len=16), random.Random(0)
    for length in range(20, 110, 6):
        text = (" ".join(PROSE.split()[:12]) + " " + AWKWARD[0] * 2)[:length].strip()
        inner = [at for at in range(1, len(text)) if not text[at - 1].isspace()]
        cuts = [0, *sorted(rng.sample(inner, 8)), len(text)]
        regions = [text[start:end] for start, end in itertools.pairwise(cuts)]
        if not all(map(str.strip, regions)):
            continue
        (whole,) = llm.perplexity(text, stride=stride, use_tqdm=False)
        plain = surprisal(llm, regions, separator="", boundary_correction=False, stride=stride)
        assert sum(region.logprob for region in plain) == pytest.approx(whole.logprob, abs=1e-4)
        corrected = surprisal(llm, regions, separator="", stride=stride)
        by_word = surprisal(llm, text, stride=stride)
        assert sum(r.logprob for r in corrected) == pytest.approx(sum(word.logprob for word in by_word), abs=1e-4)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("", {}, "at least one token"),
        (" \n", {}, "has no words"),
        ([], {}, "at least one token"),
        (["The", " "], {}, "more than whitespace"),
        ([5, 6], {}, "text, or a list of regions"),
        ("\ud800", {}, "valid Unicode"),
        (["a</", "s>"], {"separator": ""}, "inside the token '</s>'"),
        ("The", {"unit": "letter"}, "one of word, token"),
        ("The", {"stride": 512}, "from 1 to 511"),
    ],
)
def test_refusals(llm, text, options, message):
    with pytest.raises(InvalidRequestError, match=message):
        surprisal(llm, text, **options)


def test_over_http(llm, server):
    texts = [AWKWARD[0], ["The c", "at"]]
    for options in ({}, {"unit": "token"}, {"boundary_correction": False, "separator": ""}):
        served = server.post("/v1/surprisal", texts=texts, **options)["data"]
        assert [one["units"] for one in served] == [list(map(asdict, surprisal(llm, t, **options))) for t in texts]
    assert server.post("/v1/surprisal", texts="The cat")["data"][0]["units"][1]["text"] == "cat"
    for texts in ([], [""], ["a"] * 5000, ["a " * 600_000], [[7]]):
        assert server.post("/v1/surprisal", 400, texts=texts)["error"]["param"] == "texts"


def test_score_and_inspect(llm, tiny, tmp_path):
    text, words = AWKWARD[0], surprisal(llm, AWKWARD[0])
    printed = json.loads(cli("score", tiny, text, "--words", "--json"))
    assert printed["words"] == list(map(asdict, words))
    assert ("".join(printed["tokens"]), len(printed["tokens"])) == (text, len(printed["token_ids"]))
    listed = cli("score", tiny, text, "--words", "--tokens")
    inspected = cli("inspect", tiny, text, "--words", "--html", tmp_path / "words.html")
    assert inspected.startswith(text)
    assert "我喜欢猫</span>" in (tmp_path / "words.html").read_text()
    assert f"{words[3].surprisal:.3f} bits    '我喜欢猫'" in listed
    assert "\ufffd" not in listed + inspected
