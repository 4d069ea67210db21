"""Which tokens are scored, against Transformers' tokenizers and float64."""

import json
import math
import random

import numpy as np
import pytest
import transformers
from helpers import cli
from jobs import run_job, write_jsonl
from reference import Oracle
from tiny_models import BOS, EOS, PROSE, TOKENS, save_llama

from oddsmith import LLM


def score(llm, context, continuation):
    return llm.loglikelihood([(context, continuation)], use_tqdm=False)[0]


def pieces_of(oracle):
    """Each token as Transformers spells it. For ASCII text, a piece has a character for each byte."""
    pieces = oracle.tokenizer.convert_ids_to_tokens(list(range(TOKENS)))
    return [chr(int(piece[3:5], 16)).replace(" ", "▁") if piece.startswith("<0x") else piece for piece in pieces]


def brute_force(oracle, context, continuations):
    """The logprob of each whole text over that of the context's bytes, from the last token that all share."""
    pieces = pieces_of(oracle)
    texts = [oracle.tokenizer.encode(context + more) for more in ("", *continuations)]
    if len({ids[0] for ids in texts}) > 1:
        texts = [[BOS, *ids] for ids in texts]
    shared = max(n for n in range(len(texts[0]) + 1) if all(ids[:n] == texts[0][:n] for ids in texts))

    def logprob(ids):
        return oracle.token_logprobs(ids)[shared - 1 :].sum()

    remaining, mass = "".join(pieces[token] for token in texts[0][shared:]), 0
    for lead in {tuple(ids[:n]) for ids in texts for n in range(shared, len(ids))}:
        if rest := remaining[sum(len(pieces[token]) for token in lead[shared:]) :]:
            covering = [token for token, piece in enumerate(pieces) if piece.startswith(rest)]
            mass += np.exp(logprob(list(lead)) + oracle.logprobs(lead)[-1, covering]).sum()
    return [logprob(ids) - math.log(mass or 1) for ids in texts[1:]]


@pytest.mark.parametrize("model", ["tiny", "sentencepiece"])
def test_any_cut_of_a_text_scores_the_whole_continuation(model, request):
    folder = request.getfixturevalue(model)
    llm, oracle, rng = LLM(folder, max_logprobs=0), Oracle(folder), random.Random(0)
    prose, pairs = " ".join(PROSE.encode("ascii", "ignore").decode().split()), []
    for _ in range(60):
        start = rng.randrange(len(prose) - 40)
        cut = start + rng.randint(1, 20)
        pairs.append((prose[start:cut], prose[cut : cut + rng.randint(1, 12)]))
    inside_a_token = 0
    for (context, continuation), result in zip(pairs, llm.loglikelihood(pairs, use_tqdm=False), strict=True):
        spelled = [llm.get_tokenizer().token_bytes(token).decode() for token in result.token_ids]
        assert "".join(spelled).endswith(continuation)
        assert len("".join(spelled[1:])) < len(continuation)
        assert result.logprob == pytest.approx(brute_force(oracle, context, [continuation])[0], abs=1e-3)
        assert result.logprob == math.fsum(result.token_logprobs)
        assert result == score(llm, context, continuation)
        inside_a_token += "".join(spelled) != continuation
    assert inside_a_token > 15


def test_the_tokens_that_finish_a_word_share_all_its_probability(llm, oracle):
    context, pieces = oracle.tokenizer.encode("The cat"), pieces_of(oracle)
    covering = [token for token, piece in enumerate(pieces) if piece.startswith("Ġs")]
    weights = np.exp(oracle.logprobs(context)[-1, covering])
    for token, share in zip(covering, weights / weights.sum(), strict=True):
        if ending := pieces[token][2:]:
            result = score(llm, "The cat s", ending)
            assert (result.token_ids, math.exp(result.logprob)) == ([token], pytest.approx(share, rel=1e-3))
            assert result.is_greedy == (token == covering[weights.argmax()])


def test_every_front_door_scores_inside_a_token_alike(llm, server, tiny, tmp_path):
    expected, pair = score(llm, "The ca", "ts sat"), {"context": "The ca", "continuation": "ts sat"}
    assert llm.get_tokenizer().decode(expected.token_ids) == " cats sat"
    served = server.post("/v1/loglikelihood", requests=[pair, pair])["data"]
    assert [one["token_logprobs"] for one in served] == [expected.token_logprobs] * 2
    assert json.loads(cli("score", tiny, "ts sat", "--context", "The ca", "--json"))["logprob"] == expected.logprob
    (row,) = run_job(tiny, write_jsonl(tmp_path / "in.jsonl", [pair]), "score", {"logprobs": 0})
    assert [entry["logprob"] for entry in row["logprobs"]] == expected.token_logprobs
    assert [row["prompt_token_ids"][at] for at in row["scored_positions"]] == expected.token_ids


def classified(model, folder, context, labels):
    source = write_jsonl(folder / "in.jsonl", [{"context": context, "labels": labels}])
    return [one["logprob"] for one in run_job(model, source, "classify")[0]["label_scores"]]


def test_labels_are_scored_from_one_token(oracle, tiny, tmp_path):
    labels = ["s", "fish", " sat"]  # Only the first changes the context's last token.
    assert classified(tiny, tmp_path, "The cat", labels) == pytest.approx(
        brute_force(oracle, "The cat", labels), abs=1e-3
    )


def test_a_label_gets_what_no_longer_label_claims(oracle, tiny, tmp_path):
    labels = ["1", "10", "100", "12", "2"]
    one, ten, hundred, twelve, two = np.exp(brute_force(oracle, "Rating:", labels))
    assert np.exp(classified(tiny, tmp_path, "Rating:", labels)) == pytest.approx(
        [one - ten - twelve, ten - hundred, hundred, twelve, two], rel=1e-4
    )


def test_nested_labels_sum_to_the_shortest(llm, tiny, tmp_path):
    rng = random.Random(0)
    longer = ["1" + "".join(rng.choices("0123456789", k=rng.randint(1, 3))) for _ in range(60)]
    total = np.logaddexp.reduce(classified(tiny, tmp_path, "Rating:", ["1", *longer]))
    assert total == pytest.approx(score(llm, "Rating:", "1").logprob, abs=1e-9)


def test_special_tokens_and_spaces_are_added_once(sentencepiece):
    llm, theirs = LLM(sentencepiece), transformers.AutoTokenizer.from_pretrained(sentencepiece)
    chat = theirs.apply_chat_template([{"role": "user", "content": "Hello"}], tokenize=False) + "The"
    chat_ids, whole = (theirs.encode(text, add_special_tokens=False) for text in (chat, f"{chat} keeper"))
    assert whole.count(BOS) == 1
    assert score(llm, chat, " keeper") == score(llm, chat_ids, whole[len(chat_ids) :])
    assert score(llm, chat, [5]) == score(llm, chat_ids, [5])

    for context, continuation in [("The", " keeper"), ("The keeper,", "rose"), ("", "The")]:
        ids = theirs.encode(context)
        assert ids + score(llm, ids, continuation).token_ids == theirs.encode(context + continuation)


def test_a_tokenizer_without_a_bos_starts_from_eos(oracle, tmp_path):
    """As Qwen's, whose config.json has a bos_token_id all the same."""
    config = save_llama(tmp_path) / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"bos_token": None}))
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).bos_token_id is None
    llm, expected = LLM(tmp_path), oracle.token_logprobs([EOS, *oracle.tokenizer.encode("The cat")])
    for result in (llm.perplexity("The cat", use_tqdm=False)[0], score(llm, "", "The cat")):
        np.testing.assert_allclose(result.token_logprobs, expected, atol=1e-3)


@pytest.mark.real
def test_words_and_numbers_on_a_real_model(smol, tmp_path):
    result = score(smol, "The capital of Fra", "nce")
    assert smol.get_tokenizer().decode(result.token_ids) == " France"
    assert result.is_greedy
    assert -0.5 < result.logprob < 0
    one, ten = classified("HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path, "5, 6, 7, 8, 9, ", ["1", "10"])
    assert ten > one
