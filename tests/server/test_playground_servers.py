"""The playground with a server that wants a key, thinks, has an adapter, hangs and dies."""

import shutil
import signal

import pytest
from browsing import Playground, press, watched
from peft_adapters import save_adapter
from playwright.sync_api import expect
from serving import serving
from tiny_models import TEMPLATE, save_tokenizer

WORDS = "[a-z ]{900}"


@pytest.fixture(scope="module")
def guarded(tiny, tmp_path_factory):
    model, adapter = tmp_path_factory.mktemp("thinking"), tmp_path_factory.mktemp("adapter")
    template = TEMPLATE + "{% if enable_thinking %}<think>{% endif %}"
    save_tokenizer(shutil.copytree(tiny, model, dirs_exist_ok=True), template=template)
    save_adapter(tiny, adapter)
    with serving(model, "--api-key", "secret", "--lora-modules", f"tuned={adapter}", "--max-logprobs", 3) as server:
        server.http.headers["Authorization"] = "Bearer secret"
        yield server


@pytest.fixture
def user(page, guarded):
    page.failures = "401"
    user = Playground(page, guarded.url)
    expect(user.alert).to_have_text("This server needs an API key.")
    return user


def connect(user):
    user.page.get_by_label("API key").fill("secret")
    press(user.button("Connect"))
    expect(user.page.locator("#model")).to_have_text("m")


def test_the_key(user, page, guarded):
    page.get_by_label("API key").fill("wrong")
    user.send()
    expect(user.alert).to_have_text("The server refused this key.")
    page.get_by_label("API key").fill("secret")
    page.locator("#submit").click(delay=150)  # Long enough for the button to move, if anything moved it.
    expect(user.pieces.first).to_be_visible()
    page.reload()
    user.send()
    expect(user.entries).to_have_count(2)
    assert user.run_curl(ODDSMITH_API_KEY="secret")[0]["choices"]
    assert "secret" not in user.code("curl") + user.code("Python") + page.evaluate("JSON.stringify(localStorage)")
    assert all(sent.url.startswith(guarded.url) and "secret" not in sent.url for sent in page.sent)
    assert guarded.http.get("/playground/model", headers={"Authorization": ""}).status_code == 401


def test_thinking_stands_apart_and_an_adapter_can_be_picked(user, page, guarded):
    connect(user)
    user.mode("Chat")
    user.set("Choices", choice="Yes\nNo", model="tuned", reasoning_effort="low", thinking_token_budget=6, seed=1)
    user.send("Well?")
    fields = {"messages": [{"role": "user", "content": "Well?"}], "seed": 1, "temperature": 0.8, "top_p": 0.95}
    fields |= {"reasoning_effort": "low", "thinking_token_budget": 6, "guided_choice": ["Yes", "No"], "logprobs": True}
    tuned, base = (guarded.post("/v1/chat/completions", model=name, **fields)["choices"][0] for name in ("tuned", "m"))
    assert user.texts() == [tuned["message"]["content"]]
    thought = page.locator(".thinking .passage").text_content().replace("↵", "")
    assert thought.strip().endswith("</think>")
    assert letters(thought).startswith(letters(tuned["message"]["reasoning"]))
    assert letters(tuned["message"]["reasoning"]) != letters(base["message"]["reasoning"])
    expect(page.locator(".choices")).to_contain_text("After the first output's thinking")
    user.pick(page.locator(".output > .passage .piece").first)
    assert {name[1] for name in user.rows.locator("button").all_text_contents()} <= {"Y", "N", "\\"}

    user.slow_down()
    user.set("Regex", regex=WORDS, max_tokens=300)
    user.start("And?")
    page.locator("[aria-busy=true] .output > .passage .piece").nth(3).wait_for()
    user.stop_midway()
    assert page.locator(".thinking .passage").last.text_content().strip("↵\n ").endswith("</think>")
    assert user.bodies[-1]["messages"][1] == {key: tuned["message"][key] for key in ("role", "content", "reasoning")}


def letters(text):
    return "".join(filter(str.islower, filter(str.isascii, text)))


@pytest.mark.parametrize("page", ["desktop"], indirect=True)
def test_tokens_of_another_vocabulary_are_not_sent(user, page):
    connect(user)
    user.send()
    page.route("**/playground/model", lambda route: route.fulfill(json=route.fetch().json() | {"vocabularyId": "new"}))
    page.reload()
    press(user.pieces.first)
    expect(user.alert).to_contain_text("the server now has another vocabulary")


def test_a_server_that_hangs_and_then_dies(tabs, guarded):
    """It comes last, since it ends the server."""
    with watched(tabs["desktop"]) as one, watched(tabs["phone"]) as other:
        users = [Playground(page, guarded.url) for page in (one, other)]
        for user in users:
            user.page.failures = "401|ERR_"
            connect(user)
            user.page.clock.install()
            user.slow_down()
            user.set("Regex", regex=WORDS, max_tokens=500)

        def start_both():
            for user in users:
                user.start("The")
            for user in users:
                user.page.locator("[aria-busy=true] .piece").nth(4).wait_for()

        start_both()
        guarded.process.send_signal(signal.SIGSTOP)
        for user in users:
            user.page.wait_for_timeout(100)  # For what was on its way.
            user.page.clock.fast_forward(6000)
            expect(user.alert).to_contain_text("The server has been silent")
            user.stop_midway()
            expect(user.alert).to_have_count(0)
        guarded.process.send_signal(signal.SIGCONT)

        start_both()
        guarded.process.kill()
        for user in users:
            expect(user.alert).to_have_text("The connection to the server was lost before its answer ended.")
            expect(user.status).to_contain_text("cut off")
            press(user.pieces.first)
            expect(user.page.locator("#dock .body")).to_have_text("The server cannot be reached.")
            user.send()
            expect(user.page.locator("#notices")).to_have_text("The server cannot be reached.")
