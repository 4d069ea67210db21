"""Histories, tool choices and requested ids over HTTP."""

import json
import shutil

import pytest
import tokenizers
from helpers import run
from serving import HELLO, ROUTES, serving
from tiny_models import EOS, byte_level_tokenizer, save_tokenizer

COMPLETIONS, CHAT = ROUTES
TOOLS = [{"type": "function", "function": {"name": name}} for name in ("go", "wait")]
ANSWER = {"type": "json_schema", "json_schema": {"name": "answer", "schema": {"const": {"ok": True}}}}
SHORT = {"truncate_prompt_tokens": 30}


def allowing(mode, *tools):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": list(tools)}}


def call_of(name):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {{}}}}\n</tool_call>'


def message_for(server, llm, text, **fields):
    """The reply, if the model writes this text."""
    forced = [*llm.get_tokenizer().encode(text), EOS]
    return server.post(CHAT, tools=TOOLS, forced_token_ids=forced, **SHORT, **fields)["choices"][0]["message"]


def test_a_reply_goes_back_as_the_client_dumps_it_even_if_cut_off(server):
    tool = {"type": "function", "function": {"name": "go", "parameters": {"const": {"to": "the lighthouse"}}}}
    options = {"model": "m", "tools": [tool], "max_tokens": 6, "seed": 0}
    (cut,) = server.openai.chat.completions.create(messages=HELLO, tool_choice=tool, **options).choices
    (call,) = cut.message.tool_calls
    assert cut.finish_reason == "length"
    history = [*HELLO, cut.message.model_dump(), {"role": "tool", "tool_call_id": call.id, "content": "Not JSON"}]
    tokens = server.post(CHAT, messages=history, return_token_ids=True, **options)["prompt_token_ids"]
    assert f'"go", "arguments": {call.function.arguments}' in server.post("/detokenize", tokens=tokens)["prompt"]


def test_allowed_tools(server, llm):
    fields = {"tools": TOOLS, "parallel_tool_calls": False, "n": 6, "seed": 0, **SHORT}
    choices = server.post(CHAT, tool_choice=allowing("required", TOOLS[1]), **fields)["choices"]
    assert [call["function"]["name"] for one in choices for call in one["message"]["tool_calls"]] == ["wait"] * 6
    auto = allowing("auto", TOOLS[1])
    assert message_for(server, llm, call_of("wait"), tool_choice=auto)["content"] is None
    assert message_for(server, llm, call_of("go"), tool_choice=auto)["content"] == call_of("go")
    for wrong in (allowing("auto", {"type": "function", "function": {"name": "run"}}), allowing("required")):
        assert server.post(CHAT, 400, tools=TOOLS, tool_choice=wrong)["error"]["param"] == "tool_choice"


@pytest.mark.parametrize("form", [{"response_format": ANSWER}, {"guided_json": {"const": {"ok": True}}}])
def test_beside_a_format_the_model_answers_or_calls(server, form):
    fields = {"tools": TOOLS, "parallel_tool_calls": False, "n": 24, "seed": 0, "temperature": 50, **SHORT, **form}
    messages = [choice["message"] for choice in server.post(CHAT, **fields)["choices"]]
    answers = [json.loads(message["content"]) for message in messages if "tool_calls" not in message]
    assert 0 < len(answers) < len(messages)
    assert answers == [{"ok": True}] * len(answers)
    assert all(
        json.loads(one["message"]["content"]) for one in server.post(CHAT, tool_choice="none", **fields)["choices"]
    )


def test_calls_whose_tags_are_added_tokens(tiny, tmp_path):
    tokenizer = tokenizers.Tokenizer.from_str(byte_level_tokenizer().to_str())
    tokenizer.add_special_tokens(["<tool_call>"])
    tokenizer.add_tokens(["</tool_call>"])
    save_tokenizer(shutil.copytree(tiny, tmp_path, dirs_exist_ok=True), tokenizer)
    written = {"forced_token_ids": [*tokenizer.encode(call_of("go")).ids, EOS]}
    with serving(tmp_path) as server:
        for fields in (written, {"tool_choice": "required", "parallel_tool_calls": False}):
            (choice,) = server.post(CHAT, tools=TOOLS[:1], seed=0, **fields)["choices"]
            assert (choice["finish_reason"], choice["message"]["tool_calls"][0]["function"]["name"]) == (
                "tool_calls",
                "go",
            )


def test_requested_ids_beside_a_count(server, llm):
    fields = {"logprob_token_ids": [5, 6], "seed": 0, "max_tokens": 3, "return_tokens_as_token_ids": True}
    (choice,) = server.post(COMPLETIONS, prompt=[7, 8, 9], logprobs=5, echo=True, **fields)["choices"]
    tokens, tops = choice["logprobs"]["tokens"], choice["logprobs"]["top_logprobs"]
    assert [list(top) for top in tops[1:]] == [[token, "token_id:5", "token_id:6"] for token in tokens[1:]]
    whole = run(llm, [7, 8, 9], prompt_logprobs=-1).prompt_logprobs
    assert choice["prompt_logprobs"][2]["5"] == vars(whole[2][5])

    (choice,) = server.post(CHAT, logprobs=True, top_logprobs=5, **fields)["choices"]
    for entry in choice["logprobs"]["content"]:
        assert [top["token"] for top in entry["top_logprobs"]] == [entry["token"], "token_id:5", "token_id:6"]
    assert server.post(COMPLETIONS, 400, logprob_token_ids=list(range(129)))["error"]["param"] == "logprob_token_ids"
