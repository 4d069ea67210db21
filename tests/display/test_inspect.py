"""`oddsmith inspect` in a terminal, and the `repr` of results."""

import itertools
import os
import pty
import re
import subprocess

import numpy as np
import pytest
from helpers import COMMAND, cli, ids, own_logprobs, run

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


def test_a_pipe_gets_the_text_the_perplexity_and_the_worst_tokens(oracle, tiny):
    output = cli("inspect", tiny, "--worst", 2, stdin=HOSTILE.encode())
    expected = own_logprobs(oracle, oracle.tokenizer.encode(HOSTILE))
    text, _, summary, opening, _, _, _, worst, _ = output.splitlines()
    assert (text, "\x1b" in output) == (AS_SHOWN, False)
    assert float(summary.split()[1].rstrip(",")) == pytest.approx(np.exp(-expected.mean()), rel=1e-3)
    assert opening.startswith("The first token has no score")
    position, *_, share = worst.split("%")[0].split()
    assert (int(position), float(share)) == (
        len(expected) - 3,
        pytest.approx(100 * np.exp(expected[-4:].sum()), rel=0.05),
    )


def test_a_start_token_is_added_on_request_or_by_the_tokenizer_and_named(llm, tiny, sentencepiece):
    (expected,) = llm.perplexity("The cat sat.", use_tqdm=False)
    output = cli("inspect", tiny, "The cat sat.", "--start-token")
    assert f"Perplexity {expected.perplexity:.2f}," in output
    assert "Scored behind <s>," in output
    assert "Scored behind <s>," in cli("inspect", sentencepiece, "The cat sat.")
    assert "Scored behind <s>," in cli("inspect", tiny, "a", "--words")


@pytest.mark.parametrize("text", ["The cat sat.", "a cat sat.", "世界 cat sat.", "\nThe cat sat."])
def test_words_without_a_start_token(server, oracle, text):
    units = server.post("/v1/surprisal", texts=text, start_token=False, boundary_correction=False)["data"][0]["units"]
    assert [unit["text"] for unit in units] == text.split()[0 if text[0].isspace() else 1 :]
    ends = [len(oracle.tokenizer.encode(text[:end])) - 1 for end in (text.index(" cat"), text.index(" sat"), None)]
    expected = own_logprobs(oracle, oracle.tokenizer.encode(text))
    sums = [expected[start:end].sum() for start, end in itertools.pairwise(ends)]
    assert [unit["logprob"] for unit in units[-2:]] == pytest.approx(sums, abs=1e-3)


def test_a_terminal_gets_colours_and_no_other_escape(tiny):
    coloured = in_a_terminal("inspect", tiny, HOSTILE)
    plain = re.sub(r"\x1b\[[0-9;]*m", "", coloured)
    assert ("48;" in coloured, "\x1b" in plain, AS_SHOWN in plain) == (True, False, True)
    assert "\x1b" not in in_a_terminal("inspect", tiny, HOSTILE, NO_COLOR="1")


def test_shades():
    logprobs = [None, 0, -0.6, -0.8, -3, -5, -7, -10, -12, -14, -float("inf")]
    assert [Token("", logprob).shade for logprob in logprobs] == [0, 0, 0, 1, 2, 3, 4, 5, 6, 7, 7]


@pytest.mark.parametrize(
    "fields", [{"logprobs": -1, "prompt_logprobs": -1}, {"logprobs": 20, "n": 50, "detokenize": False}]
)
def test_reprs_are_short(llm, fields):
    output = run(llm, ids(300), max_tokens=40, ignore_eos=True, seed=0, **fields)
    logprobs = output.outputs[0].logprobs
    assert f"{logprobs.arrays.chosen[0]:.3f}" in repr(output)
    assert len(repr(output)) < 2500
    assert len(repr(logprobs) + repr(logprobs.arrays)) < 300
