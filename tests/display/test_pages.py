"""The reports of `inspect` and `compare`, and results in a notebook, in real Chromium at two sizes."""

import numpy as np
import pytest
from browsing import percentage, press
from helpers import cli, own_logprobs, run
from playwright.sync_api import expect
from tiny_models import PROSE

from oddsmith import BeamSearchParams, SamplingParams

HOSTILE = '<script>alert(1)</script> "><img src=x onerror=alert(2)> \x1b[2J 你好'
AS_SHOWN = HOSTILE.replace("\x1b", "\\u001b")
TEXT = f"{PROSE[:600]}{' ' * 90}{HOSTILE}"


@pytest.fixture(scope="module")
def reports(tiny, server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reports")
    cli("inspect", tiny, "--html", folder / "inspect.html", stdin=TEXT.encode())
    flags = ["-a", "quantization=int8", "--input", "-", "--worst", 99, "--html", folder / "compare.html"]
    cli("compare", tiny, server.url, *flags, stdin=HOSTILE.encode())
    return folder


def details_on_show(locator):
    return locator.evaluate("node => getComputedStyle(node, '::after').content")


def test_inspect(page, reports, oracle):
    page.goto((reports / "inspect.html").as_uri())
    assert page.locator(".oddsmith-text").text_content().replace("↵", "") == TEXT.replace(HOSTILE, AS_SHOWN)
    expect(page.locator("script, img")).to_have_count(0)
    character = page.locator(".oddsmith-text span", has_text="你")
    together = own_logprobs(oracle, oracle.tokenizer.encode(TEXT))[-6:-3].sum()
    assert percentage(character.get_attribute("title")) == pytest.approx(100 * np.exp(together), rel=0.05, abs=0)
    expect(character).to_have_class("shade7")
    assert details_on_show(character) == "none"
    press(character)
    assert all(part in details_on_show(character) for part in ("<E4>", "<BD>", "<A0>", "Most likely"))

    link = page.locator("td a").nth(2)
    box = link.bounding_box()
    assert box["x"] + box["width"] < page.viewport_size["width"]
    press(link)
    expect(page.locator(":target")).to_be_in_viewport()
    assert link.text_content() == repr(page.locator(":target").text_content())
    assert "rank" in details_on_show(page.locator(":target"))


def test_compare_against_a_url(page, reports):
    page.goto((reports / "compare.html").as_uri())
    text = page.locator("body").text_content()
    assert all(part in text for part in ("<script>", "at least", "lower bound", "'<E4>' of '你'"))
    assert ("\ufffd" in text, page.locator("script, img").count()) == (False, 0)
    press(page.get_by_role("link", name="'<E4>' of '你'"))
    bar = page.locator(".bars > :has(:target)")
    expect(bar).to_be_in_viewport()
    assert "[你]" in details_on_show(bar)


def test_results_draw_themselves_in_a_notebook(llm, page):
    def show(result):
        page.set_content(f'<meta name="viewport" content="width=device-width">{result._repr_html_()}')

    results = llm.generate([HOSTILE] * 2, SamplingParams(prompt_logprobs=-1, logprobs=3, seed=0), use_tqdm=False)
    scored = llm.perplexity(HOSTILE, use_tqdm=False)
    for result in (run(llm, HOSTILE), scored, scored[0], results, results[0], results[0].prompt_logprobs):
        show(result)
        assert AS_SHOWN in page.locator("body").text_content()
        assert not page.locator("script, img").count()
    character = page.locator("span[title]", has_text="你")
    press(character)
    assert "<E4>" in details_on_show(character)
    assert "score" in llm.beam_search("The", BeamSearchParams(2, 3))._repr_html_()
    assert "title=" not in run(llm, "The", logprobs=1, logprobs_mode="raw_logits")._repr_html_()
