"""Reads a command line as vLLM would, and hands it on in the one spelling that the command declares."""

import json
import re
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from typer.core import TyperCommand, TyperOption

from oddsmith.base import vllm_options
from oddsmith.base.files import read_text
from oddsmith.base.json_data import JsonObject
from oddsmith.cli.options import spelled
from oddsmith.errors import InvalidRequestError

_SHORT_FLAGS = {
    "-ac": "--attention-config",
    "-asc": "--api-server-count",
    "-cc": "--compilation-config",
    "-dcp": "--decode-context-parallel-size",
    "-dp": "--data-parallel-size",
    "-ep": "--enable-expert-parallel",
    "-O": "--optimization-level",
    "-pcp": "--prefill-context-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-q": "--quantization",
    "-sc": "--speculative-config",
    "-tp": "--tensor-parallel-size",
}
_TAKE_SEVERAL = ("--lora-modules", "--served-model-name", "--api-key", "--logits-processors")
_MODEL, _CONFIG = "--model", "--config"


@dataclass
class _Line:
    flags: dict[str, list[str]] = field(default_factory=dict)
    """Each with its values, in the order in which they were last given. A switch has none."""
    arguments: list[str] = field(default_factory=list)
    unknown: list[str] = field(default_factory=list)
    """Flags that are wrong, or that lack their value. The command's own parser says so."""

    def add(self, flag: str, values: list[str]) -> None:
        self.flags[flag] = self.flags.pop(flag, []) + values


class LaunchCommand(TyperCommand):
    """A command that starts an engine."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = [param for param in self.get_params(ctx) if isinstance(param, TyperOption)]
        own = {flag: not option.is_flag for option in options for flag in (*option.opts, *option.secondary_opts)}
        reader = _Reader(own, has_no_texts=self.name in ("serve", "run-batch"))
        return super().parse_args(ctx, reader.rewritten(args))


class _Reader:
    def __init__(self, own: Mapping[str, bool], has_no_texts: bool) -> None:
        """`own` says of each of the command's flags whether it takes a value.

        Only if the command `has_no_texts` may a flag be cut short, or take several values. Elsewhere, it could
        swallow a prompt or a file's name.
        """
        self._own, self._has_no_texts = own, has_no_texts
        self._takes_value = {_MODEL: True, _CONFIG: True}
        for name, option in vllm_options.table().items():
            self._takes_value[spelled(name)] = not option.is_switch
            if option.is_switch:
                self._takes_value[spelled(f"no_{name}")] = False
        self._takes_value |= own

    def rewritten(self, words: list[str]) -> list[str]:
        line, after_values = self._read(words)
        if line.unknown:
            return line.unknown
        from_file = _Line()
        for path in line.flags.pop(_CONFIG, []):
            self._read_file(Path(path), from_file)
        has_model = line.arguments or _MODEL in {*line.flags, *from_file.flags, *self._own}
        if len(after_values) == 1 and not has_model:
            line.arguments.append(after_values.pop()[1])  # As in `--api-key KEY MODEL`.
        for flag, value in after_values:
            line.flags[flag].append(value)
        if self._has_no_texts and line.arguments:
            from_file.flags.pop(_MODEL, None)
        flags = {flag: values for flag, values in from_file.flags.items() if flag not in line.flags} | line.flags
        if _MODEL not in self._own:
            line.arguments[:0] = flags.pop(_MODEL, [])[-1:]

        rewritten = []
        for flag, values in _with_objects_joined(flags).items():
            if flag not in self._own:
                _accept(flag, values)
            else:
                rewritten += [word for value in values for word in (flag, value)] or [flag]
        return [*rewritten, "--", *line.arguments] if line.arguments else rewritten

    def _read(self, words: list[str]) -> tuple[_Line, list[tuple[str, str]]]:
        """Also gives the further words after a flag that takes several values, each with that flag."""
        line, after_values, left = _Line(), [], deque(words)
        while left:
            word = left.popleft()
            if word == "--":
                line.arguments += left
                break
            if not _is_flag(word):
                line.arguments.append(word)
                continue
            given, equals, value = re.sub(r"^(-[Oio])(?=[^=.])", r"\1=", word).partition("=")
            flag = self._known_as(given)
            takes_value = self._takes_value.get(flag.partition(".")[0])
            if flag == "--hf-token" and not equals and (not left or _is_flag(left[0])):
                continue  # Alone, it asks for the saved token, which is the default.
            if takes_value and (equals or left):
                line.add(flag, [value if equals else left.popleft()])
            elif takes_value is False and not equals:
                line.add(flag, [])
            else:
                line.unknown.append(flag if takes_value is None else word)
                continue
            while self._takes_several(flag) and left and not _is_flag(left[0]):
                after_values.append((flag, left.popleft()))
        return line, after_values

    def _takes_several(self, flag: str) -> bool:
        is_vllms = flag not in self._own and flag not in (_MODEL, _CONFIG) and self._takes_value.get(flag, False)
        return self._has_no_texts and (flag in _TAKE_SEVERAL or is_vllms)

    def _known_as(self, given: str) -> str:
        """A flag may be short, have underscores, or be the start of just one flag. Keys after a dot are kept."""
        name, dot, keys = given.partition(".")
        flag = _SHORT_FLAGS.get(name, name).replace("_", "-")
        if self._has_no_texts and flag not in self._takes_value and flag.startswith("--"):
            longer = [known for known in self._takes_value if known.startswith(flag)]
            flag = longer[0] if len(longer) == 1 else flag
        return flag + dot + keys

    def _read_file(self, path: Path, line: _Line) -> None:
        for key, value in _read_yaml(path).items():
            flag = self._known_as(f"--{key}")
            takes_value = self._takes_value.get(flag.partition(".")[0])
            if takes_value is None or flag == _CONFIG:
                raise InvalidRequestError(f"{path} sets {key!r}, which is not an option here. See --help.", "config")
            if value is None or value == [] or (flag == "--hf-token" and value is True):
                continue
            if takes_value:
                line.add(flag, [_as_text(item) for item in value] if isinstance(value, list) else [_as_text(value)])
            elif not isinstance(value, bool):
                raise InvalidRequestError(f"In {path}, {key} must be true or false.", "config")
            elif value:
                line.add(flag, [])
            elif (opposite := f"--no-{flag.removeprefix('--')}") in self._takes_value:
                line.add(opposite, [])


def _is_flag(word: str) -> bool:
    return word.startswith("-") and word != "-"


def _as_text(value: object) -> str:
    return json.dumps(value, default=str) if isinstance(value, dict | list | bool) else str(value)


def _as_value(text: str) -> object:
    with suppress(ValueError, RecursionError):
        return json.loads("null" if text == "None" else text)
    return text


def _read_yaml(path: Path) -> JsonObject:
    import yaml

    try:
        content = yaml.safe_load(read_text(path))
    except yaml.YAMLError as error:
        # The library's message quotes the line, which may hold a key.
        mark = getattr(error, "problem_mark", None)
        place = f" (see line {mark.line + 1})" if mark else ""
        raise InvalidRequestError(f"{path} is not valid YAML{place}.", "config") from None
    if not isinstance(content, dict | None):
        raise InvalidRequestError(f"{path} must have an option on each line, such as `port: 8000`.", "config")
    return content or {}


def _with_objects_joined(flags: dict[str, list[str]]) -> dict[str, list[str]]:
    """`--flag.a.b 1` is `--flag '{"a": {"b": 1}}'`."""
    joined = {flag: values for flag, values in flags.items() if "." not in flag}
    for dotted in [flag for flag in flags if "." in flag]:
        flag, *outer_keys, key = dotted.split(".")
        whole = inner = _as_value(joined.get(flag, ["{}"])[-1])
        for outer_key in outer_keys:
            inner = inner.setdefault(outer_key, {}) if isinstance(inner, dict) else None
        if not isinstance(inner, dict):
            raise InvalidRequestError(f"{dotted} sets a key in a value that is not a JSON object.")
        inner[key] = _as_value(flags[dotted][-1])
        joined[flag] = [json.dumps(whole)]
    return joined


def _accept(flag: str, values: list[str]) -> None:
    """For a flag that only vLLM has."""
    name = flag.removeprefix("--").replace("-", "_")
    value = _as_value(values[-1]) if values else not name.startswith("no_")
    vllm_options.accept(name.removeprefix("no_"), value, flag)
