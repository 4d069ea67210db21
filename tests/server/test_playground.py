"""In real Chromium, against a real server."""

import json
import math
import subprocess
import sys

import pytest
from helpers import first
from playwright.sync_api import expect
from serving import serving

HOSTILE = "<script>alert(1)</script><img src=x onerror=alert(2)> it's $HOME"


def generate(page, **fields):
    for name, value in fields.items():
        page.locator(f"[name={name}]").fill(str(value))
    page.keyboard.press("Control+Enter")


def tokens_when_done(page):
    expect(page.get_by_role("status")).to_contain_text("ended by")
    return page.locator("#output [role=button]")


def test_generate_look_at_alternatives_and_branch(page, server, llm):
    page.goto(server.url)
    page.get_by_label("Regex").check()
    generate(page, prompt="The", seed=2**53 + 1, max_tokens=20, top_k=3, regex="[a-z]{6}[0-9]{4}")
    fields = {"seed": 2**53 + 1, "max_tokens": 20, "top_k": 3, "temperature": 0.8, "top_p": 0.95, "logprobs": -1}
    fields["structured_outputs"] = {"regex": "[a-z]{6}[0-9]{4}"}
    before, after = (first(llm, "The", logprobs_mode=f"{mode}_logprobs", **fields) for mode in ("raw", "processed"))
    tokens = tokens_when_done(page)
    assert "".join(tokens.all_text_contents()) == f"{before.text}</s>"

    # By keyboard, to the last digit: only a replay knows that the grammar wants one there.
    tokens.first.focus()
    for key in ("End", "ArrowLeft", "Enter"):
        page.keyboard.press(key)
    at, rows = len(before.token_ids) - 2, page.locator("#alternatives tr:has(button)")
    expect(rows.first).to_be_visible()
    possible = {}
    for row in rows.all():
        text, shares = json.loads(row.locator("button").text_content()), row.locator(".measure").all_text_contents()
        if shares[1] != "ruled out":
            (possible[text],) = llm.get_tokenizer().encode(text)
            expected = [100 * math.exp(side.logprobs[at][possible[text]].logprob) for side in (before, after)]
            assert [float(share.strip("<%")) for share in shares] == pytest.approx(expected, abs=0.06)
    assert len(possible) == sum(after.logprobs.arrays.full[at] > -math.inf) > 1

    other = next(text for text in possible if text != before.text[-1])
    page.get_by_label(f'Continue from "{other}"').click()
    expect(page.locator("#output")).to_have_text(f"The{before.text[:-1]}{other}</s>")
    page.get_by_role("button", name="Original").click()
    expect(page.locator("#output")).to_have_text(f"The{before.text}</s>")


def test_beams_are_a_tree_with_scores(page, server, llm):
    page.goto(server.url)
    page.get_by_label("Beam search").check()
    generate(page, prompt="The", n=4, max_tokens=6)
    expect(page.locator(".score")).to_have_count(4)
    beams = server.post(
        "/v1/completions", prompt="The", n=4, max_tokens=6, use_beam_search=True, return_token_ids=True
    )["choices"]
    assert sorted(page.locator(".score").all_text_contents()) == [
        f"#{rank} score {beam['score']:.3f}, {beam['finish_reason']}" for rank, beam in enumerate(beams, 1)
    ]
    prefixes = {tuple(beam["token_ids"][: end + 1]) for beam in beams for end in range(len(beam["token_ids"]))}
    expect(page.locator(".tree [class^=shade]")).to_have_count(len(prefixes))


def test_text_stays_text_and_the_copied_code_runs(page, server):
    page.goto(server.url)
    page.get_by_label("Chat", exact=True).check()
    page.get_by_label("Regex").check()
    generate(page, message=HOSTILE, regex=r"<b>[a-z]{5}</b>")
    text = "".join(tokens_when_done(page).all_text_contents()).removesuffix("</s>")
    expect(page.locator("#output")).to_contain_text(HOSTILE)
    page.get_by_role("button", name="Copy as curl").click()
    answer = json.loads(
        subprocess.check_output(["bash", "-c", page.locator("#code").text_content()], stderr=subprocess.DEVNULL)
    )
    assert answer["choices"][0]["message"]["content"] == text
    page.get_by_role("button", name="Copy as Python").click()
    assert (
        subprocess.check_output([sys.executable, "-c", page.locator("#code").text_content()], text=True) == f"{text}\n"
    )
    page.get_by_role("button", name="Keep the reply").click()
    assert page.locator("#history li").all_text_contents() == [f"user: {HOSTILE}", f"assistant: {text}"]
    expect(page.locator("main script, main img, #output b")).to_have_count(0)


@pytest.mark.parametrize(
    ("name", "value"), [("top_p", 7), ("temperature", "0,5"), ("prompt", ""), ("json", "{"), ("regex", "(")]
)
def test_errors_stand_by_their_fields(page, server, name, value):
    page.set_viewport_size({"width": 340, "height": 600})
    page.goto(server.url)
    if name in ("json", "regex"):
        page.locator(f"[value={name}]").check()
    generate(page, **{name: value})
    expect(page.locator(f"label:has([name={name}]) [role=alert]")).to_be_visible()
    expect(page.locator(f"[name={name}]")).to_be_focused()
    assert page.locator("html").bounding_box()["width"] == page.evaluate("document.documentElement.scrollWidth") == 340


def test_an_api_key_and_nothing_from_elsewhere(page, tiny):
    fetched = []
    page.on("request", lambda request: fetched.append(request.url))
    with serving(tiny, "--api-key", "secret") as server:
        page.goto(server.url)
        expect(page.get_by_role("alert")).to_have_text("This server needs an API key.")
        page.get_by_label("API key").fill("secret")
        generate(page, max_tokens=1)
        expect(tokens_when_done(page)).to_have_count(1)
        page.get_by_role("button", name="Copy as curl").click()
        assert "secret" not in page.locator("#code").text_content()
    assert all(url.startswith(server.url) for url in fetched)
