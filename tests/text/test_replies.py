"""Reply formats, against Transformers' parser with the response templates that TRL gives each family."""

import json
import pickle
import random
import time

import pytest
from reply_families import (
    CALLS,
    FAMILIES,
    FOLDER,
    ONE_CALL_A_REPLY,
    QUESTION,
    TOOLS,
    essence,
    ours,
    ours_with,
    parsed,
    prompt_for,
    replies,
    saying,
    spelled,
    stop_ids,
    template_of,
    theirs,
    written,
)
from trl import chat_template_utils as trl

from oddsmith import InvalidRequestError
from oddsmith.frontend.chat import chat_prompt
from oddsmith.text.replies.syntax import Stage

RESPONSE_TEMPLATES = {
    "qwen2_5": trl.qwen3_template,
    "qwen3": trl.qwen3_template,
    "qwen3_as_text": trl.qwen3_template,
    "qwen3_5": trl.qwen3_5_template,
    "llama3": trl.llama3_template,
    "gemma4": trl.gemma4_template,
    "gpt_oss": trl.gptoss_template,
    "lfm2": trl.lfm2_2_5_v3_template,
    "glm": trl.glm4moe_template,
}


def read(name, text, **options):
    """What becomes of a reply that has this text and then stops."""
    return essence(parsed(ours(name), prompt_for(name), [*ours(name).encode(text), stop_ids(name)[0]], **options))


@pytest.mark.parametrize("name", FAMILIES)
def test_two_calls_and_their_results_render_as_in_transformers(name):
    history = list(QUESTION)
    for calls in [[call] for call in CALLS] if name in ONE_CALL_A_REPLY else [CALLS]:
        history.append(message := saying("", calls, "Look it up."))
        for call in message["tool_calls"]:
            history.append(
                {"role": "tool", "tool_call_id": call["id"], "content": f"{call['function']['name']} is done"}
            )
    options = {"tools": TOOLS, "add_generation_prompt": True}
    expected = theirs(name).apply_chat_template(history, return_dict=False, **options)

    for key in ("reasoning", "reasoning_content"):  # As a client sends it: under one name, with arguments as text.
        sent = json.loads(json.dumps(history))
        for message in (message for message in sent if message["role"] == "assistant"):
            thought, *_ = map(message.pop, ["reasoning", "reasoning_content", "thinking"])
            message |= {key: thought, "content": None}
            for call in message["tool_calls"]:
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
        assert ours(name).apply_chat_template(sent, **options) == expected


@pytest.mark.parametrize("name", FAMILIES)
def test_what_the_template_writes_is_read_back_however_the_stream_is_cut(name):
    prompt, rng = prompt_for(name), random.Random(name)
    for message, expected in replies(name):
        ids = written(name, message)
        whole = parsed(ours(name), prompt, ids)
        assert essence(whole) == expected
        places = range(1, len(ids))
        several = (sorted(rng.sample(places, rng.randrange(len(places)))) for _ in range(5))
        for cuts in [places, *([place] for place in places), *several]:
            assert parsed(ours(name), prompt, ids, cuts) == whole


@pytest.mark.parametrize("uses_own", [False, True], ids=["shipped", "checkpoint's own"])
@pytest.mark.parametrize(("name", "template"), RESPONSE_TEMPLATES.items(), ids=RESPONSE_TEMPLATES)
def test_replies_parse_as_in_transformers(name, template, uses_own):
    tokenizer = ours_with(name, response_template=template) if uses_own else ours(name)
    prompt = prompt_for(name, tokenizer)
    shipped = prompt_for(name).turn.format.calls
    assert prompt.turn.format.calls.call in (shipped.call, shipped.other_call)
    for message, _ in replies(name):
        ids = written(name, message)
        expected = theirs(name).parse_response(ids, template, prefix=tokenizer.encode(prompt.text), tools=TOOLS)
        calls = [(call["function"]["name"], call["function"]["arguments"]) for call in expected.get("tool_calls", ())]
        thought = expected.get("reasoning_content") or expected.get("thinking") or ""
        assert essence(parsed(tokenizer, prompt, ids)) == (thought, expected.get("content", ""), calls)


@pytest.mark.parametrize("name", FAMILIES)
def test_any_tokens_stream_as_they_parse_whole(name):
    tokenizer, prompt, rng = ours(name), prompt_for(name), random.Random(name)
    sources = [written(name, message)[:-1] for message, _ in replies(name)]
    for _ in range(25):
        ids = []
        for source in rng.choices(sources, k=3):
            start = rng.choice([0, rng.randrange(len(source))])
            ids += [*source[start : rng.choice([None, rng.randrange(len(source))])], rng.randrange(2, len(tokenizer))]
        ending = rng.choice(["stop", "length"])
        whole = parsed(tokenizer, prompt, ids, ending=ending)
        assert parsed(tokenizer, prompt, ids, range(1, len(ids)), ending) == whole
        assert all(json.loads(part.text) is not None for part in whole if part.kind == "tool_call")
        assert [part.tokens.start for part in whole] == sorted(part.tokens.start for part in whole)


CALL = '<tool_call>\n{"name": "note", "arguments": {"code": "</tool_call>", "s": 1e999}}\n</tool_call>'


@pytest.mark.parametrize("name", ["qwen3", "qwen3_as_text"])
@pytest.mark.parametrize(
    ("text", "reasoning", "content", "calls"),
    [
        (f"Sure. {CALL}\n{CALL}\n", "", "Sure. ", 2),
        (f"{CALL} Done <tool", "", "Done <tool", 1),
        (CALL.removesuffix("</tool_call>"), "", "", 1),
        (CALL[:30], "", CALL[:30], 0),
        (CALL.replace("note", "other"), "", CALL.replace("note", "other"), 0),
        (f"<tool_call>oops</tool_call>{CALL}", "", "<tool_call>oops</tool_call>", 1),
        (f"<think>\nMaybe {CALL}\n</think>\n\nNo.", f"Maybe {CALL}", "No.", 0),
        (f"<think>Maybe {CALL}", f"Maybe {CALL}", "", 0),
        ("  Indented\n", "", "  Indented\n", 0),
    ],
)
def test_what_is_no_call_stays_text(name, text, reasoning, content, calls):
    parts = parsed(ours(name), prompt_for(name), [*ours(name).encode(text), stop_ids(name)[0]])
    assert essence(parts)[:2] == (reasoning, content)
    assert [part.text for part in parts if part.kind == "tool_call"] == ['{"code": "</tool_call>", "s": 1e999}'] * calls


@pytest.mark.parametrize("name", [name for name in FAMILIES if name not in ("qwen3_as_text", "llama3", "gpt_oss")])
def test_markers_in_ordinary_tokens_stay_text(name):
    message, _ = next(replies(name))
    text = ours(name).decode(written(name, message)[:-1])
    reasoning, content, calls = essence(parsed(ours(name), prompt_for(name), [*spelled(text), stop_ids(name)[0]]))
    is_thinking = prompt_for(name).turn.stage is Stage.THINKING
    assert (reasoning, content, calls) == ((text, "", []) if is_thinking else ("", text, []))


def test_gpt_oss_as_its_models_write_it():
    text = (
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary<|message|>One moment.<|end|>"
        '<|start|>assistant<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city":"Oslo"}'
    )
    assert read("gpt_oss", text) == ("Hm.", "One moment.", [("weather", {"city": "Oslo"})])


def test_bare_values_keep_their_indentation_and_take_their_schemas_types():
    values = {"code": "  if x:\n    1", "urgent": "false", "tags": '["1"]'}
    pairs = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    (call,) = read("qwen3_5", f"</think><tool_call>\n<function=note>\n{pairs}</function>\n</tool_call>")[2]
    assert call == ("note", {"code": "  if x:\n    1", "urgent": False, "tags": ["1"]})


@pytest.mark.parametrize("name", ["qwen3_5", "glm"])
def test_bare_values_may_hold_markers(name):
    arguments = {"code": "</function>\n</tool_call>", "tags": ["</parameter>", "</arg_value>"], "urgent": True}
    ids = written(name, saying("", [("note", arguments)], "Hm."))
    assert essence(parsed(ours(name), prompt_for(name), ids)) == ("Hm.", "", [("note", arguments)])


def test_a_call_that_is_cut_short_is_no_call():
    ids = written("qwen3_5", saying("", CALLS[:1], "Hm."))
    for end in range(len(ids) - 12, len(ids) - 1):
        assert essence(parsed(ours("qwen3_5"), prompt_for("qwen3_5"), ids[:end], ending="length"))[2] == []


@pytest.mark.parametrize(
    ("name", "opening", "loop"),
    [
        ("qwen3", "", "<tool_call>x</tool_call>"),
        ("qwen3", "", '<tool_call>{"name": "other"}</tool_call>'),
        ("qwen3_5", "</think><tool_call>\n<function=note>\n", "<parameter=a></function></tool_call>"),
        ("mistral", "", "[TOOL_CALLS]a[ARGS]x"),
    ],
)
def test_a_model_that_is_stuck_in_a_loop_does_not_stall_the_parser(name, opening, loop):
    """Trying each opening with each closing would take minutes."""
    start = time.thread_time()
    _, content, calls = read(name, opening + loop * 1000)
    assert time.thread_time() - start < 5
    assert (content.count(loop), calls) == (1000, [])


def test_parts_name_their_tokens():
    ids = written("qwen3", saying("It rains, 🦉.", CALLS[:1], "Cold."))
    spans = [
        ours("qwen3").decode(ids[part.tokens.start : part.tokens.stop])
        for part in parsed(ours("qwen3"), prompt_for("qwen3"), ids)
    ]
    assert spans[:2] == ["\nCold.\n", "It rains, 🦉."]
    assert spans[2].strip() == '<tool_call>\n{"name": "weather", "arguments": {"city": "Tromsø 🦉", "days": 2}}'


def test_parsers_that_are_named_replace_the_templates():
    tokenizer = ours_with("qwen3")
    tokenizer.reply_formats.override("llama3_json", "none", None)
    ids = [*tokenizer.encode('<think>a</think>{"name": "note", "parameters": {}}'), stop_ids("qwen3")[0]]
    assert essence(parsed(tokenizer, prompt_for("qwen3", tokenizer), ids)) == ("", "<think>a</think>", [("note", {})])
    with pytest.raises(InvalidRequestError, match="needs a response_template"):
        tokenizer.reply_formats.override("hf", None, None)


@pytest.mark.parametrize(
    "template", [7, {"version": 2}, {"start_anchor": "a", "fields": {"content": {"open_pattern": "("}}}]
)
def test_a_broken_response_template_is_reported_and_passed_over(template, caplog):
    assert prompt_for("qwen3", ours_with("qwen3", response_template=template)).turn.format.thinking
    assert "response_template is not used" in caplog.text


def test_no_effort_leaves_every_template_at_its_answer():
    for file in FOLDER.glob("*.jinja"):
        if file.stem.startswith(("qwen3", "gemma4.", "gptoss", "mistral_m", "glm4")) and "training" not in file.stem:
            options = {"chat_template": file.read_text(), "add_generation_prompt": True}
            turn = (
                chat_prompt(ours("qwen3_as_text"), QUESTION, None, {"reasoning_effort": "none"}, **options)
                .at_answer()
                .turn
            )
            assert (turn.stage is not Stage.THINKING, turn.may_think) == (True, False), file.stem


@pytest.mark.parametrize("name", FAMILIES)
def test_sanitized_text_has_no_control_tokens(name):
    controls = f"{FAMILIES[name].special} {FAMILIES[name].added}".split()
    hostile = "a" + "b".join(token for token in controls if token in template_of(name))

    def chat(text):
        call = saying("", [("weather", {"city": text})])
        return [{"role": "user", "content": text}, call, {"role": "tool", "tool_call_id": "call00000", "content": text}]

    def control_ids(text, **options):
        ids = ours(name).apply_chat_template(chat(text), tools=TOOLS, add_generation_prompt=True, **options)
        return [token for token in ids if token in ours(name).convert_tokens_to_ids(controls)]

    assert control_ids(hostile, sanitize_control_tokens=True) == control_ids("Hello")
    if name != "gpt_oss":  # Its template refuses a message with its channels' markers.
        assert control_ids(hostile) != control_ids("Hello")
    options = {"tools": TOOLS, "sanitize_control_tokens": True}
    expected = theirs(name).apply_chat_template(chat(hostile), return_dict=False, **options)
    assert ours(name).apply_chat_template(chat(hostile), **options) == expected


def test_a_tokenizer_still_pickles_after_use():
    prompt = prompt_for("qwen3")
    assert prompt_for("qwen3", pickle.loads(pickle.dumps(ours("qwen3")))).text == prompt.text
