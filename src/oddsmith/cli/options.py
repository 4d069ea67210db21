"""The flags that several commands share. Those of the engine and of sampling derive from their declarations."""

import functools
import inspect
import json
import re
import sys
import types
import typing
from collections.abc import Callable, Container
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from oddsmith.base.files import read_text
from oddsmith.base.json_data import JsonObject
from oddsmith.base.options import declared
from oddsmith.config import EngineArgs
from oddsmith.errors import InvalidRequestError, first_line
from oddsmith.sampling_params import SamplingParams

Model = Annotated[str, typer.Argument(help="A Hugging Face id, a folder or a GGUF file.", show_default=False)]
AsJson = Annotated[bool, typer.Option("--json", help="Print each result as a line of JSON.")]
Html = Annotated[Path | None, typer.Option("--html", help="Also write a self-contained page to this file.")]
StartToken = Annotated[
    bool, typer.Option("--start-token", help="Score the text behind BOS or EOS, as perplexity does.")
]
Turns = Annotated[
    str | None, typer.Option(help="The assistant's turns to score: all, last, or indexes of messages, such as 1,3.")
]
NoBoundaryCorrection = Annotated[
    bool, typer.Option("--no-boundary-correction", help="A word's logprob is the plain sum of its tokens'.")
]


class Flag(NamedTuple):
    kind: object
    """A dict is written as JSON, and a list by repeating the flag."""
    help: str
    hidden: bool = False

    @property
    def is_json(self) -> bool:
        return typing.get_origin(self.kind) is dict


Flags = dict[str, Flag]


def flags_of(options: type, leaving_out: Container[str] = ()) -> Flags:
    flags = {}
    for name, option in declared(options).items():
        kind = option.kind.plain_type
        if isinstance(kind, types.UnionType):  # One value or a list of them.
            kind = typing.get_args(kind)[-1]
        if kind is not None and name not in leaving_out:
            flags[name] = Flag(kind, option.help, hidden=option.no_effect)
    return flags


ENGINE = flags_of(EngineArgs)
# Two names belong to both. In a command that samples, --seed is the request's and --logprobs-mode the engine's.
ENGINE_BESIDE_SAMPLING = flags_of(EngineArgs, leaving_out=["seed"])
SAMPLING = flags_of(SamplingParams, leaving_out=["logprobs_mode"]) | {
    "regex": Flag(str, "The output must match this."),
    "choice": Flag(list[str], "The output must be one of these."),
    "json_schema": Flag(Path, "A file with a JSON Schema that the output must fit."),
    "grammar": Flag(Path, "A file with a Lark or GBNF grammar that the output must fit."),
    "params": Flag(JsonObject, "Fields of SamplingParams."),
}


def spelled(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def parse_json(name: str, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"{spelled(name)} must be JSON: {first_line(error)}.", name) from None


def parse_turns(text: str | None) -> str | list[int] | None:
    if text in (None, "all", "last"):
        return text
    if not re.fullmatch(r"-?[0-9]{1,9}(, *-?[0-9]{1,9})*", text):
        raise InvalidRequestError(f"--turns must be all, last, or indexes of messages such as 1,3; got {text!r}.")
    return list(map(int, text.split(",")))


def refuse_conflicts(*conflicts: tuple[object, str]) -> None:
    """Each is whether some flags conflict, and what to say if they do."""
    for is_found, message in conflicts:
        if is_found:
            raise InvalidRequestError(message)


def _parse_integer(text: str) -> int | str:
    """As in vLLM, 4k is 4000 and 4K is 4096. "auto" is left for the option to take or refuse."""
    if text.lower() == "auto":
        return text
    if size := re.fullmatch(r"(\d+(?:\.\d+)?)([kKmMgGtT])", text):
        number, unit = size.groups()
        power = "kmgt".index(unit.lower()) + 1
        return int(Fraction(number) * (1024**power if unit.isupper() else 1000**power))
    try:
        return int(text)
    except ValueError:
        raise typer.BadParameter(f"{text!r} is not an integer, such as 4096, 4k or 1G.") from None


def _parameter(name: str, flag: Flag, panel: str) -> inspect.Parameter:
    kind, text = flag.kind, flag.help
    if flag.is_json:
        kind, text = str, f"{text} As a JSON object."
    elif typing.get_origin(kind) is list:
        text = f"{text} Repeatable."
    option = typer.Option(help=text, rich_help_panel=panel, show_default=False, hidden=flag.hidden)
    if kind is int:
        kind, option.parser, option.metavar = str, _parse_integer, "<int>"
    annotation = Annotated[kind | None, option]  # type: ignore[valid-type]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _take_given(arguments: JsonObject, flags: Flags) -> JsonObject:
    given = {}
    for name, flag in flags.items():
        if (value := arguments.pop(name)) not in (None, []):
            given[name] = parse_json(name, value) if flag.is_json else value
    return given


def with_flags(**groups: Flags) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Gives a command each group's flags. Those that the user sets arrive as one dict, named after the group."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def run(**arguments: object) -> None:
            given = {group: _take_given(arguments, flags) for group, flags in groups.items()}
            command(**arguments, **given)

        parameters = [own for own in inspect.signature(command).parameters.values() if own.name not in groups]
        for group, flags in groups.items():
            parameters += [_parameter(name, flag, group.capitalize()) for name, flag in flags.items()]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate


def sampling_fields(flags: JsonObject) -> JsonObject:
    """The SAMPLING flags as keywords of SamplingParams, checked before any model is loaded."""
    fields = dict(flags)
    constraint: JsonObject = {name: fields.pop(name) for name in ("regex", "choice") if name in fields}
    for flag, name in (("json_schema", "json"), ("grammar", "grammar")):
        if flag in fields:
            constraint[name] = read_text(fields.pop(flag))
    others = fields.pop("params", {})
    try:
        if constraint:
            fields["structured_outputs"] = {**fields.get("structured_outputs", {}), **constraint}
        SamplingParams(**{"max_tokens": None, **others, **fields})
    except TypeError as error:
        message = f"--params must be a JSON object of SamplingParams fields: {first_line(error)}."
        raise InvalidRequestError(message) from error
    return {**others, **fields}


def over_defaults(defaults: JsonObject, fields: JsonObject, max_tokens: int | None) -> SamplingParams:
    """Flags outrank the model's generation config, which outranks the command's own `max_tokens`."""
    if max_tokens is not None:
        max_tokens = max(max_tokens, fields.get("min_tokens", 0))
    return SamplingParams(**{"max_tokens": max_tokens, **defaults, **fields})


def texts_or_stdin(arguments: list[str] | None) -> list[str]:
    """The last line break of standard input is the shell's doing, and is dropped."""
    if arguments and arguments != ["-"]:
        return arguments
    if not arguments and sys.stdin.isatty():
        raise InvalidRequestError("There is no text. Give it as an argument, or on standard input.")
    return [read_text(None).removesuffix("\n")]
