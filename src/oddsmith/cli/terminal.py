"""Everything that the commands print. Text from a model or a user never reaches the terminal as control codes."""

import itertools
import json
import os
import sys
from collections.abc import Container, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from oddsmith.base import portable_math
from oddsmith.display.shades import SHADES
from oddsmith.display.tokens import Token, printable
from oddsmith.errors import InvalidRequestError

if TYPE_CHECKING:
    from oddsmith.outputs import Logprobs

_MOST_ALTERNATIVES = 20


def write(text: str) -> None:
    print(printable(text), end="", flush=True)


def write_aside(text: str) -> None:
    print(printable(text), end="", file=sys.stderr, flush=True)


def print_note(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def print_error(error: object) -> None:
    print_note(f"error: {error}".replace("\n", " "))


def print_json(value: object) -> None:
    is_utf8 = sys.stdout.encoding.lower().startswith("utf")
    write(json.dumps(value, ensure_ascii=not is_utf8, allow_nan=False) + "\n")


def _print_rich(content: object) -> None:
    from rich.console import Console

    # A pipe has no width to wrap at. With NO_COLOR, not even bold is sent.
    console = Console(
        width=None if sys.stdout.isatty() else 10_000, color_system=None if os.environ.get("NO_COLOR") else "auto"
    )
    with console.capture() as captured:
        console.print(content)
    print("".join(f"{line.rstrip()}\n" for line in captured.get().split("\n")[:-1]), end="", flush=True)


def print_table(rows: Sequence[Sequence[str]], right: Container[int]) -> None:
    """The first row has the headings. The columns numbered in `right` are set flush right."""
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False, header_style="bold")
    for number, name in enumerate(rows[0]):
        table.add_column(name, justify="right" if number in right else "left", overflow="fold", min_width=len(name))
    for row in rows[1:]:
        table.add_row(*(Text(printable(cell)) for cell in row))
    _print_rich(table)


def print_logprobs(logprobs: "Logprobs", alternatives: int) -> None:
    """A row for each token."""
    from oddsmith.logprobs import holds_logits

    as_logits, limit = holds_logits(logprobs), _MOST_ALTERNATIVES if alternatives == -1 else alternatives

    def shown(value: float) -> str:
        return f"{value:.2f}" if as_logits else f"{portable_math.exp(value):.1%}"

    numbers = ["logit", "rank"] if as_logits else ["logprob", "prob", "rank"]
    last = logprobs[-1:].arrays  # A prompt's first position has no ids.
    requested = [] if last.top_ranks is None else last.top_ids[0].tolist()
    heading = "requested" if requested else "most likely"
    columns = ["token", *numbers, heading] if limit or requested else ["token", *numbers]
    rows = [columns]
    for position in filter(None, logprobs):
        entries = [position[token] for token in itertools.islice(position, limit + 1)]
        own, best = entries[0], sorted(entries, key=lambda entry: -entry.logprob)[:limit]
        others = [position[token] for token in requested] or best
        cells = {
            "token": repr(own.decoded_token),
            numbers[0]: f"{own.logprob:.4f}",
            "prob": shown(own.logprob),
            "rank": str(own.rank),
            heading: "  ".join(f"{entry.decoded_token!r} {shown(entry.logprob)}" for entry in others),
        }
        rows.append([cells[column] for column in columns])
    print_table(rows, right=range(1, len(numbers) + 1))


def print_shaded(tokens: Sequence[Token]) -> None:
    """Where there is no colour, the text is left as it is."""
    from rich.console import Console
    from rich.text import Text

    if os.environ.get("NO_COLOR") or not Console().color_system:
        write("".join(token.text for token in tokens).removesuffix("\n") + "\n")
        return
    styles = [f"{shade.ink} on {shade.colour}" if shade.colour else "" for shade in SHADES]
    _print_rich(Text.assemble(*((token.visible, styles[token.shade]) for token in tokens)))
    legend = ((f" {shade.label} ", style) for shade, style in zip(SHADES, styles, strict=True))
    _print_rich(Text.assemble("\nProbability: ", *legend))


def check_page(page: Path | None, source: Path | None) -> None:
    """Before the work that it would lose."""
    if page and (page.is_dir() or not page.parent.is_dir()):
        raise InvalidRequestError(f"--html needs a file in a folder that exists, got {page}.")
    if page and source and page.resolve() == source.resolve():
        raise InvalidRequestError(f"{page} is the input. Choose another file for --html.")


def write_page(page: Path, content: str) -> None:
    try:
        page.write_text(content, "utf-8", "backslashreplace")
    except OSError as error:
        raise InvalidRequestError(f"Could not write {page}: {error.strerror}.") from error
    print_note(f"Wrote {page}")
