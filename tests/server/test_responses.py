"""/v1/responses, against the official client's types and against the chat route."""

import json
import math
from concurrent.futures import ThreadPoolExecutor

import openai.types.responses as official
import pydantic
import pytest
from jobs import write_jsonl
from reply_families import CALLS, QUESTION, TOOLS, saying, written
from serving import ROUTES, SLOW, events, named_events, wait_for

from oddsmith import EngineArgs
from oddsmith.data.openai_job import OpenAIJob
from oddsmith.protocol.responses_api import shapes

COMPLETIONS, CHAT = ROUTES
RESPONSES = "/v1/responses"
FLAT_TOOLS = [{"type": "function", **tool["function"]} for tool in TOOLS]
CALLING = written("qwen3", saying("One moment, 🦉.", CALLS, "Cold, 7 °C."))
ASKING = {"input": QUESTION, "tools": FLAT_TOOLS, "forced_token_ids": CALLING, "seed": 0, "request_id": "same"}
LOGPROBS = {"include": ["message.output_text.logprobs"], "top_logprobs": 2}
EVENT = pydantic.TypeAdapter(official.ResponseStreamEvent)


@pytest.fixture
def served(thinking_server):
    return thinking_server


def repeating(response):
    """Less what depends on the time and on the cache."""
    return response | {"created_at": 0, "usage": response["usage"] | {"input_tokens_details": None}}


def test_a_response_holds_what_a_chat_does(served):
    response = served.post(RESPONSES, **ASKING, **LOGPROBS)
    shapes.Response.model_validate(response)
    parsed = official.Response.model_validate(response)
    thought, message, *calls = parsed.output
    assert (parsed.status, thought.content[0].text, parsed.output_text) == (
        "completed",
        "Cold, 7 °C.",
        "One moment, 🦉.",
    )
    assert [(call.name, json.loads(call.arguments)) for call in calls] == CALLS
    assert bytes(byte for entry in message.content[0].logprobs for byte in entry.bytes).decode() == parsed.output_text

    chat = served.post(CHAT, messages=QUESTION, tools=TOOLS, forced_token_ids=CALLING, logprobs=True, top_logprobs=2)
    (choice,), usage = chat["choices"], chat["usage"]
    assert (response["logprobs"], response["token_parts"]) == (choice["logprobs"]["content"], choice["token_parts"])
    assert (parsed.usage.input_tokens, parsed.usage.output_tokens) == (usage["prompt_tokens"], len(CALLING))
    assert response["usage"]["output_tokens_details"] == usage["completion_tokens_details"]


@pytest.mark.parametrize(
    "fields",
    [{}, LOGPROBS, {"include_reasoning": False}, {"max_output_tokens": 5}, {"max_output_tokens": 40}, {"stop": "mom"}],
    ids=str,
)
def test_events_build_the_whole_response(served, fields):
    fields = {**ASKING, **fields, "forced_token_ids": CALLING[: fields.get("max_output_tokens")]}
    whole, stream = served.post(RESPONSES, **fields), served.post(RESPONSES, stream=True, **fields)
    ending = "incomplete" if "max_output_tokens" in fields else "completed"
    kinds = [EVENT.validate_python(event).type.removeprefix("response.") for event in stream]
    assert (*kinds[:2], kinds[-1]) == ("created", "in_progress", ending)
    assert repeating(stream[-1]["response"]) == repeating(whole)
    assert (whole["output"][0]["type"] == "reasoning") == fields.get("include_reasoning", True)
    assert whole["output"][-1]["status"] == ending

    places = [event["output_index"] for event in stream[2:-1]]
    assert places == sorted(places)
    for index, item in enumerate(whole["output"]):
        added, *body, done = [event for event in stream if event.get("output_index") == index]
        assert (added["type"], added["item"]["id"], done["item"]) == ("response.output_item.added", item["id"], item)
        deltas, part = [event for event in body if "delta" in event], item.get("content", [{}])[0]
        assert "".join(event["delta"] for event in deltas) == part.get("text", item.get("arguments"))
        assert [entry for event in deltas for entry in event.get("logprobs", ())] == part.get("logprobs", [])


def test_output_items_go_back_as_input(served):
    client, extra = served.openai.responses, {"return_token_ids": True, "seed": 0}
    options = {"model": "m", "tools": FLAT_TOOLS, "instructions": "Be brief."}
    with client.stream(input=QUESTION, extra_body={"forced_token_ids": CALLING}, **options) as stream:
        output = stream.get_final_response().output
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": call.name} for call in output[2:]]
    response = client.create(input=[*QUESTION, *output, *results], max_output_tokens=1, extra_body=extra, **options)

    history = [{"role": "system", "content": "Be brief."}, *QUESTION, saying("One moment, 🦉.", CALLS, "Cold, 7 °C.")]
    history += [{"role": "tool", "content": name} for name, _ in CALLS]
    assert response.prompt_token_ids == served.post("/tokenize", messages=history, tools=TOOLS)["tokens"]


def test_settings_are_given_back_whatever_numbers_they_hold(served):
    tool = {"type": "function", "name": "count", "parameters": {"maximum": 10**30, "minimum": -math.inf}}
    response = served.post(RESPONSES, input="Rain?", tools=[tool], metadata={"a": "é"}, max_output_tokens=1)
    assert response["tools"][0]["parameters"] == {"maximum": 10**30, "minimum": None}
    assert (response["metadata"], response["max_output_tokens"], response["store"]) == ({"a": "é"}, 1, False)


def test_arguments_that_nest_too_deep_to_parse_are_shown_as_written(served):
    call = {"type": "function_call", "call_id": "a", "name": "note", "arguments": "[" * 600 + "]" * 600}
    response = served.post(RESPONSES, input=[*QUESTION, call], max_output_tokens=1, return_token_ids=True)
    assert call["arguments"] in served.post("/detokenize", tokens=response["prompt_token_ids"])["prompt"]


class Forecast(pydantic.BaseModel):
    wet: bool
    days: int = pydantic.Field(ge=0, le=9)


def test_structured_output_and_a_named_tool(served):
    client, options = served.openai.responses, {"model": "m", "input": "Rain?", "reasoning": {"effort": "none"}}
    assert isinstance(client.parse(text_format=Forecast, extra_body={"seed": 0}, **options).output_parsed, Forecast)
    tool = {"type": "function", "name": "forecast", "parameters": Forecast.model_json_schema()}
    choice = {"type": "function", "name": "forecast"}
    (call,) = client.create(tools=[tool], tool_choice=choice, extra_body={"seed": 0}, **options).output
    assert isinstance(Forecast.model_validate_json(call.arguments), Forecast)


@pytest.mark.parametrize(
    "controls",
    [
        {"min_p": 0.05, "bad_words": ["e"], "repetition_penalty": 1.3, "no_repeat_ngram_size": 2},
        {"use_beam_search": True, "best_of": 3},
        {"guided_regex": "[a-z]{30}", "token_healing": True, "thinking_token_budget": 2},
    ],
)
def test_our_controls_work_as_in_a_chat(served, controls):
    fields = {"seed": 1, "return_token_ids": True, **controls}
    (choice,) = served.post(CHAT, messages=QUESTION, max_tokens=12, **fields)["choices"]
    assert served.post(RESPONSES, input=QUESTION, max_output_tokens=12, **fields)["token_ids"] == choice["token_ids"]


IMAGE = [{"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"previous_response_id": "resp_1"}, "stores nothing"),
        ({"conversation": {"id": "conv_1"}}, "stores nothing"),
        ({"background": True}, "stores nothing"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "whole message"),
        ({"input": []}, "at least one message"),
        ({"input": IMAGE}, "only text"),
        ({"input": "word " * 3000}, "context_length_exceeded"),
        ({"tools": [{"type": "web_search"}]}, "'function'"),
        ({"tool_choice": {"type": "function", "name": "other"}, "tools": FLAT_TOOLS}, "weather, note"),
        ({"text": {"format": {"type": "json_schema"}}}, "needs a schema"),
        ({"text": {"format": {"type": "json_schema", "schema": {"not": {}}}}}, "not"),
        ({"reasoning": {"effort": "lots"}}, "medium, high"),
        ({"max_output_tokens": 4000}, "2048"),
        ({"top_logprobs": 21}, "at most 20"),
        ({"top_logprobs": 20}, "--max-json-logprobs"),
        ({"truncation": "auto"}, "truncate_prompt_tokens"),
        ({"n": 2}, "/v1/chat/completions"),
        ({"best_of": 2000}, "--max-sequences-per-request"),
    ],
    ids=lambda given: str(given)[:30],
)
def test_what_is_refused_names_its_field(served, fields, words):
    error = served.post(RESPONSES, 400, **{"input": "Rain?", "stream": True, **fields})["error"]
    assert error["param"] == next(iter(fields))
    assert words in error["message"]


def test_a_failure_after_admission(served):
    fields = {"input": "Rain?", "vllm_xargs": {"fault": "raise"}, "ignore_eos": True}
    assert "on purpose" in served.post(RESPONSES, 400, **fields)["error"]["message"]
    last = EVENT.validate_python(served.post(RESPONSES, stream=True, **fields)[-1])
    assert (last.type, last.response.status) == ("response.failed", "failed")
    assert "on purpose" in last.response.error.message


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_hangs_up_frees_its_sequence(served, stream):
    with served.unread(RESPONSES, input="Rain?", stream=stream, **SLOW):  # Left alone, it would take 20 s.
        wait_for(lambda: served.metric("kv_cache_usage_perc"))
    wait_for(served.is_idle, 10)


def test_a_response_that_a_pause_aborts_is_incomplete(served):
    with served.stream(RESPONSES, input="Rain?", seed=0, **SLOW) as response:
        lines = response.iter_lines()
        start = [next(lines) for _ in range(15)]
        served.http.post("/pause")
        served.http.post("/resume")
        last = EVENT.validate_python(named_events([*start, *lines])[-1])
    assert (last.type, last.response.incomplete_details.reason) == ("response.incomplete", None)


def test_each_route_goes_on_after_a_crash(served):
    slow = {**ASKING, **SLOW, "max_output_tokens": len(CALLING)}
    chat = {"messages": QUESTION, "tools": TOOLS, "forced_token_ids": CALLING, "seed": 0}
    questions = [{"type": "predicate", "instructions": f"{number}? " * 60} for number in range(40)]
    restarts = served.metric("engine_restarts_total")
    with (
        ThreadPoolExecutor() as pool,
        served.stream(RESPONSES, **slow) as response,
        served.stream(CHAT, **chat, vllm_xargs=SLOW["vllm_xargs"]) as chatting,
    ):
        lines = response.iter_lines()
        start = [next(lines) for _ in range(21)]
        deciding = pool.submit(served.post, "/v1/decisions", input="Rain?", questions=questions)
        wait_for(lambda: served.metric("num_requests_running") + served.metric("num_requests_waiting") > 2)
        served.engine().kill()
        last, chunks = named_events([*start, *lines])[-1], events(chatting.iter_lines())
        assert (
            deciding.result()["answers"] == served.post("/v1/decisions", input="Rain?", questions=questions)["answers"]
        )
    assert served.metric("engine_restarts_total") == restarts + 1
    assert repeating(last["response"]) == repeating(served.post(RESPONSES, **slow | {"vllm_xargs": None}))
    calls = [call for chunk in chunks for call in chunk["choices"][0]["delta"].get("tool_calls", ())]
    expected = served.post(CHAT, **chat)["choices"][0]["message"]["tool_calls"]
    assert calls == [{"index": index, **call} for index, call in enumerate(expected)]


def test_a_batch_file_gets_the_servers_answers(served, tiny_thinker, tmp_path):
    deciding = {"input": "Rain?", "questions": [{"type": "predicate", "instructions": "Wet?"}]}
    bodies = [(RESPONSES, ASKING), ("/v1/decisions", deciding), (RESPONSES, ASKING | {"previous_response_id": "a"})]
    lines = [{"custom_id": "a", "url": url, "body": body} for url, body in bodies]
    source, target = write_jsonl(tmp_path / "in.jsonl", lines), tmp_path / "out.jsonl"
    OpenAIJob(source, target, EngineArgs(tiny_thinker, return_sampling_mask=True), ["m"], print).run(False)
    response, decision, refused = (json.loads(line) for line in target.read_text().splitlines())

    def without_ids(body):
        return [item | {"id": None} for item in body["output"]]

    assert without_ids(response["response"]["body"]) == without_ids(served.post(RESPONSES, **ASKING))
    assert response["response"]["body"]["sampling_mask"] == [[token] for token in CALLING]
    assert decision["response"]["body"]["answers"] == served.post("/v1/decisions", **deciding)["answers"]
    assert refused["error"]["error"]["param"] == "previous_response_id"
