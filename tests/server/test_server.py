"""What the routes return, against the offline engine and the official client."""

import base64
import dataclasses
import json

import jsonschema
import numpy as np
import pydantic
import pytest
from helpers import first, ids, run
from serving import HELLO, ROUTES

from oddsmith import SamplingParams, StructuredOutputsParams
from oddsmith.protocol import responses

COMPLETIONS, CHAT = ROUTES
OPTIONS = [
    {},
    {"n": 3, "stop": ["e ", "in"], "top_p": 0.9, "bad_words": ["the"], "repetition_penalty": 1.2, "min_tokens": 2},
    {"n": 2, "best_of": 4, "logit_bias": {"9": 3}, "no_repeat_ngram_size": 2},
    {"n": 2, "best_of": 4, "use_beam_search": True, "length_penalty": 0.5, "stop": "e"},
    {"structured_outputs": {"regex": "[a-z🦉]{3,9}"}, "logprobs_mode": "processed_logprobs", "entropy": True},
]


def joined(chunks, index, *path):
    """One field of one choice, put together from a stream."""
    parts = [choice for chunk in chunks for choice in chunk["choices"] if choice["index"] == index]
    for key in path:
        parts = [part[key] for part in parts if part.get(key) is not None]
    return "".join(parts) if parts and isinstance(parts[0], str) else [item for part in parts for item in part]


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("echo", [False, True])
def test_completions_whole_streamed_and_offline(server, llm, options, echo):
    prompts, options = ["The cat 🦉", "She"], {"seed": 1, "logprobs": 2, "max_tokens": 24, **options}
    whole = server.post(COMPLETIONS, prompt=prompts, echo=echo, **options)
    chunks = server.post(
        COMPLETIONS, prompt=prompts, echo=echo, stream=True, stream_options={"include_usage": True}, **options
    )
    responses.Completion.model_validate(whole)
    offline = llm.generate(prompts, SamplingParams(prompt_logprobs=2, **options), use_tqdm=False)
    expected = [(output, completion) for output in offline for completion in output.outputs]
    for index, (choice, (output, completion)) in enumerate(zip(whole["choices"], expected, strict=True)):
        assert choice["text"] == joined(chunks, index, "text") == output.prompt * echo + completion.text
        assert choice["finish_reason"] == joined(chunks, index, "finish_reason") == completion.finish_reason
        logprobs = choice["logprobs"]
        assert all(values == joined(chunks, index, "logprobs", name) for name, values in logprobs.items())
        scores = [None, *output.prompt_logprobs.arrays.chosen[1:].tolist()] * echo
        assert logprobs["token_logprobs"] == scores + completion.logprobs.arrays.chosen.tolist()
        assert logprobs["text_offset"] == np.cumsum([0, *map(len, logprobs["tokens"][:-1])]).tolist()
        assert not echo or "".join(logprobs["tokens"]).startswith(output.prompt)
    assert chunks[-1]["choices"] == []
    for usage in (whole["usage"], chunks[-1]["usage"]):
        assert usage["prompt_tokens"] == sum(len(output.prompt_token_ids) for output in offline)
        assert usage["completion_tokens"] == sum(len(completion.token_ids) for _, completion in expected)
    assert chunks[-1]["usage"]["prompt_tokens_details"]["cached_tokens"] == whole["usage"]["prompt_tokens"]


@pytest.mark.parametrize("options", OPTIONS)
def test_chat_whole_streamed_and_offline(server, llm, options):
    options = {"seed": 1, "max_tokens": 24, "temperature": 2, "prompt_logprobs": 1, **options}
    fields = {"logprobs": True, "top_logprobs": 3, "return_token_ids": True, **options}
    whole, chunks = server.post(CHAT, **fields), server.post(CHAT, stream=True, **fields)
    responses.ChatCompletion.model_validate(whole)
    (offline,) = llm.chat(HELLO, SamplingParams(logprobs=3, **options), use_tqdm=False)
    assert whole["prompt_token_ids"] == chunks[0]["prompt_token_ids"] == offline.prompt_token_ids
    assert whole["prompt_logprobs"] == chunks[0]["prompt_logprobs"]
    assert whole["prompt_logprobs"][1] == {
        str(token): vars(entry) for token, entry in offline.prompt_logprobs[1].items()
    }
    for index, (choice, completion) in enumerate(zip(whole["choices"], offline.outputs, strict=True)):
        assert choice["message"]["content"] == joined(chunks, index, "delta", "content") == completion.text
        assert choice["token_ids"] == joined(chunks, index, "token_ids") == completion.token_ids
        assert joined(chunks, index, "delta", "role") == "assistant"
        content, arrays = choice["logprobs"]["content"], completion.logprobs.arrays
        assert content == joined(chunks, index, "logprobs", "content")
        assert [entry["logprob"] for entry in content] == arrays.chosen.tolist()
        tops = [[top["logprob"] for top in entry["top_logprobs"]] for entry in content]
        assert tops == np.maximum(arrays.top_values, -9999).tolist()


def test_the_official_client(server, llm):
    client, expected = server.openai, first(llm, "The", temperature=0, logprobs=1)
    assert [model.id for model in client.models.list()] == ["m"]
    choice = client.completions.create(model="m", prompt="The", temperature=0, logprobs=1).choices[0]
    assert (choice.text, choice.logprobs.token_logprobs) == (expected.text, expected.logprobs.arrays.chosen.tolist())
    chunks = client.completions.create(model="m", prompt="The", temperature=0, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected.text

    options = {"model": "m", "messages": HELLO, "n": 3, "seed": 0, "max_completion_tokens": 60, "logprobs": True}
    options["extra_body"] = {"guided_regex": "[a-z]{2,20}"}
    with client.chat.completions.stream(**options) as stream:
        accumulated = stream.get_final_completion().choices
    whole = client.chat.completions.create(**options).choices
    assert [(c.message.content, c.logprobs) for c in accumulated] == [(c.message.content, c.logprobs) for c in whole]


def test_beam_search_through_the_official_client(server, llm):
    beams = {"use_beam_search": True, "best_of": 3}
    options, params = {"model": "m", "max_tokens": 8, "extra_body": beams}, SamplingParams(max_tokens=8, n=3, **beams)
    (choice,) = server.openai.completions.create(prompt="The", **options).choices
    assert choice.text == llm.generate("The", params)[0].outputs[0].text
    (choice,) = server.openai.chat.completions.create(messages=HELLO, **options).choices
    assert choice.message.content == llm.chat(HELLO, params)[0].outputs[0].text
    assert server.post(CHAT, ignore_eos=True, **beams)["usage"]["completion_tokens"] == 256


class Place(pydantic.BaseModel):
    floor: int = pydantic.Field(ge=0, le=9)
    lit: bool


class Visit(pydantic.BaseModel):
    place: Place
    note: str = pydantic.Field(max_length=5)


def test_parse(server):
    completion = server.openai.chat.completions.parse(model="m", messages=HELLO, response_format=Visit, seed=0)
    assert isinstance(completion.choices[0].message.parsed.place, Place)


@pytest.mark.parametrize(
    ("fields", "constraint"),
    [
        ({"guided_choice": ["a", "b"]}, {"choice": ["a", "b"]}),
        ({"guided_grammar": 'start: "x" /[0-9]+/'}, {"grammar": 'start: "x" /[0-9]+/'}),
        (
            {"guided_json": Place.model_json_schema(), "guided_whitespace_pattern": " "},
            {"json": Place, "whitespace_pattern": " "},
        ),
        ({"response_format": {"type": "json_object"}}, {"json_object": True}),
    ],
)
def test_every_spelling_of_a_constraint(server, llm, fields, constraint):
    expected = first(llm, "The cat", seed=0, structured_outputs=StructuredOutputsParams(**constraint))
    assert server.post(COMPLETIONS, seed=0, **fields)["choices"][0]["text"] == expected.text


TOOLS = [
    {"type": "function", "function": {"name": "visit", "parameters": Visit.model_json_schema()}},
    {"type": "function", "function": {"name": "wait"}},
]
SCHEMAS = {"visit": Visit.model_json_schema(), "wait": {"const": {}}}


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    ("choice", "ending"), [({"type": "function", "function": {"name": "visit"}}, "stop"), ("required", "tool_calls")]
)
def test_forced_tool_calls_fit_their_schemas(server, choice, ending, seed):
    options = {"model": "m", "messages": HELLO, "tools": TOOLS, "tool_choice": choice, "seed": seed}
    options |= {"parallel_tool_calls": False, "extra_body": {"truncate_prompt_tokens": 30}}
    (whole,) = server.openai.chat.completions.create(**options).choices
    (call,) = whole.message.tool_calls
    assert (whole.message.content, whole.finish_reason) == (None, ending)
    jsonschema.validate(json.loads(call.function.arguments), SCHEMAS[call.function.name])
    deltas = [
        d
        for chunk in server.openai.chat.completions.create(stream=True, **options)
        for d in chunk.choices[0].delta.tool_calls or ()
    ]
    assert (deltas[0].function.name, "".join(d.function.arguments for d in deltas)) == (
        call.function.name,
        call.function.arguments,
    )


CALL = '<tool_call>\n{"name": "wait", "arguments": {"for": "</tool_call>", "s": 1e999}}\n</tool_call>'


def test_auto_tool_choice(server):
    options = {"tools": TOOLS[1:], "guided_choice": [f"Sure. {CALL}"]}
    whole, chunks = server.post(CHAT, **options), server.post(CHAT, stream=True, **options)
    responses.ChatCompletion.model_validate(whole)
    message = whole["choices"][0]["message"]
    assert message["content"] == joined(chunks, 0, "delta", "content") == "Sure. "
    assert [c["function"] for c in message["tool_calls"]] == [
        c["function"] for c in joined(chunks, 0, "delta", "tool_calls")
    ]
    assert whole["choices"][0]["finish_reason"] == joined(chunks, 0, "finish_reason") == "tool_calls"
    assert server.post(CHAT, tool_choice="none", **options)["choices"][0]["message"]["content"] == f"Sure. {CALL}"

    # This template knows nothing of tools, so they and the call are written into the messages.
    history = [*HELLO, message, {"role": "tool", "content": "done", "tool_call_id": "a"}]
    prompt = server.post("/detokenize", tokens=server.post("/tokenize", messages=history, tools=TOOLS[1:])["tokens"])[
        "prompt"
    ]
    assert json.dumps(TOOLS[1]) in prompt
    assert '[assistant] Sure. \n<tool_call>\n{"name": "wait"' in prompt


def test_scoring_a_full_context(server, llm):
    logprobs = server.post(COMPLETIONS, prompt=ids(512), echo=True, logprobs=0, max_tokens=0)["choices"][0]["logprobs"]
    assert [value is None for value in logprobs["token_logprobs"]] == [True] + [False] * 511
    assert logprobs["top_logprobs"][:2] == [None, {logprobs["tokens"][1]: logprobs["token_logprobs"][1]}]


def test_minus_infinity_is_minus_9999(server):
    fields = {"top_k": 1, "logprobs": 4, "logprobs_mode": "processed_logprobs", "return_tokens_as_token_ids": True}
    choice = server.post(COMPLETIONS, return_token_ids=True, **fields)["choices"][0]
    assert list(choice["logprobs"]["top_logprobs"][0].values()) == [0, -9999, -9999, -9999]
    assert choice["logprobs"]["tokens"] == [f"token_id:{token}" for token in choice["token_ids"]]


def test_of_tokens_with_the_same_text_the_best_wins(server, llm):
    (top,) = server.post(COMPLETIONS, logprobs=-1, max_tokens=1, temperature=9)["choices"][0]["logprobs"][
        "top_logprobs"
    ]
    (position,) = first(llm, "The cat", logprobs=-1, max_tokens=1).logprobs
    assert top == {entry.decoded_token: entry.logprob for entry in sorted(position.values(), key=lambda e: e.logprob)}


def test_chat_bytes_join_to_the_text(server):
    choice = server.post(CHAT, guided_choice=["🦉"], logprobs=True, top_logprobs=-1)["choices"][0]
    *content, eos = choice["logprobs"]["content"]
    assert bytes(byte for entry in content for byte in entry["bytes"]).decode() == choice["message"]["content"] == "🦉"
    values = [top["logprob"] for top in eos["top_logprobs"]]
    assert (len(values), values) == (403, sorted(values, reverse=True))


@pytest.mark.parametrize("route", ROUTES)
def test_compact_logprobs(server, llm, route):
    fields = {"logprobs": True, "top_logprobs": -1} if route == CHAT else {"logprobs": -1}
    body = server.post(
        route, seed=0, max_tokens=9, prompt_logprobs=2, logprobs_format="base64", return_token_ids=True, **fields
    )
    (responses.ChatCompletion if route == CHAT else responses.Completion).model_validate(body)
    about = {**body, **body["choices"][0]}
    expected = run(llm, about["prompt_token_ids"], seed=0, max_tokens=9, logprobs=-1, prompt_logprobs=2)
    for name, logprobs in [
        ("logprobs_arrays", expected.outputs[0].logprobs),
        ("prompt_logprobs_arrays", expected.prompt_logprobs),
    ]:
        for field, array in about[name].items():
            decoded = np.frombuffer(base64.b64decode(array["data"]), array["dtype"]).reshape(array["shape"])
            np.testing.assert_array_equal(decoded, getattr(logprobs.arrays, field))
    assert len(about["logprobs_arrays"]["full"]["data"]) / (9 * 403) < 5.34


def test_loglikelihood(server, llm):
    body = server.post(
        "/v1/loglikelihood",
        requests=[{"context": "The ", "continuation": "cat"}, {"context": [5], "continuation": [6]}],
    )
    responses.LoglikelihoodList.model_validate(body)
    expected = llm.loglikelihood([("The ", "cat"), ([5], [6])])
    assert body["data"] == [{"index": index, **dataclasses.asdict(result)} for index, result in enumerate(expected)]


def test_small_routes(server, llm):
    tokenized = responses.Tokenized(**server.post("/tokenize", prompt="The 🦉", return_token_strs=True))
    assert (tokenized.tokens, tokenized.token_strs[0]) == (llm.get_tokenizer().encode("The 🦉"), "The")
    assert server.post("/detokenize", tokens=tokenized.tokens) == {"prompt": "The 🦉"}
    assert server.post("/tokenize", messages=HELLO)["tokens"] == llm.chat(HELLO)[0].prompt_token_ids
    assert server.http.get("/tokenizer_info").json()["eos_token"] == "</s>"
    assert server.http.get("/version").json().keys() == {"version"}
    assert server.http.get("/health").status_code == 200


def test_cache_salt_and_continuous_usage(server):
    options = {"prompt": ids(40, 77), "max_tokens": 5, "ignore_eos": True, "stream": True}
    options["stream_options"] = {"include_usage": True, "continuous_usage_stats": True}
    streams = [server.post(COMPLETIONS, cache_salt=salt, **options) for salt in "aab"]
    assert [chunks[0]["usage"]["prompt_tokens_details"]["cached_tokens"] for chunks in streams] == [0, 40, 0]
    counts = [chunk["usage"]["completion_tokens"] for chunk in streams[0]]
    assert (counts, counts[-2:]) == (sorted(counts), [5, 5])


def test_metrics(server):
    names = [
        "prompt_tokens_total",
        "generation_tokens_total",
        "request_success_total",
        "time_to_first_token_seconds_count",
    ]
    before = [server.metric(name) or 0 for name in names]
    server.post(COMPLETIONS, prompt=ids(7), n=2, max_tokens=5, ignore_eos=True)
    assert [server.metric(name) - old for name, old in zip(names, before, strict=True)] == [7, 10, 2, 1]
