"""What trainers score: given tokens at a temperature, chosen turns, tensors and tokenized rows."""

import json

import numpy as np
import pytest
import torch
from helpers import cli, ids, run
from jobs import ERROR, run_job, write_jsonl
from reference import log_softmax
from tiny_models import VOCAB_SIZE, save_llama

from oddsmith import LLM, InvalidRequestError, SamplingParams

CHAT = [{"role": role, "content": text} for text in ("The cat", "Sat", "A dog") for role in ("user", "assistant")]


def test_a_temperature_divides_the_logits(llm, oracle):
    tokens = ids(40)
    plain = run(llm, tokens, max_tokens=0, prompt_logprobs=2).prompt_logprobs
    fields = {"max_tokens": 0, "prompt_logprobs": 2, "entropy": True, "prompt_logprob_temperature": 0.6}
    arrays, expected = (
        run(llm, tokens, **fields).prompt_logprobs.arrays[1:],
        log_softmax(oracle.logits(tokens) / 0.6)[:-1],
    )
    np.testing.assert_allclose(arrays.chosen, expected[np.arange(39), tokens[1:]], atol=1e-3)
    np.testing.assert_allclose(arrays.entropy, -(np.exp(expected) * expected).sum(1), atol=1e-3)
    assert run(llm, tokens, max_tokens=0, prompt_logprobs=2).prompt_logprobs == plain  # The score cache is untouched.


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_rescoring_gives_the_bits_that_were_sampled(tmp_path, backend):
    llm = LLM(save_llama(tmp_path, vocab_size=VOCAB_SIZE - 3), backend=backend)
    (sample,) = run(llm, ids(9), temperature=0.7, seed=0, logprobs=0, logprobs_mode="processed_logprobs").outputs
    (result,) = llm.loglikelihood([(ids(9), sample.token_ids)], temperature=0.7, use_tqdm=False)
    tolerance = 0 if backend == "native" else 1e-4  # On a CPU, PyTorch's sums depend on the batch.
    np.testing.assert_allclose(result.token_logprobs, sample.logprobs.arrays.chosen, atol=tolerance, rtol=0)


def test_a_temperature_inside_a_token(llm, oracle):
    vocabulary = oracle.tokenizer.get_vocab()
    logits = oracle.logits(oracle.tokenizer.encode("The"))[-1] / 2
    (result,) = llm.loglikelihood([("The cat", "s")], temperature=2, use_tqdm=False)
    rivals = [logits[token] for piece, token in vocabulary.items() if piece.startswith("Ġcat")]
    assert result.logprob == pytest.approx(logits[vocabulary["Ġcats"]] - np.logaddexp.reduce(rivals), abs=1e-3)


def test_chosen_turns_at_every_door(llm, server, tiny, tmp_path):
    def scored(messages=CHAT, **options):
        return llm.perplexity(messages, temperature=0.5, use_tqdm=False, **options)[0]

    decode = llm.get_tokenizer().decode
    assert decode(scored().token_ids) == " The cat</s>Sat</s>A dog</s>"
    assert decode(scored(turns="last").token_ids) == "A dog</s>"
    expected = scored(turns=[1, -1])
    assert expected == scored([*CHAT[:3], CHAT[3] | {"weight": 0}, *CHAT[4:]])

    served = server.post("/v1/loglikelihood", requests=[{"messages": CHAT, "turns": [1, 5]}], temperature=0.5)
    printed = json.loads(
        cli("score", tiny, json.dumps(CHAT), "--chat", "--turns", "1,5", "--temperature", 0.5, "--json")
    )
    assert served["data"][0]["token_logprobs"] == printed["token_logprobs"] == expected.token_logprobs
    rows = [{"messages": CHAT}, {"messages": CHAT, "task_kwargs": {"turns": "last"}}, {"text": "The"}]
    source = write_jsonl(tmp_path / "in.jsonl", rows)
    flagged, own, text = run_job(tiny, source, "score", {"temperature": 0.5}, task_kwargs={"turns": [1, 5]})
    assert (flagged["cumulative_logprob"], own["cumulative_logprob"]) == (
        expected.logprob,
        scored(turns="last").logprob,
    )
    assert "turns applies to messages" in text[ERROR]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (CHAT, {"turns": [0]}, r"the assistant's turns, \[1, 3, 5\]"),
        (CHAT, {"turns": [-7]}, "the assistant's turns"),
        (CHAT, {"turns": []}, "at least one message"),
        (CHAT, {"turns": "first"}, "one of all, last"),
        (CHAT, {"stride": 4}, "stride applies to texts"),
        ("The", {"turns": "last"}, "applies to conversations"),
        ("The", {"temperature": 0}, "^temperature must be .* at least 0.01"),
    ],
)
def test_refusals(llm, text, options, message):
    with pytest.raises(InvalidRequestError, match=message):
        llm.perplexity(text, **options)


def test_prompts_may_be_tensors(llm):
    rows, params = [ids(6), ids(6, 1)], SamplingParams(seed=0)
    batch = torch.tensor(rows)

    def texts(prompts):
        return [output.outputs[0].text for output in llm.generate(prompts, params, use_tqdm=False)]

    assert texts(batch) == texts(list(batch)) == texts([{"prompt_token_ids": row} for row in batch]) == texts(rows)
    assert texts(batch[0]) == texts(rows[0])
    assert llm.perplexity(batch[0], use_tqdm=False) == llm.perplexity(rows[0], use_tqdm=False)
    assert llm.loglikelihood([tuple(batch)], use_tqdm=False) == llm.loglikelihood([rows], use_tqdm=False)
    with pytest.raises(InvalidRequestError, match="takes token ids"):
        texts(batch.float())


def test_tokenized_rows_are_scored_as_they_stand(oracle, tiny, tmp_path):
    tokens = ids(6)
    cases = [
        ({"input_ids": tokens}, [1, 2, 3, 4, 5]),
        ({"tokenized_prompt": tokens, "labels": 1}, [1, 2, 3, 4, 5]),
        ({"tokenized_prompt": tokens[:4], "completion": tokens[4:]}, [4, 5]),
        (
            {"input_ids": [1, *tokens, 1], "attention_mask": [0, *[1] * 6, 0], "completion_mask": [0] * 4 + [1] * 4},
            [3, 4, 5],
        ),
        ({"input_ids": tokens, "assistant_masks": [1, 0, 1, 0, 1, 1]}, [2, 4, 5]),
        ({"input_ids": tokens, "labels": [-100, -100, *tokens[2:4], -100, -100]}, [2, 3]),
    ]
    bad = {
        "zeros only at its ends": {"attention_mask": [1, 1, 0, 1, 1, 1]},
        "for each of the 6 tokens": {"completion_mask": [1]},
        "the row's own token ids": {"labels": [*tokens[1:], -100]},
        "no token to score": {"completion_mask": [1, 0, 0, 0, 0, 0]},
    }
    source = write_jsonl(
        tmp_path / "in.jsonl", [row for row, _ in cases] + [{"input_ids": tokens} | b for b in bad.values()]
    )
    rows, expected = run_job(tiny, source, "score"), oracle.token_logprobs(tokens)
    for row, (_, positions) in zip(rows, cases, strict=False):
        assert (row["prompt_token_ids"], row["scored_positions"], row[ERROR]) == (tokens, positions, "")
        assert row["cumulative_logprob"] == pytest.approx(expected[np.array(positions) - 1].sum(), abs=1e-3)
    for row, message in zip(rows[len(cases) :], bad, strict=True):
        assert message in row[ERROR]

    padded = write_jsonl(tmp_path / "padded.jsonl", [{"input_ids": [1, *tokens], "attention_mask": [0] + [1] * 6}])
    assert run_job(tiny, padded)[0]["prompt_token_ids"] == tokens
    assert run_job(tiny, padded, "classify", labels=["a", "b"])[0]["prompt_token_ids"] == tokens


def test_a_teacher_scores_every_sample_of_a_student(oracle, tiny, tmp_path):
    student = save_llama(tmp_path / "student", num_hidden_layers=1)
    source = write_jsonl(
        tmp_path / "in.jsonl", [{"prompt": "The cat", "sampling_params": {"n": 3, "temperature": 1.3}}]
    )
    (generated,) = run_job(student, source, sampling={"logprobs": 0})
    (row,) = run_job(tiny, tmp_path / "out.parquet", "score", {"logprobs": 4}, target=tmp_path / "taught.parquet")
    assert row["input_logprobs"] == generated["logprobs"]
    assert row["completion_scores"][0]["logprobs"] == row["logprobs"]
    prompt = generated["prompt_token_ids"]
    for sample, scores in zip(generated["completions"], row["completion_scores"], strict=True):
        expected = oracle.token_logprobs(prompt + sample["token_ids"])[len(prompt) - 1 :]
        np.testing.assert_allclose([entry["logprob"] for entry in scores["logprobs"]], expected, atol=1e-3)
