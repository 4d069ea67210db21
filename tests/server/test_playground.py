"""Prompts, branches and scored text, in real Chromium at two sizes, against a real server."""

import json
import math
import re

import numpy as np
import pytest
from browsing import Playground, percentage, press
from helpers import first, own_logprobs
from playwright.sync_api import expect
from tiny_models import PROSE

HOSTILE = "<script>alert(1)</script><img src=x onerror=alert(2)> it's $HOME"
WORDS = "[a-z ]{900}"
USUAL = {"temperature": 0.8, "top_p": 0.95}


@pytest.fixture
def user(page, server):
    return Playground(page, server.url)


def matching(regex):
    return {"structured_outputs": {"regex": regex}}


def test_alternatives_and_a_tree_of_branches(user, page, llm):
    regex, seed = "[a-z]{6}[0-9]{4}", 2**53 + 1
    user.set("Regex", seed=seed, max_tokens=20, top_k=3, regex=regex)
    user.send("The")
    fields = {"seed": seed, "max_tokens": 20, "top_k": 3, "logprobs": -1, **USUAL, **matching(regex)}
    before, after = (first(llm, "The", logprobs_mode=f"{mode}_logprobs", **fields) for mode in ("raw", "processed"))
    assert user.texts() == [before.text]
    expect(user.pieces.last).to_have_attribute("data-special", "</s>")

    # By keyboard, to the last digit: only a replay knows that the grammar wants one there.
    user.pieces.first.focus()
    for key in ("End", "ArrowLeft", "Enter"):
        page.keyboard.press(key)
    user.rows.first.wait_for()
    at, shown = len(before.token_ids) - 2, user.alternatives()
    offered = [json.loads(name) for name in user.rows.locator("button").all_text_contents()]
    assert len(offered) == sum(shares[1] is not None for shares in shown.values()) < len(shown)
    assert all(text.isdigit() for text in offered)
    for text in offered:
        (token,) = llm.get_tokenizer().encode(text)
        expected = [100 * math.exp(side.logprobs[at][token].logprob) for side in (before, after)]
        assert shown[f'"{text}"'] == pytest.approx(expected, abs=0.06)

    # The last is one that top-k drops, which a branch can take all the same.
    one, other = [text for text in offered if text != before.text[-1]][-2:]
    for text in (other, other, one, other):
        user.branch(page.get_by_label(f'Continue from "{text}"'))
        assert user.texts() == [before.text[:-1] + text]
    expect(page.get_by_label(f'Continue from "{other}"')).to_be_focused()
    user.send("A")
    assert user.entries.locator("span").all_text_contents() == ["A", "The", f'→ "{other}"', f'→ "{one}"']
    user.open(3)
    assert user.texts() == [before.text[:-1] + one]
    expect(page.locator("#results") if page.is_phone else user.entries.nth(3)).to_be_focused()
    user.pane("History")
    press(user.button("Delete").last)
    expect(user.entries).to_have_count(1)


@pytest.mark.parametrize("page", ["desktop"], indirect=True)
@pytest.mark.parametrize("penalty", ["repetition_penalty", "presence_penalty"])
def test_alternatives_after_a_penalty(user, llm, penalty):
    """The first counts the prompt too, so it needs no replay."""
    user.set(seed=0, max_tokens=8, **{penalty: 1.5})
    user.send("the cat sat on the mat")
    fields = {"seed": 0, "max_tokens": 8, penalty: 1.5, "logprobs": -1, "logprobs_mode": "processed_logprobs", **USUAL}
    expected = first(llm, "the cat sat on the mat", **fields).logprobs.arrays.full[-1]
    user.pick(user.pieces.last)
    shown = sorted((after for _, after in user.alternatives().values()), reverse=True)
    assert shown[:5] == pytest.approx(100 * np.exp(np.sort(expected)[::-1][:5]), abs=0.06)


def test_every_field_reaches_the_request(user, page, server):
    numbers = {"max_tokens": 9, "seed": 3, "temperature": 0.5, "top_p": 0.9, "top_k": 7, "min_p": 0.01, "min_tokens": 2}
    numbers |= {"repetition_penalty": 1.1, "presence_penalty": 0.2, "frequency_penalty": 0.3, "no_repeat_ngram_size": 4}
    typed = numbers | {"samples": 2, "stop": ",\n\\n", "bad_words": "cat\ndog", "json": '{"type": "string"}'}
    user.set("Schema", "Token healing", **typed)
    user.send("The")
    common = {"model": "m", "prompt": "The", "stop": [",", "\n"], "bad_words": ["cat", "dog"], "token_healing": True}
    common |= {"structured_outputs": {"json": typed["json"]}, "logprobs": 0, "logprobs_mode": "raw_logprobs"}
    common |= {"stream": True, "return_token_ids": True}
    assert user.bodies == [numbers | common | {"n": 2}]
    names = page.locator(".field [name]").evaluate_all("fields => fields.map(field => field.name)")
    assert set(names) == {*typed, "token_healing"}

    user.set("Beam search", beam_width=3, length_penalty=0.5)
    user.send()
    for name in ("seed", "temperature", "top_p", "top_k", "min_p"):
        del numbers[name]
    assert user.bodies[1] == numbers | common | {"n": 3, "length_penalty": 0.5, "use_beam_search": True}


def test_stops_limits_and_temperature_0(user, page, llm):
    user.set("Regex", regex="[a-z]{20},[a-z]{20}", stop=",", max_tokens="", temperature=0)
    user.send("The")
    expect(user.status).to_contain_text('ended at ","')
    assert (user.bodies[0]["max_tokens"], page.locator(".piece s").all_text_contents()) == (512, [","])
    user.pick(user.pieces.nth(1))
    shares = [after for _, after in user.alternatives().values() if after is not None]
    assert sorted(shares) == [0] * (len(shares) - 1) + [100]
    expect(user.rows.filter(has_text="100%").locator("button")).to_have_attribute("aria-current", "true")

    user.set(regex=WORDS, max_tokens=3)
    user.send()
    user.set(max_tokens=6)
    user.pick(user.pieces.last)
    user.branch(user.rows.locator("[aria-current]"))
    assert user.texts() == [first(llm, "The", temperature=0, max_tokens=9, **matching(WORDS)).text]


def test_samples_side_by_side(user, page, llm):
    user.set("Regex", regex=WORDS, samples=3, seed=5, max_tokens=6)
    user.send("The")
    fields = {"max_tokens": 6, **USUAL, **matching(WORDS)}
    assert user.texts() == [first(llm, "The", seed=seed, **fields).text for seed in (5, 6, 7)]
    boxes = [output.bounding_box() for output in page.locator(".output").all()]
    assert len({box["x" if page.is_phone else "y"] for box in boxes}) == 1
    user.pick(page.locator(".output").last.locator(".piece").nth(2))
    user.branch(user.rows.locator("[aria-current]"))
    assert user.texts() == [first(llm, "The", seed=7, **fields | {"max_tokens": 9}).text]


def test_beams_are_a_tree_whose_tokens_can_be_picked(user, page, server, llm):
    user.set("Beam search", "Regex", regex=WORDS, max_tokens=5)
    user.send("The")
    fields = {"prompt": "The", "n": 4, "max_tokens": 5, "use_beam_search": True, **matching(WORDS)}
    beams = server.post("/v1/completions", return_token_ids=True, **fields)["choices"]
    assert sorted(page.locator(".score").all_text_contents()) == [
        f"#{rank} score {beam['score']:.3f}, at Max tokens" for rank, beam in enumerate(beams, 1)
    ]
    expect(user.pieces).to_have_count(len({tuple(beam["token_ids"][:end]) for beam in beams for end in range(1, 6)}))
    assert user.run_python() == [beam["text"] for beam in beams]

    user.pick(page.locator("li:not(:has(li))", has_text="#3").locator(".piece").last)
    user.branch(user.rows.locator("[aria-current]"))
    fields = {"temperature": 0, "max_tokens": 10, "forced_token_ids": beams[2]["token_ids"], **matching(WORDS)}
    assert user.texts() == [first(llm, "The", **fields).text]
    user.branch(user.rows.locator("button:not([aria-current])").first)
    expect(user.entries).to_have_count(3)


def test_each_choice_has_its_probability(user, page, oracle):
    choices = [" cat", " cat sat", " the"]
    user.set("Choices", choice="\n".join(choices))
    user.send("The")
    assert user.texts()[0] in choices
    encode = oracle.tokenizer.encode
    own = np.exp([own_logprobs(oracle, encode(f"The{text}"))[len(encode("The")) - 1 :].sum() for text in choices])
    own[0] -= own[1]
    for text, probability in zip(choices, own, strict=True):
        shown = page.locator(".choices tr", has_text=f'"{text}"').locator(".measure").all_text_contents()
        expected = [100 * probability, 100 * probability / own.sum()]
        assert list(map(percentage, shown)) == pytest.approx(expected, rel=0.05)
    assert len(user.run_curl()[1]["data"]) == 3


def test_token_healing(user, page, llm):
    user.set("Token healing", "Regex", regex="[a-z]{9}", seed=1)
    user.send("The ca")
    expected = first(llm, "The ca", token_healing=True, seed=1, **USUAL, **matching("[a-z]{9}"))
    assert page.locator(".passage").text_content() == f"The ca{expected.text}"
    assert page.locator(".lead").text_content() == "The"
    user.pick(user.pieces.first)
    assert all(name.startswith('" c') for name in user.rows.locator("button").all_text_contents())


def test_a_character_is_drawn_whole_and_its_parts_as_bytes(user, page):
    user.set("Regex", regex="🍕 你好世界")
    user.send(HOSTILE)
    assert user.pieces.all_text_contents() == [*"🍕 你好世界", ""]
    assert HOSTILE.endswith(page.locator(".lead").text_content().lstrip("…"))
    expect(page.locator("body script, img")).to_have_count(0)
    user.pick(user.pieces.nth(2))
    parts = page.locator("#dock .heading .token")
    assert parts.all_text_contents() == ['"<E4>"', '"<BD>"', '"<A0>"']
    user.pick(parts.last)
    assert user.rows.locator("button").all_text_contents() == ['"<A0>" → 你']
    assert "\ufffd" not in page.locator("body").text_content()


def test_alternatives_open_in_view_under_a_long_prompt(user, page):
    user.set("Regex", regex="( the lighthouse)+", min_tokens=60)
    user.send(PROSE[:800])
    user.pick(user.pieces.last)
    expect(user.rows.first).to_be_in_viewport(ratio=1)
    expect(user.pieces.last).to_be_in_viewport()
    names = user.rows.locator("td:first-child > *")
    assert names.evaluate_all("names => names.every(name => name.scrollWidth <= name.clientWidth)")


def test_score_my_text(user, page, server, oracle, llm):
    text = "The cat 🍕 sat <b>there"
    user.mode("Score my text")
    user.set(max_tokens=4, seed=2)
    user.send(text)
    tokens = oracle.tokenizer.encode(text)
    expected, pizza = own_logprobs(oracle, tokens), len(oracle.tokenizer.encode("The cat "))
    assert page.locator(".passage").text_content() == text
    perplexity = float(user.status.text_content().split()[1])
    assert perplexity == pytest.approx(np.exp(-expected.mean()), rel=1e-3)
    shown = percentage(user.pieces.filter(has_text="🍕").get_attribute("title"))
    assert shown == pytest.approx(100 * np.exp(expected[pizza - 1 : pizza + 3].sum()), rel=0.05, abs=0)

    page.get_by_label("By word").check()
    words = server.post("/v1/surprisal", texts=text, start_token=False)["data"][0]["units"]
    expect(user.pieces).to_have_text(text.split()[1:])
    assert user.run_python() == [[{"index": 0, "units": words}]]
    shown = percentage(user.pieces.first.get_attribute("title"))
    assert shown == pytest.approx(100 * math.exp(words[0]["logprob"]), rel=0.05, abs=0)
    user.pick(user.pieces.filter(has_text="sat"))
    prompt = oracle.tokenizer.encode("The cat 🍕")
    following = oracle.logprobs(prompt)[-1]
    assert next(iter(user.alternatives().values())) == pytest.approx([100 * np.exp(following.max())], abs=0.06)
    for _ in range(2):
        user.branch(user.rows.locator("button").first)
    (body,) = user.bodies
    assert (body["prompt"], body["forced_token_ids"], body["max_tokens"]) == (prompt, [following.argmax()], 5)
    expect(page.locator(".lead")).to_have_text("The cat 🍕")
    user.send("cat " * 600)
    expect(user.alert).to_contain_text("the context holds 512")


def test_code_repeats_what_is_on_show(user, page):
    user.slow_down()
    user.set("Regex", regex=WORDS, samples=2, max_tokens=400)
    user.start(HOSTILE)
    user.stop_midway()
    expect(user.status.first).to_contain_text("stopped")
    user.set(temperature=3, regex="[0-9]+", samples=1, max_tokens=3)
    assert [answer["choices"][0]["text"] for answer in user.run_curl()] == user.texts()
    assert user.run_python() == user.texts()
    expect(user.status.first).to_contain_text("seed")
    user.send()
    expect(page.locator("#code")).to_contain_text("temperature=3")
    expect(page.locator("#dock [role=status]")).to_be_empty()


def test_a_reload_and_back_give_the_same_page(user, page):
    user.set("Beam search", "Regex", regex=WORDS, max_tokens=3)
    user.send("The")
    user.pick(user.pieces.first)

    def view():
        expect(page.locator("#model")).to_have_text("m")
        values = page.locator("input, textarea").evaluate_all("all => all.map(one => [one.value, one.checked])")
        return page.locator("#page").text_content(), values

    before = view()
    page.reload()
    assert view() == before
    page.goto("about:blank")
    page.go_back()
    assert view() == before


def test_errors_stand_by_their_fields(user, page):
    page.failures = "400"
    user.set("Regex")
    for name, wrong, right, message in [
        ("top_p", 7, 1, "top_p must be"),
        ("temperature", "0,5", 1, "must be a number"),
        ("max_tokens", 0, 1, "above 0"),
        ("regex", "(abc", "a", r"^This regex cannot be used: unclosed group, at '\(abc'\.$"),
        ("regex", "a\\", "a", "ends in a backslash"),
    ]:
        user.set(**{name: wrong})
        user.send()
        expect(page.locator(f".field:has([name={name}]) [role=alert]")).to_have_text(re.compile(message))
        expect(page.locator(f"[name={name}]")).to_be_focused()
        page.locator(f"[name={name}]").fill(str(right))
        expect(user.alert).to_have_count(0)
    user.pane("Output")
    user.send("")
    expect(user.alert).to_have_text("Type something first.")
    expect(user.entries).to_have_count(0)


def test_a_chat_simply_continues(user, page, server):
    user.mode("Chat")
    user.set("Regex", regex="<b>[a-z]{5}</b>", system="Be brief.")
    user.send(HOSTILE)
    user.set("Beam search", beam_width=2)
    user.send("Two")
    press(page.locator(".leaf", has_text="#2").get_by_role("button"))
    second = user.run_python()[1]
    user.slow_down()
    user.set("Sample", regex=WORDS, max_tokens=300)
    user.start("Three")
    page.locator("[aria-busy=true] .piece").first.wait_for()
    page.get_by_label("Your message").fill("Four")
    user.stop_midway()
    user.set(max_tokens=2)
    user.send()

    replies, asked = user.texts(), [HOSTILE, "Two", "Three", "Four"]
    contents = [text for turn in zip(asked, replies, strict=True) for text in turn]
    assert (page.locator(".message").all_text_contents(), replies[1]) == (asked, second)
    assert [message["content"] for message in user.bodies[-1]["messages"]] == ["Be brief.", *contents[:-1]]
    assert user.run_curl()[0]["choices"][0]["message"]["content"] == replies[-1]
    expect(page.locator("body script, img, #results b")).to_have_count(0)

    user.pick(user.pieces.nth(4))
    user.branch(user.rows.locator("button:not([aria-current])").first)
    expect(page.locator(".message")).to_have_count(1)
    user.open(4)
    assert user.texts() == replies
    press(user.button("New chat"))
    expect(page.locator(".turn")).to_have_count(0)
    user.send("Anew")
    press(user.button("Try again"))
    user.wait()
    assert [[message["content"] for message in body["messages"]] for body in user.bodies[-2:]] == [
        ["Be brief.", "Anew"]
    ] * 2


def test_a_chat_that_outgrows_the_context(user, page):
    page.failures = "400"
    user.mode("Chat")
    user.set("Regex", regex="[a-z]{5}")
    messages = [letter * 190 for letter in "123"]
    for message in messages:
        user.send(message)
    expect(user.alert).to_have_text("The chat has outgrown the model's context of 512 tokens.")
    expect(page.get_by_label("Your message")).to_have_value(messages[2])
    user.branch(user.button("Leave out the oldest turns, and send"))
    user.send("4")
    assert [message["content"] for message in user.bodies[-1]["messages"][::2]] == [*messages[1:], "4"]
    expect(page.locator(".dropped .message")).to_have_text(messages[:1])
    expect(user.status.last).to_be_in_viewport()
    user.send("5" * 600)
    user.branch(user.button("Leave out the oldest turns, and send"))
    expect(user.alert).to_contain_text("too long for the model's context of 512 tokens, even by itself")
