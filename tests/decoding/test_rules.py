"""Each control against its own definition, read off the processed logits."""

import random
import re
from collections import Counter

import numpy as np
import pytest
import torch
import transformers
from helpers import first, forcing, ids, run
from reference import filtered, log_softmax
from tiny_models import EOS, TOKENS, VOCAB_SIZE

from oddsmith import InvalidRequestError

PROMPT = [7, 8, 9, 7, 8, 10, 7]


def by_transformers(processor):
    return lambda logits, output: processor(torch.tensor([PROMPT + output]), torch.tensor(logits[None]))[0].numpy()


def counts(tokens):
    return np.bincount(tokens, minlength=VOCAB_SIZE) if tokens else np.zeros(VOCAB_SIZE)


# In the order in which they apply.
RULES = [
    ({"allowed_token_ids": list(range(14))}, lambda x, output: np.where(np.arange(VOCAB_SIZE) < 14, x, -np.inf)),
    ({"logit_bias": {8: 6, 9: -2}}, lambda x, output: x + 6 * counts([8]) - 2 * counts([9])),
    (
        {"min_tokens": 9, "stop_token_ids": [3]},
        lambda x, output: np.where(counts([EOS, 3]) * (len(output) < 9), -np.inf, x),
    ),
    ({"repetition_penalty": 1.7}, by_transformers(transformers.RepetitionPenaltyLogitsProcessor(1.7))),
    ({"frequency_penalty": -0.5}, lambda x, output: x + 0.5 * counts(output)),
    ({"presence_penalty": 1.5}, lambda x, output: x - 1.5 * (counts(output) > 0)),
    ({"no_repeat_ngram_size": 3}, by_transformers(transformers.NoRepeatNGramLogitsProcessor(3))),
    ({"temperature": 1.4}, lambda x, output: x / 1.4),
    ({"min_p": 0.02}, by_transformers(transformers.MinPLogitsWarper(0.02))),
    ({"top_k": 6}, by_transformers(transformers.TopKLogitsWarper(6))),
    ({"top_p": 0.9}, by_transformers(transformers.TopPLogitsWarper(0.9))),
]
SHORT_NGRAMS = [
    ({"no_repeat_ngram_size": n}, by_transformers(transformers.NoRepeatNGramLogitsProcessor(n))) for n in (1, 2, 9)
]


@pytest.mark.parametrize(
    "rules", [*([rule] for rule in RULES + SHORT_NGRAMS), RULES], ids=lambda rules: str(rules[0][0])[:30]
)
def test_rules_match_their_references(llm, oracle, rules):
    options = {name: value for params, _ in rules for name, value in params.items()}
    output = first(llm, PROMPT, seed=0, max_tokens=20, logprobs=-1, logprobs_mode="processed_logits", **options)
    assert len(output.token_ids) >= 9
    for step, logits in enumerate(oracle.logits(PROMPT + output.token_ids[:-1])[len(PROMPT) - 1 :]):
        logits[TOKENS:] = -np.inf
        for _, rule in rules:
            logits = rule(logits, output.token_ids[:step])
        np.testing.assert_allclose(output.logprobs.arrays.full[step], logits, atol=1e-3)


@pytest.mark.parametrize("filters", [{}, {"temperature": 1.5, "top_k": 30, "top_p": 0.9, "min_p": 0.01}])
def test_frequencies_match_the_processed_distribution(llm, oracle, filters):
    draws = 8000
    samples = run(llm, PROMPT, n=draws, max_tokens=1, seed=0, **filters).outputs
    seen = counts([sample.token_ids[0] for sample in samples])
    expected = draws * np.exp(log_softmax(filtered(oracle.logits(PROMPT)[-1, :TOKENS], **filters)))
    assert seen[:TOKENS][expected > 0].sum() == draws
    common = expected >= 5
    chi_squared, degrees = ((seen[:TOKENS] - expected)[common] ** 2 / expected[common]).sum(), common.sum()
    assert degrees > 10
    assert abs(chi_squared - degrees) < 3.5 * np.sqrt(2 * degrees)


def test_draws_are_independent_along_a_sequence(llm):
    samples = run(llm, [5], n=8, seed=0, max_tokens=500, temperature=1e30, allowed_token_ids=[2, 3]).outputs
    pairs = Counter(pair for s in samples for pair in zip(s.token_ids[::2], s.token_ids[1::2], strict=True))
    assert sum((count - 500) ** 2 / 500 for count in pairs.values()) < 16.3  # Chi-squared with 3 degrees, p = 0.001.


def test_ids_that_the_tokenizer_lacks_are_never_sampled(llm):
    samples = run(llm, "The", n=20, max_tokens=30, temperature=100, logit_bias={VOCAB_SIZE - 1: 1e4}).outputs
    assert max(token for sample in samples for token in sample.token_ids) < TOKENS


def test_a_mask_that_runs_out_later_is_an_error(llm):
    output = run(llm, [9], allowed_token_ids=[5, 6], no_repeat_ngram_size=1, logprobs=0)
    (completion,) = output.outputs
    assert (sorted(completion.token_ids), len(completion.logprobs), completion.finish_reason) == ([5, 6], 2, "error")
    assert output.error == completion.stop_reason == "The request's controls leave no token to choose."


def test_bad_words_with_nothing_else_allowed(llm):
    (cat,) = llm.get_tokenizer().encode(" cat")
    with pytest.raises(InvalidRequestError, match="allowed_token_ids and bad_words"):
        run(llm, "The", allowed_token_ids=[cat], bad_words=["cat"])


@pytest.mark.parametrize(
    ("word", "pieces", "possible"),
    [
        ("cat", [" cat"], False),
        ("cat", ["c", "a", "t"], False),
        ("cat", ["(", "c", "at"], False),
        ("cat", ["c", "<s>", "at"], False),
        ("cat", ["猫", "c", "at"], False),
        (" cat ", [" cat"], False),
        ("the cat", [" the", " cat"], False),
        ("猫", ["a", "小", "猫"], False),
        ("é", [" ", "é"], False),
        ("cat", [" cats"], True),
        ("cat", ["s", "c", "at"], True),
        ("cat", ["é", "c", "at"], True),
        ("cat", [" C", "at"], True),
    ],
)
def test_bad_words_however_tokenised(llm, word, pieces, possible):
    tokens = [token for piece in pieces for token in llm.get_tokenizer().encode(piece)]
    output = first(llm, "The", bad_words=[word], logits_processors=[forcing(tokens)])
    assert output.token_ids == ([*tokens, EOS] if possible else tokens[:-1])


def test_bad_words_ban_exactly_the_tokens_that_would_complete_one(llm):
    tokenizer, words, rng = llm.get_tokenizer(), ["the", "a", "at", "e s", "n."], random.Random(0)
    pattern = re.compile(r"(?<![a-z])(?=((?:the|a|at|e s)(?![a-z])|n\.))")
    plain = [token for token in range(TOKENS) if re.fullmatch("[a-z .]+", tokenizer.decode(token))]
    bias = {token: 6 for token in plain if re.fullmatch("[theasn .]{1,2}", tokenizer.decode(token))}
    for _ in range(6):
        options = {"allowed_token_ids": plain, "logit_bias": bias, "seed": rng.randrange(99), "max_tokens": 40}
        output = first(llm, ids(3), bad_words=words, logprobs=-1, logprobs_mode="processed_logits", **options)
        for step, logits in enumerate(output.logprobs.arrays.full):
            text = tokenizer.decode(output.token_ids[:step])
            completing = [token for token in plain if pattern.search(text + tokenizer.decode(token))]
            assert [token for token in plain if logits[token] == -np.inf] == completing


@pytest.mark.real
def test_a_bad_word_that_is_one_token_only_after_a_space(smol):
    tokenizer = smol.get_tokenizer()
    (token,) = tokenizer.encode(" elephant")
    assert len(tokenizer.encode("elephant")) > 1
    assert "elephant" in first(smol, "An", logit_bias={token: 100}, max_tokens=2).text
    assert not re.search(r"\belephant\b", first(smol, "An", logit_bias={token: 100}, bad_words=["elephant"]).text)


def test_forced_tokens_count_as_output(llm):
    fields = {"seed": 3, "logprobs": 2, "presence_penalty": 1.5, "structured_outputs": {"regex": "[a-z]{9}[0-9]{5}"}}
    free = first(llm, "The", logprobs_mode="processed_logprobs", **fields)
    assert first(llm, "The", logprobs_mode="processed_logprobs", forced_token_ids=free.token_ids[:8], **fields) == free
    (letter,), (digit,) = map(llm.get_tokenizer().encode, "z7")
    assert first(llm, "The", top_k=1, forced_token_ids=[letter] * 3, **fields).text.startswith("zzz")
    assert "rule it out" in first(llm, "The", forced_token_ids=[digit], **fields).stop_reason
    for conflict in ({"use_beam_search": True}, {"max_tokens": 1}, {"forced_token_ids": [9000]}):
        with pytest.raises(ValueError, match="forced_token_ids"):
            first(llm, "The", **{"forced_token_ids": [5, 6], **conflict})
