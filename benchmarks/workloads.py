"""The workloads. But for `chat`, prompts are new random tokens each time."""

import random
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

PROSE = (Path(__file__).parent.parent / "tests/prose.txt").read_text()
QUESTIONS = Path(__file__).with_name("chat_prompts.txt").read_text().splitlines()
SAMPLED = {"temperature": 0.8, "top_p": 0.95}
PERSON = {"name": {"type": "string"}, "age": {"type": "integer"}, "retired": {"type": "boolean"}}
PEOPLE = {
    "type": "array",
    "minItems": 20,
    "items": {"type": "object", "properties": PERSON, "required": list(PERSON), "additionalProperties": False},
}
# Random prompts lead to output that repeats itself. Guessing would flatter us there, so the workloads run without it.
UNAIDED = {"num_speculative_tokens": 0}
_rng = random.Random(0)


class Workload(NamedTuple):
    shape: str
    prompts: Callable[[], list[list[int]]]
    params: dict
    """Keywords of SamplingParams."""
    units: int
    """Tokens, or choices."""
    passes: list[tuple[int, int, float]]
    """The least work that it takes: (rows, rows through the output layer, mean context) for each pass."""


def tokens(count):
    return [_rng.randrange(1000, 40000) for _ in range(count)]


def generating(count, length, new, note="", **options):
    rows, scored = count * options.get("n", 1), count * length if "prompt_logprobs" in options else count
    return Workload(
        f"{count} x ({length} in, {new} out){note and ', '}{note}",
        lambda: [tokens(length) for _ in range(count)],
        {"max_tokens": new, "ignore_eos": True, **options},
        rows * new if new > 1 else count * length,
        [(count * length, scored, length / 2), *((rows, rows, length + i) for i in range(1, new))],
    )


WORKLOADS = {
    "single": generating(1, 32, 128, temperature=0),
    "prefill": generating(4, 512, 1, temperature=0),
    "batch": generating(32, 64, 64, "top-p", **SAMPLED),
    "batch_logprobs": generating(32, 64, 64, "20 logprobs", logprobs=20, **SAMPLED),
    "batch_json": generating(32, 64, 64, "a schema", structured_outputs={"json": PEOPLE}, **SAMPLED),
    "parallel": generating(1, 256, 32, "n=16", n=16, **SAMPLED),
    "score": generating(4, 512, 1, "5 prompt logprobs", temperature=0, prompt_logprobs=5),
    "choices": Workload(
        "4 contexts of 256 x 4 choices of 8",
        lambda: [context + tokens(8) for context in [tokens(256) for _ in range(4)] for _ in range(4)],
        {"max_tokens": 1, "temperature": 0, "prompt_logprobs": 1},
        16,
        [(1152, 1152, 144)],
    ),
    "full_vocab": generating(1, 32, 32, "all logprobs", temperature=0, logprobs=-1),
    "beam": generating(2, 64, 32, "width 8", use_beam_search=True, n=8, logprobs=16),
    "beam_wide": generating(2, 64, 32, "width 64", use_beam_search=True, n=64, logprobs=16),
    "long": generating(1, 4000, 128, temperature=0),
    "shared": generating(1, 4000, 32, "n=32", n=32, **SAMPLED),
}
WORKLOAD_NAMES = [*WORKLOADS, "chat"]


def workload_named(name, tokenizer):
    return _chatting(tokenizer) if name == "chat" else WORKLOADS[name]


def _chatting(tokenizer, new=64):
    """Real text in the model's own template, whose opening is computed once."""
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts = [tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=True) for chat in chats]
    count, total = len(prompts), sum(map(len, prompts))
    opening = next(at for at, column in enumerate(zip(*prompts, strict=False)) if len(set(column)) > 1)
    computed, length = total - (count - 1) * opening, total / count
    passes = [(computed, count, length / 2), *((count, count, length + i) for i in range(1, new))]
    params = {"max_tokens": new, "ignore_eos": True, **SAMPLED}
    return Workload(f"{count} questions, {new} out", lambda: prompts, params, count * new, passes)
