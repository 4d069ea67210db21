"""Random mixes of the controls, and what each promises of its output."""

import re

from tiny_models import EOS, TOKENS

from oddsmith import SamplingParams, StructuredOutputsParams


def favour_even(output_ids, logits):
    logits[len(output_ids) % 2 :: 2] += 1
    return logits


def random_options(rng):
    menu = {
        "temperature": rng.choice([0.3, 2.5]),
        "top_k": rng.randint(1, 50),
        "top_p": rng.uniform(0.1, 1),
        "min_p": rng.uniform(0, 0.3),
        "n": rng.randint(1, 3),
        "best_of": rng.randint(3, 5),
        "use_beam_search": True,
        "min_tokens": rng.randint(1, 6),
        "ignore_eos": True,
        "presence_penalty": rng.uniform(-2, 2),
        "frequency_penalty": rng.uniform(-2, 2),
        "repetition_penalty": rng.uniform(0.5, 2),
        "no_repeat_ngram_size": rng.randint(2, 3),
        "logit_bias": {EOS: 4, rng.randrange(TOKENS): 8},
        "allowed_token_ids": [EOS, *rng.sample(range(2, TOKENS), 300)],
        "bad_words": ["the", "a", "cat"],
        "stop": rng.sample(["e", "th", " w", "s "], 2),
        "stop_token_ids": rng.sample(range(2, TOKENS), 20),
        "include_stop_str_in_output": True,
        "structured_outputs": StructuredOutputsParams(regex="[a-z ]{4,30}"),
        "logits_processors": [favour_even],
        "extra_args": {"dry_multiplier": 1.0, "dry_allowed_length": 1},
        "logprobs": rng.choice([0, 3, 30, -1]),
        "prompt_logprobs": rng.choice([0, 3, 30, -1]),
        "logprobs_mode": rng.choice(["raw_logits", "processed_logprobs", "processed_logits"]),
        "entropy": True,
    }
    options = {name: value for name, value in menu.items() if rng.random() < 0.3}
    return SamplingParams(seed=rng.randrange(2**63), max_tokens=rng.randint(6, 24), **options)


def assert_obeyed(params, output):
    assert output.error is None
    assert len(output.outputs) == params.n or params.use_beam_search
    for completion in output.outputs:
        tokens, text = completion.token_ids, completion.text
        assert min(params.min_tokens, 1 if params.structured_outputs else 99) <= len(tokens) <= params.max_tokens
        assert set(tokens) <= set(params.allowed_token_ids or range(TOKENS))
        assert not set(tokens[:-1]) & {*params.stop_token_ids, *[EOS] * (not params.ignore_eos)}
        if not isinstance(completion.stop_reason, str):  # A stop string can cut a word short.
            assert not set(re.findall(r"[^\W_]+", text)) & set(params.bad_words)
        if not params.min_tokens:
            assert not any(stop in text[: -1 if params.include_stop_str_in_output else None] for stop in params.stop)
        if params.structured_outputs:
            complete = completion.finish_reason == "stop" and completion.stop_reason is None
            assert re.fullmatch("[a-z ]{4,30}" if complete else "[a-z ]{0,30}", text)
        if size := params.no_repeat_ngram_size:
            whole = output.prompt_token_ids + tokens
            grams = [tuple(whole[end - size : end]) for end in range(size, len(whole) + 1)]
            assert all(grams[i] not in grams[:i] for i in range(max(0, len(grams) - len(tokens)), len(grams)))
        if params.logprobs is not None:
            assert completion.logprobs.arrays.token_ids.tolist() == tokens
