"""The `oddsmith` command, with a file for each subcommand. The engine is imported only when one runs."""

import sys
from typing import Annotated

import typer

import oddsmith
from oddsmith.cli.batch import batch, run_batch
from oddsmith.cli.chat import chat
from oddsmith.cli.compare import compare
from oddsmith.cli.evaluate import evaluate
from oddsmith.cli.generate import generate
from oddsmith.cli.inspect_text import inspect
from oddsmith.cli.launch_line import LaunchCommand
from oddsmith.cli.score import score
from oddsmith.cli.serve import serve
from oddsmith.cli.terminal import print_error
from oddsmith.cli.verify import verify
from oddsmith.errors import OddsmithError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in (generate, chat, score, inspect, compare, verify, serve, batch, run_batch):
    app.command(no_args_is_help=True, cls=None if command is compare else LaunchCommand)(command)
_PASS_THROUGH = {"allow_extra_args": True, "ignore_unknown_options": True}
app.command("eval", context_settings=_PASS_THROUGH, add_help_option=False)(evaluate)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"oddsmith {oddsmith.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Run open language models, with exact and repeatable probabilities."""


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(prog_name="oddsmith")
    except OddsmithError as error:
        print_error(error)
        sys.exit(1)
    except MemoryError:
        print_error("Out of memory. Lower --kv-cache-memory-bytes, or choose a smaller model.")
        sys.exit(1)
