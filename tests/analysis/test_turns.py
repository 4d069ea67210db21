"""The assistant's tokens under real chat templates, which TRL ships."""

import importlib.util
import itertools
import random
import re
from pathlib import Path

import pytest
import tokenizers
from jobs import ERROR, run_job, write_jsonl
from tiny_models import TOKENS, byte_level_tokenizer, save_llama, save_tokenizer

TEMPLATES = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
THOUGHT = "<think>\nHm\n</think>\n\n"


def conversation(*replies):
    turns = [{"role": "assistant", **(reply if isinstance(reply, dict) else {"content": reply})} for reply in replies]
    return [message for turn in turns for message in ({"role": "user", "content": "Say it"}, turn)]


def scored_turns(folder, family, conversations):
    """For each conversation, the text of each run of scored tokens. Or the first error."""
    template = (TEMPLATES / f"{family}.jinja").read_text().replace("<|eot_id|>", "</s>")
    tokenizer = tokenizers.Tokenizer.from_str(byte_level_tokenizer().to_str())
    tokenizer.add_special_tokens(re.findall(r"<\|\w+\|>|<\w+_of_turn>|</?think>", template))
    save_tokenizer(save_llama(folder, vocab_size=TOKENS + 20), tokenizer, template)
    source = write_jsonl(folder / "in.jsonl", [{"messages": messages} for messages in conversations])
    found = []
    for row in run_job(folder, source, "score", {"logprobs": 0}):
        if row[ERROR]:
            return row[ERROR]
        scored = zip(row["scored_positions"], row["logprobs"], strict=True)
        runs = itertools.groupby(enumerate(scored), key=lambda item: item[1][0] - item[0])
        found.append(["".join(entry["decoded_token"] for _, (_, entry) in run) for _, run in runs])
    return found


@pytest.mark.parametrize(
    ("family", "replies", "expected"),
    [
        ("phi3", ["A"], ["A<|end|>"]),
        ("phi3_5", ["A", "B"], ["A<|end|>", "B<|end|>"]),
        ("phi4_mini", ["A", ""], ["A<|end|>", "<|end|>"]),
        ("qwen3_thinking_2507", [f"{THOUGHT}A", f"{THOUGHT}B"], ["A<|im_end|>", "Hm\n</think>\n\nB<|im_end|>"]),
        ("qwen3", [f"{THOUGHT}A", f"{THOUGHT}B"], ["A<|im_end|>", f"{THOUGHT}B<|im_end|>"]),
        ("gptoss", ["A", "B"], ["<|channel|>final<|message|>A<|end|>", "<|channel|>final<|message|>B<|return|>"]),
        ("llama3_1_v2", ["A", "B"], ["A</s>", "B</s>"]),
    ],
)
def test_a_turn_is_scored_through_its_end_and_no_further(tmp_path, family, replies, expected):
    assert scored_turns(tmp_path, family, [conversation(*replies)]) == [expected]


@pytest.mark.parametrize(
    ("family", "ending"), [("phi3", "<|end|>"), ("gemma3", "<end_of_turn>"), ("qwen3_thinking_2507", "<|im_end|>")]
)
def test_just_the_turns_with_weight_are_scored(tmp_path, family, ending):
    rng, words = random.Random(0), ["Say it", "<b>", "user", "assistant", "é🦉", "The cat"]
    dialogues = [
        [{"content": rng.choice(words), "weight": weight} for weight in (*rng.choices([0, 1, None], k=3), 1, 0)]
        for _ in range(12)
    ]
    expected = [[turn["content"] + ending for turn in turns if turn["weight"] != 0] for turns in dialogues]
    assert scored_turns(tmp_path, family, [conversation(*turns) for turns in dialogues]) == expected


def test_a_tools_answer_is_never_taken_for_the_assistants(tmp_path):
    call = {"id": "1", "type": "function", "function": {"name": "add", "arguments": "{}"}}
    messages = conversation({"content": "", "reasoning_content": "Hm", "tool_calls": [call]})
    messages += [{"role": "tool", "tool_call_id": "1", "content": "7"}, {"role": "assistant", "content": "Seven"}]
    assert "rewrites message 1" in scored_turns(tmp_path, "gemma4_v5", [messages + conversation("A")])


def test_weights_that_cannot_be_honoured_are_refused(tiny, tmp_path):
    rows = [{"messages": conversation({"content": "A", "weight": weight})} for weight in (0.5, "0", 0)]
    rows.append({"messages": [{"role": "user", "content": "Hello", "weight": 1}, *conversation("A")]})
    assert all("weight" in row[ERROR] for row in run_job(tiny, write_jsonl(tmp_path / "in.jsonl", rows), "score"))
