"""Pages in real Chromium, and the playground as a user handles it."""

import json
import re
import subprocess
from contextlib import contextmanager

from playwright.sync_api import expect

SIZES = {
    "desktop": {"viewport": {"width": 1280, "height": 760}},
    "phone": {"viewport": {"width": 360, "height": 640}, "is_mobile": True, "has_touch": True},
}
expect.set_options(timeout=20_000)


def open_tab(browser, size):
    page = browser.new_context(**SIZES[size], permissions=["clipboard-read", "clipboard-write"]).new_page()
    page.is_phone, page.faults, page.sent = size == "phone", [], []
    page.on("pageerror", lambda error: page.faults.append(error.stack))
    page.on("console", lambda message: page.faults.append(message.text))
    page.on("dialog", lambda dialog: (page.faults.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda request: page.sent.append(request))
    page.add_init_script("let drawn = 0; crypto.getRandomValues = (seeds) => seeds.fill(++drawn);")
    return page


@contextmanager
def watched(page):
    """Fails on anything in the console. The browser itself logs a failed request: `page.failures` allows those.

    It leaves the tab blank for the next test, since a new one is slow to open.
    """
    page.failures, page.faults, page.sent = None, [], []
    yield page
    width = page.evaluate("document.documentElement.scrollWidth")
    if page.url.startswith("http"):
        page.evaluate("Storage.prototype.setItem = () => {}; localStorage.clear(); sessionStorage.clear()")
    page.unroute_all()
    page.goto("about:blank")
    allowed = f"Failed to load resource: .*({page.failures})"
    assert not [fault for fault in page.faults if not (page.failures and re.match(allowed, fault))]
    assert width <= page.viewport_size["width"]


def press(locator):
    locator.tap() if locator.page.is_phone else locator.click()


def percentage(text):
    return float(re.search(r"([-\d.e]+)%", text)[1])


class Playground:
    def __init__(self, page, url):
        self.page = page
        self.pieces, self.status = page.locator(".piece"), page.locator(".output [role=status]")
        self.alert, self.rows = page.get_by_role("alert"), page.locator("#dock tbody tr")
        self.entries = page.locator("#history .entry")
        page.goto(url)

    @property
    def bodies(self):
        """Of the requests that generate."""
        posted = [request.post_data_json for request in self.page.sent if request.method == "POST"]
        return [body for body in posted if body.get("stream")]

    def slow_down(self):
        """The same tokens, at 10 ms each."""

        def slowly(route):
            route.continue_(post_data=json.dumps(route.request.post_data_json | {"vllm_xargs": {"fault": "slow"}}))

        self.page.route("**/completions", slowly)

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def pane(self, name):
        if self.page.is_phone:
            self.page.locator(f"#panes :text-is('{name}')").tap(force=True)  # It never moves, so there is no wait.

    def mode(self, name):
        self.page.get_by_label(name, exact=True).check()

    def set(self, *options, **fields):
        """`options` are the labels of those to switch on."""
        self.pane("Settings")
        for option in options:
            self.page.get_by_label(option, exact=True).check()
        for name, value in fields.items():
            field = self.page.locator(f"#field-{name}")
            field.select_option(value) if name in ("model", "reasoning_effort") else field.fill(str(value))
        self.pane("Output")

    def drawn(self):
        self.page.evaluate("new Promise(requestAnimationFrame)")

    def wait(self):
        self.drawn()
        self.page.wait_for_selector("#stop:disabled", state="attached")

    def start(self, text=None):
        self.drawn()
        if self.page.get_by_label("Alternatives").count():
            self.page.keyboard.press("Escape")
        if text is not None:
            self.page.locator("#composer textarea").fill(text)
        press(self.page.locator("#submit"))

    def send(self, text=None):
        self.start(text)
        self.wait()

    def stop_midway(self):
        self.page.locator("[aria-busy=true] .piece").nth(4).wait_for()
        press(self.page.locator("#stop"))
        self.wait()

    def pick(self, piece):
        press(piece)
        self.drawn()
        self.rows.first.wait_for()

    def alternatives(self):
        """Each name's percentages, with None for "ruled out"."""
        rows = self.rows.evaluate_all("rows => rows.map(row => [...row.cells].map(cell => cell.textContent))")
        return {name: [None if cell == "ruled out" else percentage(cell) for cell in cells] for name, *cells in rows}

    def branch(self, offer):
        press(offer)
        self.wait()

    def open(self, entry):
        self.pane("History")
        press(self.entries.nth(entry))
        self.drawn()

    def texts(self):
        """Of each output, without its prompt."""
        script = "all => all.map(one => [...one.querySelectorAll('.piece')].map(piece => piece.textContent).join(''))"
        return self.page.locator(".output > .passage").evaluate_all(script)

    def code(self, language):
        press(self.button(f"Copy as {language}"))
        self.drawn()
        expect(self.page.locator("#dock [role=status]")).to_have_text("Copied.")
        code = self.page.locator("#code").text_content()
        assert self.page.evaluate("navigator.clipboard.readText()") == code
        return code

    def run_curl(self, **environment):
        script = "".join(f"{name}={value}\n" for name, value in environment.items()) + self.code("curl")
        output = subprocess.check_output(["bash", "-c", script], stderr=subprocess.DEVNULL, text=True)
        return [json.loads(line) for line in output.split("\n")]

    def run_python(self):
        printed = []
        exec(self.code("Python"), {"print": printed.append})
        return printed
