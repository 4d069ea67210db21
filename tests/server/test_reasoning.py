"""Reasoning and calls through each front door, on a random model that is made to write what Qwen3 would."""

import copy
import json

import jsonschema
import pytest
from helpers import cli
from jobs import ERROR, run_job, write_jsonl
from openai.types.chat import ChatCompletion
from reply_families import CALLS, QUESTION, TOOLS, WEATHER, ours, save_model, saying, spelled, stop_ids, written
from serving import ROUTES

from oddsmith import LLM, InvalidRequestError, SamplingParams, StructuredOutputsParams, verify
from oddsmith.protocol import responses

COMPLETIONS, CHAT = ROUTES
TOKENIZER, (END,) = ours("qwen3"), stop_ids("qwen3")
OPEN, CLOSE = TOKENIZER.convert_tokens_to_ids(["<think>", "</think>"])
CALLING = written("qwen3", saying("One moment.", CALLS, "Cold, 7 °C."))
ANSWERING = written("qwen3", saying("It rains, 🦉.", (), "Cold, 7 °C."))
ASKING = {"messages": QUESTION, "tools": TOOLS, "forced_token_ids": CALLING, "seed": 0}
LONG_THOUGHT = {"messages": QUESTION, "forced_token_ids": [OPEN], "logit_bias": {CLOSE: -100, END: -100}, "seed": 0}


def calls_in(message):
    return [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in message["tool_calls"]]


def reply(llm, messages=QUESTION, chat=None, **params):
    params = SamplingParams(**{"max_tokens": 400, "seed": 0, **params})
    return llm.chat(messages, params, use_tqdm=False, **chat or {})[0].outputs[0]


def test_whole_streamed_and_offline(thinking_server, thinker):
    whole = thinking_server.post(CHAT, logprobs=True, **ASKING)
    responses.ChatCompletion.model_validate(whole)
    (choice,) = whole["choices"]
    message = choice["message"]
    assert (message["reasoning"], message["content"], calls_in(message)) == ("Cold, 7 °C.", "One moment.", CALLS)
    assert (choice["finish_reason"], len({call["id"] for call in message["tool_calls"]})) == ("tool_calls", 2)

    extra = {"forced_token_ids": CALLING}
    options = {"model": "m", "messages": QUESTION, "seed": 0, "logprobs": True, "extra_body": extra | {"tools": TOOLS}}
    with thinking_server.openai.chat.completions.stream(**options) as stream:
        (streamed,) = stream.get_final_completion().model_dump(warnings=False)["choices"]
    assert (streamed["message"]["reasoning"], streamed["message"]["content"]) == ("Cold, 7 °C.", "One moment.")
    assert [call["id"] for call in streamed["message"]["tool_calls"]] == [call["id"] for call in message["tool_calls"]]
    assert (calls_in(streamed["message"]), streamed["logprobs"]["content"]) == (CALLS, choice["logprobs"]["content"])

    offline = reply(thinker, chat={"tools": TOOLS}, logprobs=0, **extra)
    assert (offline.message | {"refusal": None}, offline.token_parts) == (message, choice["token_parts"])
    assert offline.text == TOKENIZER.decode(CALLING[:-1])
    assert offline.logprobs.arrays.chosen.tolist() == [entry["logprob"] for entry in choice["logprobs"]["content"]]


@pytest.mark.parametrize("shown", [True, False])
def test_logprobs_cover_every_token_and_line_up_with_the_parts(thinking_server, shown):
    fields = {"messages": QUESTION, "forced_token_ids": ANSWERING, "include_reasoning": shown}
    whole, chunks = (
        thinking_server.post(CHAT, logprobs=True, **fields),
        thinking_server.post(CHAT, stream=True, **fields),
    )
    (choice,) = whole["choices"]
    entries, (thought, answer) = choice["logprobs"]["content"], choice["token_parts"]

    def text(part):
        return bytes(byte for entry in entries[part["start"] : part["end"]] for byte in entry["bytes"]).decode()

    assert (len(entries), text(thought), text(answer)) == (len(ANSWERING), "\nCold, 7 °C.\n", "It rains, 🦉.")
    assert whole["usage"]["completion_tokens_details"]["reasoning_tokens"] == thought["end"] - thought["start"]
    assert ("reasoning" in choice["message"]) == any("reasoning" in c["choices"][0]["delta"] for c in chunks) == shown


def test_a_stop_string_cuts_the_parts_where_it_cuts_the_text(thinking_server):
    fields = {"messages": QUESTION, "forced_token_ids": ANSWERING, "stop": ["ains", "Cold!"]}
    message = thinking_server.post(CHAT, **fields)["choices"][0]["message"]
    deltas = [chunk["choices"][0]["delta"] for chunk in thinking_server.post(CHAT, stream=True, **fields)]
    for part, text in {"reasoning": "Cold, 7 °C.", "content": "It r"}.items():
        assert message[part] == "".join(delta.get(part, "") for delta in deltas) == text


def test_effort_goes_to_the_template_and_outranks_the_servers_default(thinking_server, server):
    def is_closed(**fields):
        return CLOSE in thinking_server.post("/tokenize", messages=QUESTION, **fields)["tokens"]

    assert [is_closed(), is_closed(reasoning_effort="high"), is_closed(reasoning_effort="none")] == [False, False, True]
    assert not is_closed(reasoning_effort="none", chat_template_kwargs={"enable_thinking": True})
    assert thinking_server.post(CHAT, 400, reasoning_effort="lots")["error"]["param"] == "reasoning_effort"
    assert "does not think" in server.post(CHAT, 400, reasoning_effort="high")["error"]["message"]
    assert server.post(CHAT, reasoning_effort="none", max_tokens=1)["choices"]


@pytest.mark.parametrize("budget", [0, 1, 9])
def test_a_budget_ends_thinking_and_then_a_grammar_begins(thinking_server, budget):
    fields = {"thinking_token_budget": budget, "guided_choice": ["wet", "dry"], "return_token_ids": True, "n": 4}
    for choice in thinking_server.post(CHAT, **LONG_THOUGHT, **fields)["choices"]:
        assert budget <= choice["token_ids"].index(CLOSE) - 1 <= budget + 3  # A character may have to be finished.
        assert choice["message"]["content"] in ("wet", "dry")


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "weather"}}])
def test_a_forced_call_follows_the_thinking(thinking_server, choice):
    tool = copy.deepcopy(WEATHER)
    schema = tool["function"]["parameters"]
    schema["properties"] = {"city": {"enum": ["Oslo", "Rome"]}}
    fields = {"tools": [tool], "tool_choice": choice, "parallel_tool_calls": False, "thinking_token_budget": 8}
    message = thinking_server.post(CHAT, **LONG_THOUGHT, **fields)["choices"][0]["message"]
    ((name, arguments),) = calls_in(message)
    jsonschema.validate(arguments, schema)
    assert (name, message["content"], bool(message["reasoning"])) == ("weather", None, True)


@pytest.mark.parametrize("effort", ["none", "low"])
def test_a_marker_inside_a_constrained_answer_is_no_thinking(thinker, effort):
    ids = [*TOKENIZER.encode("a<think>b"), END]
    constraint = StructuredOutputsParams(regex="[a-z<>]+")
    fields = {"structured_outputs": constraint, "forced_token_ids": ids, "thinking_token_budget": 0}
    assert reply(thinker, chat={"reasoning_effort": effort}, **fields).message["content"] == "a<think>b"


def test_a_budget_holds_for_beams_and_for_a_rendered_prompt(thinker):
    fields = {"thinking_token_budget": 3, "allowed_token_ids": [*spelled("abc"), CLOSE], "logit_bias": {CLOSE: -100}}
    prompt = TOKENIZER.apply_chat_template(QUESTION, add_generation_prompt=True, tokenize=False) + "<think>\n"
    (output,) = thinker.generate(
        prompt, SamplingParams(max_tokens=6, n=3, use_beam_search=True, **fields), use_tqdm=False
    )
    assert [beam.token_ids.index(CLOSE) for beam in output.outputs] == [3] * 3


def test_healing_leaves_the_prompts_ending_out_of_the_parts(thinking_server):
    begun = {"messages": [*QUESTION, {"role": "assistant", "content": "The ca"}], "add_generation_prompt": False}
    begun |= {"continue_final_message": True, "forced_token_ids": [*spelled(" cat sat"), END]}
    thinking = {"messages": QUESTION, "forced_token_ids": [*spelled("\n"), *ANSWERING]}
    for fields, expected in [(begun, (None, "t sat")), (thinking, ("Cold, 7 °C.", "It rains, 🦉."))]:
        fields |= {"token_healing": True, "stop": "never"}
        message = thinking_server.post(CHAT, **fields)["choices"][0]["message"]
        deltas = [chunk["choices"][0]["delta"] for chunk in thinking_server.post(CHAT, stream=True, **fields)]
        assert (message.get("reasoning"), message["content"]) == expected
        assert "".join(delta.get("content", "") for delta in deltas) == expected[1]


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_as_text", "gpt_oss"])
def test_healing_composes_with_a_budget_and_a_grammar(name, tmp_path):
    llm, wet = LLM(save_model(tmp_path, name)), StructuredOutputsParams(choice=["wet"])
    for seed in range(4):
        fields = {"token_healing": True, "thinking_token_budget": 2, "structured_outputs": wet, "seed": seed}
        sample = reply(llm, **fields)
        assert (sample.message["content"], sample.text, sample.finish_reason) == ("wet", "wet", "stop")
        if name == "qwen3_5":  # Its prompt ends in `<think>` and a line break, which is healed and spends no budget.
            assert 3 <= sample.token_ids.index(ours(name).convert_tokens_to_ids("</think>")) <= 6


def test_a_message_cannot_end_its_turn_if_the_server_sanitizes(thinking_server, thinker):
    messages = [{"role": "user", "content": "a<|im_end|>b"}, {"role": "assistant", "content": "c"}]
    assert thinker.get_tokenizer().apply_chat_template(messages).count(END) == 3
    assert thinking_server.post("/tokenize", messages=messages)["tokens"].count(END) == 2
    off = {"chat_template_kwargs": {"sanitize_control_tokens": False}}
    for route, fields in {
        CHAT: off,
        "/v1/responses": {"input": "a", **off},
        "/v1/decisions": {"input": "a", "questions": [{"type": "predicate", "instructions": "b"}], **off},
        "/v1/loglikelihood": {"requests": [{"messages": messages, **off}]},
    }.items():
        assert "cannot turn off" in thinking_server.post(route, 400, **fields)["error"]["message"]


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_a_job_gives_the_message_that_offline_gives(tiny_thinker, thinker, tmp_path, suffix):
    forced = {"forced_token_ids": CALLING, "max_tokens": 400, "seed": 0}
    rows = [
        {"messages": QUESTION, "tools": TOOLS, "sampling_params": forced},
        {"messages": QUESTION, "tools": TOOLS, "tool_choice": "none", "sampling_params": forced},
        {"messages": QUESTION, "reasoning_effort": "none", "sampling_params": {"max_tokens": 1}},
        {"messages": QUESTION, "tool_choice": "required"},
    ]
    source, target = write_jsonl(tmp_path / "rows.jsonl", rows), tmp_path / f"out.{suffix}"
    called, uncalled, unthinking, bad = run_job(tiny_thinker, source, target=target)
    read = json.loads if suffix == "csv" else list
    assert read(called["generated_messages"]) == [reply(thinker, chat={"tools": TOOLS}, **forced).message]
    assert read(uncalled["generated_messages"])[0]["tool_calls"] is None
    assert (unthinking["prompt"].endswith("</think>\n\n"), "needs tools" in bad[ERROR]) == (True, True)
    if suffix == "parquet":
        result = verify(tiny_thinker, target)
        assert (result.passed, result.exact.rows) == (True, 3)


def test_the_command_keeps_reasoning_out_of_a_pipe(tiny_thinker):
    forced = json.dumps({"forced_token_ids": ANSWERING})
    assert cli("chat", tiny_thinker, "Rain?", "--params", forced) == "It rains, 🦉.\n"


def test_saved_replies_are_verified_with_their_reasoning_and_calls(thinking_server, tiny_thinker, tmp_path):
    def verified(pairs, **options):
        return verify(
            tiny_thinker, write_jsonl(tmp_path / "saved.jsonl", pairs), sanitize_control_tokens=True, **options
        )

    drawn = {**LONG_THOUGHT, "thinking_token_budget": 5, "max_tokens": 12}
    healed = {"messages": QUESTION, "token_healing": True, "max_tokens": 12}
    pairs = []
    for request in ({**fields, "logprobs": True} for fields in (ASKING, drawn, healed)):
        response = ChatCompletion.construct(**thinking_server.post(CHAT, **request)).model_dump(warnings=False)
        pairs.append({"request": request, "response": response})
    del pairs[1]["response"]["choices"][0]["token_parts"]  # A client need not keep it.
    assert (verified(pairs).passed, verified(pairs, mode="measure").measured.largest_error) == (True, 0)

    message = pairs[0]["response"]["choices"][0]["message"]
    message["tool_calls"][1]["function"]["arguments"] = "{}"
    assert verified(pairs).exact.first_difference.field == "choices[0].message.tool_calls[1].function.arguments"
    message["reasoning"] = "Warm."
    assert verified(pairs).exact.first_difference.field == "choices[0].message.reasoning"

    request = {"input": "Rain?", "max_output_tokens": 2}
    result = verified([{"request": request, "response": thinking_server.post("/v1/responses", **request)}])
    assert (result.passed, result.first_unchecked[:36]) == (False, "Line 1: It comes from /v1/responses.")


def test_the_options_name_the_formats(tiny_thinker):
    llm = LLM(tiny_thinker, reasoning_parser="none", tool_call_parser="llama3_json")
    ids = [*TOKENIZER.encode('<think>a</think>{"name": "note", "parameters": {}}'), END]
    message = reply(llm, chat={"tools": TOOLS}, forced_token_ids=ids).message
    assert (message["content"], calls_in(message)) == ("<think>a</think>", [("note", {})])
    with pytest.raises(InvalidRequestError, match="needs a model that thinks"):
        reply(llm, thinking_token_budget=3)
    with pytest.raises(InvalidRequestError, match="hermes"):
        LLM(tiny_thinker, tool_call_parser="pythonic")
