"""Everything that the commands print. Text from a model or a user never reaches the terminal as control codes."""

import itertools
import json
import math
import re
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from oddsmith.outputs import Logprobs

# C0 and C1 controls but for tab and newline, and the marks that reverse the direction of text.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_MOST_ALTERNATIVES = 20


def printable(text: str) -> str:
    """Controls become the escapes that JSON has for them."""
    return _CONTROLS.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def write(text: str) -> None:
    print(printable(text), end="", flush=True)


def print_note(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def print_error(error: object) -> None:
    print_note(f"error: {error}".replace("\n", " "))


def print_json(value: Any) -> None:
    is_utf8 = sys.stdout.encoding.lower().startswith("utf")
    write(json.dumps(value, ensure_ascii=not is_utf8, allow_nan=False) + "\n")


def print_logprobs(logprobs: "Logprobs", alternatives: int, *, as_logits: bool = False) -> None:
    """A row for each token."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    def shown(value: float) -> str:
        return f"{value:.2f}" if as_logits else f"{math.exp(value):.1%}"

    table = Table(box=None, pad_edge=False, header_style="bold")
    table.add_column("token", no_wrap=True, max_width=24)
    for name in ["logit", "rank"] if as_logits else ["logprob", "prob", "rank"]:
        table.add_column(name, justify="right", no_wrap=True)
    limit = _MOST_ALTERNATIVES if alternatives == -1 else alternatives
    if limit:
        table.add_column("most likely", overflow="fold")
    for position in filter(None, logprobs):
        entries = [position[token] for token in itertools.islice(position, limit + 1)]
        own, best = entries[0], sorted(entries, key=lambda entry: -entry.logprob)[:limit]
        cells = [repr(own.decoded_token), f"{own.logprob:.4f}", *[shown(own.logprob)] * (not as_logits), str(own.rank)]
        cells += ["  ".join(f"{entry.decoded_token!r} {shown(entry.logprob)}" for entry in best)] * bool(limit)
        table.add_row(*map(Text, cells))
    # A pipe has no width to wrap at.
    console = Console(width=None if sys.stdout.isatty() else 10_000)
    with console.capture() as captured:
        console.print(table)
    print("".join(f"{line.rstrip()}\n" for line in captured.get().split("\n")[:-1]), end="", flush=True)
