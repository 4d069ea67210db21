"""Texts that are too long: what they cost the server, and what clients are told."""

import random
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest
import tiny_models
from serving import ROUTES, serving

COMPLETIONS, CHAT = ROUTES


def test_four_megabytes_are_refused_in_bounded_memory(tiny):
    text = "1" * 4_000_000  # A token a byte, which takes over a gigabyte to tokenize.
    chat = [{"role": "user", "content": text}]
    requests = [
        ("/tokenize", {"prompt": text}),
        ("/tokenize", {"prompt": text[:1_000_000]}),
        ("/tokenize", {"messages": chat}),
        ("/detokenize", {"tokens": [5] * 1_000_000}),
        ("/v1/loglikelihood", {"requests": [{"context": text, "continuation": "a"}]}),
        ("/v1/loglikelihood", {"requests": [{"context": [5], "continuation": text}]}),
        (COMPLETIONS, {"prompt": text}),
        (COMPLETIONS, {"prompt": ["a", text], "truncate_prompt_tokens": 5}),
        (CHAT, {"messages": chat, "truncate_prompt_tokens": -1}),
    ]
    with serving(tiny) as server, ThreadPoolExecutor(1) as pool:
        process = psutil.Process(server.process.pid)
        before = peak = process.memory_info().rss
        for route, fields in requests:
            answer = pool.submit(server.post, route, 400, **fields)
            while not answer.done():
                peak = max(peak, process.memory_info().rss)
            assert answer.result()["error"]["param"] == next(iter(fields))
        assert peak - before < 150e6


def test_a_long_text_within_the_limit_has_its_exact_tokens(server):
    text = (tiny_models.PROSE * 200)[:100_000]
    expected = tiny_models.byte_level_tokenizer().encode(text).ids
    assert server.post("/tokenize", prompt=text)["tokens"] == expected
    (choice,) = server.post(COMPLETIONS, prompt=text, truncate_prompt_tokens=9, return_token_ids=True)["choices"]
    assert choice["prompt_token_ids"] == expected[-9:]


@pytest.mark.parametrize("seed", range(8))
def test_a_text_that_fits_is_never_refused_unread(llm, seed):
    from oddsmith.text.length import far_exceeds

    rng, tokenizer = random.Random(seed), llm.get_tokenizer()
    parts = rng.sample([" cat", " cats", "</s>", " ", "\n", "1", "🦉", "é", tiny_models.PROSE[:40]], 3)
    text = "".join(rng.choice(parts) * rng.randint(1, 400) for _ in range(200))[: rng.randint(33_000, 120_000)]
    count = len(tokenizer.encode(text))
    assert not far_exceeds(tokenizer, text, count)
    assert len(text) < 33_000 or far_exceeds(tokenizer, text, count // 3)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("words", [600, 60_000])
def test_an_overflow_has_what_litellm_and_langchain_look_for(server, words, stream):
    with pytest.raises(openai.BadRequestError) as caught:
        server.openai.chat.completions.create(
            model="m", messages=[{"role": "user", "content": "word " * words}], stream=stream
        )
    assert "this model's maximum context length is 512 tokens" in str(caught.value).lower()
    assert "context_length_exceeded" in str(caught.value)
    assert [caught.value.body[field] for field in ("code", "type", "param")] == [400, "BadRequestError", "messages"]
