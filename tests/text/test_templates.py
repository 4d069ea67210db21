"""Histories as clients send them, on the chat templates that TRL ships."""

import importlib.metadata
import itertools
import json
import random
import re

import pytest

from oddsmith import InvalidRequestError

FOLDER = importlib.metadata.distribution("trl").locate_file("trl/chat_templates")
TEMPLATES = {file.stem: file.read_text() for file in sorted(FOLDER.glob("*.jinja"))}
WORD = re.compile("word[0-9]+x")
USER = {"role": "user", "content": "Rain?"}


def random_history(rng):
    """Each text, name and argument is a word of its own."""
    words = (f"word{number}x" for number in itertools.count())
    parameters = {"type": "object", "properties": {"city": {"type": "string", "description": "A city"}}}
    described = rng.choice([{}, {"description": "Looks it up", "parameters": parameters}])
    tools = [{"type": "function", "function": {"name": next(words), **described}} for _ in range(rng.randrange(3))]

    def message(role, **fields):
        return {"role": role, "content": next(words), **fields}

    def call():
        arguments = json.dumps({"city": next(words)})[: rng.choice([None, None, None, -2])]
        function = {"name": next(words), "arguments": arguments}
        return {"id": f"chatcmpl-tool-{rng.getrandbits(128):x}", "type": "function", "function": function}

    messages = [message(role) for role in ("system", "developer") if rng.random() < 0.4]
    for _ in range(rng.randint(1, 2)):
        messages.append(message("user"))
        if calls := [call() for _ in range(rng.randrange(3))]:
            messages.append(message("assistant", tool_calls=calls) | rng.choice([{}, {"content": ""}]))
            messages += [message("tool", tool_call_id=call["id"]) for call in calls]
        messages.append(message("assistant"))
        if rng.random() < 0.15:
            messages.append(message(rng.choice(["system", "critic"])))
    return [*messages, message("user")] if rng.random() < 0.5 else messages[:-1], tools or None


def by_transformers(tokenizer, messages, **options):
    """It wants parsed arguments. Nothing, if it fails."""
    messages = json.loads(json.dumps(messages))
    try:
        for call in (call for message in messages for call in message.get("tool_calls", ())):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        return tokenizer.apply_chat_template(messages, **options)
    except Exception:
        return ""


@pytest.mark.parametrize("name", TEMPLATES)
def test_nothing_is_dropped_and_what_was_whole_is_unchanged(llm, oracle, name):
    rng = random.Random(name)
    for messages, tools in (random_history(rng) for _ in range(12)):
        options = {"chat_template": TEMPLATES[name], "tools": tools, "add_generation_prompt": True, "tokenize": False}
        words = set(WORD.findall(json.dumps([messages, tools])))
        try:
            prompt = llm.get_tokenizer().apply_chat_template(messages, **options)
        except InvalidRequestError as error:
            prompt, refusal = None, error
        if prompt is None:
            assert "critic" in json.dumps(messages), refusal
            assert refusal.param == "messages"
        else:
            assert set(WORD.findall(prompt)) == words
        theirs = by_transformers(oracle.tokenizer, messages, **options)
        if set(WORD.findall(theirs)) == words:
            assert prompt == theirs


@pytest.fixture
def render(llm):
    def render(template, *messages):
        return llm.get_tokenizer().apply_chat_template(messages, chat_template=template, tokenize=False)

    return render


def calling(id, arguments="{}"):
    call = {"id": id, "type": "function", "function": {"name": "look", "arguments": arguments}}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


def test_roles_that_phi_lacks(render):
    messages = [{"role": "developer", "content": "Be brief."}, USER, calling("a"), {"role": "tool", "content": "No"}]
    assert render(TEMPLATES["phi3"], *messages) == (
        "<|system|>\nBe brief.<|end|>\n<|user|>\nRain?<|end|>\n"
        '<|assistant|>\n<tool_call>\n{"name": "look", "arguments": {}}\n</tool_call><|end|>\n'
        "<|user|>\n<tool_response>\nNo\n</tool_response><|end|>\n</s>"
    )
    with pytest.raises(InvalidRequestError, match="leaves out message 1, whose role is 'critic'"):
        render(TEMPLATES["phi3"], USER, {"role": "critic", "content": "Vague."})


@pytest.mark.parametrize(
    "fields",
    [
        {"content": "No.", "tool_calls": None, "function_call": None, "refusal": None, "audio": None},
        {"content": "No.", "tool_calls": []},
        {"content": None, "refusal": "No."},
        {"content": [{"type": "refusal", "refusal": "No."}]},
    ],
)
def test_replies_as_clients_send_them_back(render, fields):
    plain = render(TEMPLATES["llama3_1"], USER, {"role": "assistant", "content": "No."})
    assert render(TEMPLATES["llama3_1"], USER, {"role": "assistant", **fields}) == plain


def test_the_older_form_of_a_call(render):
    older = {"role": "assistant", "content": None, "function_call": {"name": "look", "arguments": "{}"}}
    newer = render(TEMPLATES["qwen3"], USER, calling("a"), {"role": "tool", "content": "No"})
    assert render(TEMPLATES["qwen3"], USER, older, {"role": "function", "name": "look", "content": "No"}) == newer


def test_call_ids_of_nine_characters_still_pair_up(render):
    template = """{% for m in messages %}{{ m.content }}{% for call in m.tool_calls %}{{ call.function }}{% endfor %}
        {% for id in ([m.tool_call_id] if m.role == 'tool' else m.tool_calls | map(attribute='id')) %}
        {{ '[' + id + ']' if id | length == 9 else raise_exception('Nine, please') }}{% endfor %}{% endfor %}"""
    ids = ["chatcmpl-tool-1", "chatcmpl-tool-2", "abcDEF123"]
    turns = [message for id in ids for message in (calling(id), {"role": "tool", "content": "", "tool_call_id": id})]
    shown = re.findall(r"\[([0-9a-zA-Z]{9})\]", render(template, USER, *turns))
    assert shown[::2] == shown[1::2]
    assert (len(set(shown)), shown[-1]) == (3, "abcDEF123")
