"""Real TRL and the examples, on a tiny model for a few steps."""

import itertools
import runpy
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from helpers import ids
from jobs import run_job, write_jsonl
from serving import HELLO
from tiny_models import TOKENS

from oddsmith import LLM, InvalidRequestError
from oddsmith.training import GRPORollouts, teacher_batches

EXAMPLES = Path(__file__).parents[2] / "examples"
pytestmark = pytest.mark.filterwarnings("ignore:You are using 'rollout_func'")


def run_example(name, monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    return runpy.run_path(str(EXAMPLES / name), run_name="__main__")


@pytest.mark.parametrize("with_adapter", [False, True])
def test_rollouts_follow_the_trainers_weights(tiny, tmp_path, with_adapter):
    import peft
    import torch
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    llm, batches = LLM(tiny), []
    rollouts = GRPORollouts(llm, min_tokens=0)

    def checked_rollouts(prompts, trainer):
        batches.append(batch := rollouts(prompts, trainer))
        for prompt, completion, logprobs in zip(*batch.values(), strict=True):
            logits = trainer.model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1].detach()
            expected = (logits[:, :TOKENS] / 1.5).log_softmax(1)  # Rows that stand for no token are never sampled.
            np.testing.assert_allclose(logprobs, expected[range(len(logits)), completion], atol=1e-4)
        return batch

    sizes = {"max_steps": 3, "per_device_train_batch_size": 6, "num_generations": 3, "max_completion_length": 6}
    config = GRPOConfig(
        tmp_path, learning_rate=0.02, temperature=1.5, use_cpu=True, bf16=False, report_to="none", **sizes
    )
    prompts = [HELLO, [{"role": "user", "content": "cat"}]] if with_adapter else ["The cat", "The cat"]
    GRPOTrainer(
        str(tiny),
        lambda completion_ids, **_: [sum(tokens) / 1000 for tokens in completion_ids],
        config,
        Dataset.from_dict({"prompt": prompts}),
        peft_config=peft.LoraConfig(target_modules="all-linear", modules_to_save=["norm"]) if with_adapter else None,
        rollout_func=checked_rollouts,
    ).train()
    assert llm.weight_version == 3
    assert len({tuple(tokens) for batch in batches for tokens in batch["completion_ids"]}) == 18
    assert llm.perplexity([ids(9)], use_tqdm=False) != LLM(tiny).perplexity([ids(9)], use_tqdm=False)
    with pytest.raises(InvalidRequestError, match="fields of SamplingParams, other than n"):
        GRPORollouts(llm, seed=1)


def test_the_grpo_example(tiny, tmp_path, monkeypatch, capsys):
    run_example("grpo.py", monkeypatch, tmp_path, "--model", tiny, "--steps", 2)
    assert len(capsys.readouterr().out.partition("Mean reward at each step:")[2].split()) == 2
    assert LLM(tiny).update_weights(tmp_path) == 1


@pytest.mark.parametrize("task", ["score", "generate"])
def test_teacher_batches_line_up_with_a_models_logits(tiny, oracle, tmp_path, task, caplog):
    rows = [{"prompt": "The cat" * count, "completion": " sat on it"} for count in (1, 3, 999, 2)]
    rows[1]["sampling_params"] = {"logprobs": 2}
    fields = {"logprobs": 4} | ({"max_tokens": 5, "ignore_eos": True} if task == "generate" else {})
    written = run_job(tiny, write_jsonl(tmp_path / "in.jsonl", [*rows[:2], {"prompt": None}, rows[3]]), task, fields)
    batches = list(teacher_batches(tmp_path / "out.parquet", 2, pad_token_id=402))
    assert ([len(batch.input_ids) for batch in batches], "1 rows" in caplog.text) == ([2, 1], True)
    examples = itertools.chain.from_iterable(zip(*batch, strict=True) for batch in batches)
    for row, k, example in zip([*written[:2], written[3]], (4, 2, 4), examples, strict=True):
        tokens, attention, scored, top_ids, top_logprobs, tails = example
        length, count = attention.sum(), len(row["logprobs"])
        assert set(tokens[length:]) <= {402}
        assert np.flatnonzero(scored).tolist() == list(range(length - 1 - count, length - 1))
        expected = oracle.logprobs(tokens[:length].tolist())[scored[:length]]
        assert top_ids[scored, :k].tolist() == np.argsort(-expected)[:, :k].tolist()
        np.testing.assert_allclose(top_logprobs[scored, :k], -np.sort(-expected)[:, :k], atol=1e-4)
        np.testing.assert_allclose(np.exp(top_logprobs).sum(1) + tails, scored, atol=1e-6)


def test_each_sample_of_a_prompt_is_taught(tiny, tmp_path):
    """One model is both, so its scores of the samples are the logprobs that it drew them with."""
    source, drawn, scored = (tmp_path / name for name in ("in.jsonl", "drawn.parquet", "scored.parquet"))
    (row,) = run_job(tiny, write_jsonl(source, [{"prompt": "The cat"}]), sampling={"n": 3, "logprobs": 2}, target=drawn)
    run_job(tiny, drawn, "score", {"logprobs": 1}, scored)
    (own,), (taught,) = teacher_batches(drawn, 8), teacher_batches(scored, 8)
    sequences = [tokens[mask == 1].tolist() for tokens, mask in zip(own.input_ids, own.attention_mask, strict=True)]
    assert sequences == [row["prompt_token_ids"] + sample["token_ids"] for sample in row["completions"]]
    np.testing.assert_equal(taught[:5], (*own[:3], own.top_ids[..., :1], own.top_logprobs[..., :1]))


def test_teacher_files_that_are_refused(tiny, tmp_path):
    source = write_jsonl(tmp_path / "in.jsonl", [{"prompt": "The cat"}])
    for name, fields in {
        "none": {},
        "zero": {"logprobs": 0},
        "logits": {"logprobs": 2, "logprobs_mode": "raw_logits"},
    }.items():
        run_job(tiny, source, sampling=fields, target=tmp_path / f"{name}.parquet")
    flat = {
        "input_ids": [5, 6],
        "positions": [1],
        "top_ids": [[6]],
        "top_logprobs": [[-1.0]],
        "tail_probability": [0.6],
    }
    for name, row in {"flat": flat, "outside": flat | {"positions": [2]}, "other": {"text": "cat"}}.items():
        pyarrow.parquet.write_table(pa.Table.from_pylist([row]), tmp_path / f"{name}.parquet")
    assert next(teacher_batches(tmp_path / "flat.parquet", 1)).top_ids.tolist() == [[[6], [0]]]
    for name, message in [
        ("absent", "no file or folder"),
        ("in.jsonl", "as Parquet"),
        ("other.parquet", "needs the columns"),
        ("none.parquet", "Row 0 .* has no logprobs"),
        ("zero.parquet", "no top-k logprobs"),
        ("logits.parquet", "not logits"),
        ("outside.parquet", "do not fit"),
    ]:
        with pytest.raises(InvalidRequestError, match=message):
            next(teacher_batches(tmp_path / name, 1))


def test_the_distillation_example(tiny, tmp_path, monkeypatch):
    """The teacher is the student itself, so there is nothing to learn, and any misalignment would show."""
    teacher = tmp_path / "teacher.parquet"
    run_job(tiny, EXAMPLES / "questions.txt", sampling={"logprobs": 5, "max_tokens": 4}, target=teacher)
    example = run_example(
        "distill.py", monkeypatch, teacher, tmp_path, "--student", tiny, "--epochs", 1, "--batch-size", 16
    )
    untrained = type(example["student"]).from_pretrained(tiny).float()
    assert abs(example["divergence"](untrained, example["held_out"])) < 1e-5
    assert example["llm"].perplexity("cat", use_tqdm=False) == LLM(tmp_path).perplexity("cat", use_tqdm=False)
