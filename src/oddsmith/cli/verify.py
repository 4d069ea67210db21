import dataclasses
import math
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from oddsmith.base.checks import shown
from oddsmith.base.json_data import JsonObject
from oddsmith.cli import options, terminal

if TYPE_CHECKING:
    from oddsmith.verification.report import Difference, Errors, Measurement, Verification


@options.with_flags(engine=options.ENGINE_BESIDE_SAMPLING)
def verify(
    model: options.Model,
    file: Annotated[Path, typer.Argument(help="A batch job's output, or saved OpenAI responses.", show_default=False)],
    requests: Annotated[Path | None, typer.Option(help="The requests, if the responses were saved alone.")] = None,
    mode: Annotated[
        str, typer.Option(help="exact demands the same bits, measure gives the errors, and auto asks the file.")
    ] = "auto",
    max_error: Annotated[
        float | None, typer.Option(help="The largest scaled error that passes. By default, that of 8-bit weights.")
    ] = None,
    as_json: options.AsJson = False,
    *,
    engine: JsonObject,
) -> None:
    """Check that a model gave the outputs in a file. The exit status is 1 unless they pass."""
    from oddsmith import verification

    result = verification.verify(
        model, file, requests=requests, mode=mode, max_error=max_error, use_tqdm=sys.stderr.isatty(), **engine
    )
    if as_json:
        terminal.print_json(_strict(dataclasses.asdict(result)))
    else:
        _print(result)
    raise typer.Exit(not result.passed)


def _strict(value: object) -> object:
    """A claimed value can be anything that a file holds. JSON has no NaN, infinity or bytes."""
    if isinstance(value, dict):
        return {str(key): _strict(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_strict(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    return value if isinstance(value, str | int | None) else str(value)


def _print(result: "Verification") -> None:
    terminal.write(f"{'Passed' if result.passed else 'Failed'}. {result.verdict}\n")
    if result.exact and (difference := result.exact.first_difference):
        _print_difference("First difference", difference)
    if result.measured:
        _print_measurement(result.measured)
    if result.first_unchecked:
        terminal.write(f"\nNot checked: {result.first_unchecked}\n")
    terminal.write("".join(f"\nNote: {note}" for note in result.notes) + "\n" if result.notes else "")


def _print_difference(title: str, difference: "Difference") -> None:
    position = "" if difference.position is None else f", position {difference.position}"
    terminal.write(f"\n{title}: {difference.row}{position}, in {difference.field}\n")
    terminal.write(f"  claimed  {shown(difference.claimed)}\n  actual   {shown(difference.actual)}\n")


def _print_measurement(measured: "Measurement") -> None:
    from oddsmith.verification.precision import REFERENCE_MODEL

    def cells(name: str, errors: "Errors") -> list[str]:
        agreement = "-" if errors.top1_agreement is None else f"{errors.top1_agreement:.1%}"
        sizes = (errors.largest_error, errors.mean_error, errors.scaled_error)
        return [name, *(f"{size:.2g}" for size in sizes), agreement]

    rows = [["Run", "Largest error", "Mean error", "Scaled error", "Top-1 agreement"]]
    rows.append(cells(f"This file, {measured.tokens:,} tokens", measured))
    rows += [cells(name, errors) for name, errors in measured.references.items()]
    terminal.write("\n")
    terminal.print_table(rows, right=range(1, 5))
    terminal.write(f"The other runs are of {REFERENCE_MODEL}. Larger models often lose less to rounding.\n")
    _print_difference("Largest error", measured.worst)
