"""Options that are declared once, as the fields of a dataclass.

The checks, the command line's flags, the HTTP schema, the resume check and the docs' check all read these declarations.
"""

import dataclasses
import functools
import math
import os
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar, cast

from oddsmith.base import checks as check
from oddsmith.base.json_data import JsonObject


class Kind(NamedTuple):
    """The values that an option takes."""

    plain_type: object
    """Their type on a command line and in JSON, or None if only Python can give them."""
    checked: Callable[[str, object], object]
    """Takes the option's name and a value. Gives the value in its plain form, or refuses it."""


def integer(least: int, most: int = check.INT32_MAX) -> Kind:
    return Kind(int, lambda name, value: check.integer(name, value, least, most))


def number(least: float = -math.inf, most: float = math.inf, *, above: bool = False) -> Kind:
    return Kind(float, lambda name, value: check.number(name, value, least, most, above=above))


def one_of(*choices: str) -> Kind:
    return Kind(str, lambda name, value: check.one_of(name, value, choices))


def _name_or_path(name: str, value: object) -> str:
    text = check.text(name, os.fspath(value) if isinstance(value, os.PathLike) else value)
    return text or check.refuse(name, value, "a string that is not empty")


BOOLEAN = Kind(bool, check.boolean)
COUNT = integer(1)
SIZE = integer(1, 2**63 - 1)
SEED = integer(-(2**63), 2**64 - 1)
NAME_OR_PATH = Kind(str, _name_or_path)
OBJECT = Kind(JsonObject, check.mapping)


@dataclass(frozen=True)
class Option:
    default: object
    kind: Kind
    help: str
    changes_results: bool = True
    """If not, a stopped job may resume with another value."""
    over_http: bool = True
    """For a sampling field: whether request bodies have it under this name."""
    no_effect: bool = False
    """It is vLLM's, and is taken only so that scripts written for vLLM run. vllm_options.toml says why."""
    takes_none: bool = False


def option(default: object, kind: Kind, help: str, **traits: bool) -> Any:
    """A dataclass field. `traits` are the flags of `Option`."""
    declaration = Option(default, kind, help, **traits)
    return dataclasses.field(default=default, repr=not declaration.no_effect, metadata={Option: declaration})


class Options:
    """The base of a dataclass whose fields are declared by `option`."""

    __slots__ = ("_frozen",)

    def __setattr__(self, name: str, value: object) -> None:
        if getattr(self, "_frozen", False):
            raise dataclasses.FrozenInstanceError(f"{name} cannot change once the engine has taken it.")
        super().__setattr__(name, value)


_Options = TypeVar("_Options", bound=Options)


@functools.cache
def declared(cls: type) -> Mapping[str, Option]:
    return {
        field.name: dataclasses.replace(field.metadata[Option], takes_none=type(None) in typing.get_args(field.type))
        for field in dataclasses.fields(cls)
        if Option in field.metadata
    }


def _declared_by(options: Options) -> Mapping[str, Option]:
    return declared(cast(type, type(options)))


def check_values(options: Options) -> None:
    """Replaces each value by its plain form, or refuses it."""
    for name, declaration in _declared_by(options).items():
        value = getattr(options, name)
        if value is declaration.default or (value is None and declaration.takes_none):
            continue
        setattr(options, name, declaration.kind.checked(name, value))


def changed(options: Options) -> JsonObject:
    """The options that are not at their defaults."""
    values = {name: getattr(options, name) for name in _declared_by(options)}
    plain = _plain_values(cast(type, type(options)))
    return {name: value for name, value in values.items() if value != plain[name]}


@functools.cache
def _plain_values(cls: type) -> JsonObject:
    """The defaults, as the class itself settles them."""
    required = [field.name for field in dataclasses.fields(cls) if Option not in field.metadata]
    return dict(vars(cls(*required)))


def freeze(options: _Options) -> _Options:
    object.__setattr__(options, "_frozen", True)
    return options
