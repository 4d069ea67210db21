"""`oddsmith inspect`, and results in a notebook."""

import os
import pty
import re
import subprocess

import pytest
from helpers import COMMAND, cli, ids, run

from oddsmith import BeamSearchParams, SamplingParams
from oddsmith.display.tokens import Token

HOSTILE = '<script>alert(1)</script> "><img src=x onerror=alert(2)> [bold] \x1b[2J\x1b]0;title\x07 é🦉'
AS_SHOWN = HOSTILE.replace("\x1b", "\\u001b").replace("\x07", "\\u0007")


def in_a_terminal(*arguments, **environment):
    ours, theirs = pty.openpty()
    environment = {**os.environ, "NO_COLOR": "", "TERM": "xterm-256color", "COLUMNS": "200", **environment}
    with (
        subprocess.Popen([*COMMAND, *map(str, arguments)], stdout=theirs, env=environment),
        open(ours, "rb", 0) as screen,
    ):
        os.close(theirs)
        seen = b""
        try:
            while part := screen.read(4096):
                seen += part
        except OSError:  # How a terminal says that the other end has closed.
            pass
    return seen.decode()


def test_a_pipe_gets_the_text_the_perplexity_and_the_worst_tokens(llm, tiny, tmp_path, page):
    output = cli("inspect", tiny, "--worst", 2, "--html", tmp_path / "page.html", stdin=HOSTILE.encode())
    (expected,) = llm.perplexity(HOSTILE, use_tqdm=False)
    text, _, summary, _, _, _, worst, _ = output.splitlines()
    assert (text, "\x1b" in output) == (AS_SHOWN, False)
    assert summary.startswith(f"Perplexity {expected.perplexity:.2f}")
    assert int(worst.split()[0]) == expected.token_logprobs.index(min(expected.token_logprobs))
    page.goto((tmp_path / "page.html").as_uri())
    assert page.locator(".tex2jax_ignore").text_content() == AS_SHOWN
    assert (page.locator("span[title]").count(), page.locator("script, img, [href]").count()) == (
        len(expected.token_ids),
        0,
    )


def test_a_terminal_gets_colours_and_no_other_escape(tiny):
    coloured = in_a_terminal("inspect", tiny, HOSTILE)
    plain = re.sub(r"\x1b\[[0-9;]*m", "", coloured)
    assert ("48;" in coloured, "\x1b" in plain, AS_SHOWN in plain) == (True, False, True)
    assert "\x1b" not in in_a_terminal("inspect", tiny, HOSTILE, NO_COLOR="1")


def test_shades():
    assert [Token("", logprob).shade for logprob in (None, 0, -0.6, -0.8, -3, -5, -7, -float("inf"))] == [
        0,
        0,
        0,
        1,
        2,
        3,
        4,
        4,
    ]


def test_results_draw_themselves(llm, page):
    results = llm.generate([HOSTILE] * 2, SamplingParams(prompt_logprobs=-1, logprobs=3, seed=0), use_tqdm=False)
    scored = llm.perplexity(HOSTILE, use_tqdm=False)
    for result in (results, results[0], results[0].prompt_logprobs, scored, scored[0], run(llm, HOSTILE)):
        page.set_content(result._repr_html_())
        assert AS_SHOWN in page.locator("body").text_content()
        assert not page.locator("script, img").count()
    assert "score" in llm.beam_search("The", BeamSearchParams(2, 3))._repr_html_()
    assert "title=" not in run(llm, "The", logprobs=1, logprobs_mode="raw_logits")._repr_html_()


@pytest.mark.parametrize(
    "fields", [{"logprobs": -1, "prompt_logprobs": -1}, {"logprobs": 20, "n": 50, "detokenize": False}]
)
def test_reprs_are_short(llm, fields):
    output = run(llm, ids(300), max_tokens=40, ignore_eos=True, seed=0, **fields)
    logprobs = output.outputs[0].logprobs
    assert f"{logprobs.arrays.chosen[0]:.3f}" in repr(output)
    assert len(repr(output)) < 2500
    assert len(repr(logprobs) + repr(logprobs.arrays)) < 300
