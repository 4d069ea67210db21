"""From the names of a Transformers model's parameters to those of the tensors that the engine loaded.

They differ in their prefixes, and for experts. Transformers stacks those and joins each one's gate and up projections.
A checkpoint may do either, both or neither.
"""

import difflib
import functools
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import NoReturn

import numpy as np

from oddsmith.backends.weights import FloatWeight
from oddsmith.base.checks import shown
from oddsmith.checkpoints.given_tensors import as_float_weight
from oddsmith.checkpoints.overlay import Parameters
from oddsmith.checkpoints.tensors import names_in_stack
from oddsmith.errors import InvalidRequestError
from oddsmith.models.architecture import Architecture

_JOINED, _HALVES = ".gate_up_proj.", (".gate_proj.", ".up_proj.")
_Placed = Iterator[tuple[str, FloatWeight]]


def _refuse(message: str) -> NoReturn:
    raise InvalidRequestError(f"{message} No weight has changed.", "source")


class ParameterNames:
    """For one update. `model` is None if it runs through Transformers, whose names are then the engine's."""

    def __init__(self, model: Architecture | None, parameters: Parameters) -> None:
        self._prefixes = model.prefixes if model else ()
        self._unused = model.unused if model else ()
        self._renamed = model.renamed if model else ()
        self._quantized, self._shapes = parameters.quantized, dict(parameters.shapes)
        for names in parameters.tied:
            shape = next(self._shapes[name] for name in names if name in self._shapes)
            self._shapes |= dict.fromkeys(names, shape)
        self._given: set[str] = set()
        self._halves: dict[str, tuple[str, FloatWeight]] = {}
        """Those that wait for the other half, by the name of the whole."""

    def place(self, given: str, tensor: object) -> _Placed:
        """The engine's tensors that this one replaces."""
        name = functools.reduce(str.removeprefix, self._prefixes, given)
        if any(fnmatchcase(name, pattern) for pattern in self._unused) and name not in self._shapes:
            return
        weight = as_float_weight(given, tensor)
        experts = None if name in self._shapes else names_in_stack(name, weight.shape)
        if experts is None:
            yield from self._module(given, name, weight)
            return
        count = self._count_experts(given, name)
        if len(experts) != count:
            _refuse(f"{given} has {len(experts)} experts, and the model has {count}.")
        for expert, data in zip(experts, weight.data, strict=True):
            yield from self._module(f"Each expert of {given}", expert, FloatWeight(weight.format, data))

    def require_whole(self) -> None:
        for given, _ in self._halves.values():
            _refuse(f"{given} needs its other half: this checkpoint stores gate_proj and up_proj as one tensor.")
        if not self._given:
            _refuse("The update has no tensor that this model uses.")

    def _own(self, name: str) -> str:
        if name in self._shapes:
            return name
        return functools.reduce(lambda name, pair: name.replace(*pair), self._renamed, name)

    def _count_experts(self, given: str, stack: str) -> int:
        start = self._own(stack.rpartition(".")[0]) + "."
        numbers = {name.removeprefix(start).partition(".")[0] for name in self._shapes if name.startswith(start)}
        return len(numbers) or self._refuse_unknown(given, stack)

    def _module(self, given: str, name: str, weight: FloatWeight) -> _Placed:
        halves = [self._own(name.replace(_JOINED, half)) for half in _HALVES]
        whole = functools.reduce(lambda name, half: name.replace(half, _JOINED), _HALVES, name)
        if self._own(name) in self._shapes:
            yield self._checked(given, self._own(name), weight)
        elif all(half in self._shapes for half in halves):
            rows, *others = self._shapes[halves[0]]
            _require_shape(given, weight, (2 * rows, *others))
            for half, data in zip(halves, np.split(weight.data, 2), strict=True):
                yield self._checked(given, half, FloatWeight(weight.format, data))
        elif whole in self._shapes:
            yield from self._half(given, name, whole, weight)
        else:
            self._refuse_unknown(given, name)

    def _half(self, given: str, name: str, whole: str, weight: FloatWeight) -> _Placed:
        rows, *others = self._shapes[whole]
        _require_shape(given, weight, (rows // 2, *others))
        self._note(given, name)
        if whole not in self._halves:
            self._halves[whole] = given, FloatWeight(weight.format, weight.data.copy())
            return
        _, other = self._halves.pop(whole)
        gate, up = (weight, other) if _HALVES[0] in name else (other, weight)
        if gate.format == up.format:
            yield self._checked(given, whole, FloatWeight(gate.format, np.concatenate([gate.data, up.data])))
        else:
            yield self._checked(given, whole, FloatWeight("float32", np.concatenate([gate.widened(), up.widened()])))

    def _checked(self, given: str, name: str, weight: FloatWeight) -> tuple[str, FloatWeight]:
        if name in self._quantized:
            _refuse(
                f"{given} is quantised in this checkpoint, and Oddsmith cannot round floats to that format. "
                'Load the float model, with quantization="int8" if it should be small.'
            )
        _require_shape(given, weight, self._shapes[name])
        self._note(given, name)
        return name, weight

    def _note(self, given: str, name: str) -> None:
        if name in self._given:
            _refuse(f"{given} is given twice.")
        self._given.add(name)

    def _refuse_unknown(self, given: str, name: str) -> NoReturn:
        if "lora_" in name or ".base_layer." in name or name.startswith("base_model."):
            advice = " Merge a PEFT adapter first, and give the base model's names."
        else:
            similar = difflib.get_close_matches(name[:200], self._shapes, n=1)
            advice = f" Did you mean {similar[0]}?" if similar else ""
        _refuse(f"The model has no parameter {shown(given)}.{advice}")


def _require_shape(given: str, weight: FloatWeight, shape: tuple[int, ...]) -> None:
    if weight.shape != shape:
        _refuse(f"{given} has shape {list(weight.shape)}, and the model's has {list(shape)}.")
