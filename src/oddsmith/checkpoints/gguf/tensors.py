"""The tensors of a GGUF model, read one at a time."""

import re
from collections import Counter
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import NamedTuple

import numpy as np

from oddsmith.backends.weights import STORAGE_TYPES, BlockWeight, FloatWeight, Weight, rows_of
from oddsmith.base.checks import shown
from oddsmith.checkpoints.gguf.header import StoredTensor
from oddsmith.checkpoints.gguf.model import GgufModel
from oddsmith.checkpoints.gguf.tensor_types import FLOAT_FORMATS
from oddsmith.errors import ModelLoadError

_EXPERT = re.compile(r"(?P<stack>.*_exps)\.(?P<number>\d+)\.(?P<part>weight|bias)")


class InterleavedHeads(NamedTuple):
    """The first heads of a projection, in each of which rows that rotate together have been made neighbours."""

    number: int
    size: int


def read_tensor(tensor: StoredTensor) -> FloatWeight | BlockWeight:
    """Each has a mapping of its own, so its pages stop counting as resident once it is packed."""
    data = np.asarray(np.memmap(tensor.file, np.uint8, "r", tensor.offset, tensor.size))
    if format := FLOAT_FORMATS.get(tensor.type.name):
        return FloatWeight(format, data.view(STORAGE_TYPES[format]).reshape(tensor.shape))
    inputs = tensor.shape[-1]
    matrix = BlockWeight(tensor.type.name, data.reshape(tensor.values // inputs, -1), inputs)
    return matrix if len(tensor.shape) == 2 else FloatWeight("float32", matrix.widened().reshape(tensor.shape))


class GgufTensors:
    """Has the file's names. Expert 3 of the stack `blk.0.ffn_up_exps.weight` is `blk.0.ffn_up_exps.3.weight`."""

    def __init__(self, model: GgufModel, interleaved: Mapping[str, InterleavedHeads]) -> None:
        """`interleaved` has the names of modules, and applies to their weights and biases."""
        self._file, self._tensors, self._interleaved = model.header.file, model.tensors, interleaved
        self._taken = Counter[str]()

    def __contains__(self, name: str) -> bool:
        return _EXPERT.sub(r"\g<stack>.\g<part>", name) in self._tensors

    def take(self, name: str, *shape: int) -> Weight:
        expert = _EXPERT.fullmatch(name)
        tensor = (
            self._expert(f"{expert['stack']}.{expert['part']}", int(expert["number"])) if expert else self._whole(name)
        )
        if _squeezed(tensor.shape) != _squeezed(shape):
            raise self._mismatch(f"{name} has the shape {list(tensor.shape)}, where they call for {list(shape)}")
        weight, heads = read_tensor(tensor._replace(shape=shape)), self._interleaved.get(name.rpartition(".")[0])
        return _in_halves(weight, heads) if heads else weight

    def take_transposed(self, name: str, outputs: int, inputs: int) -> Weight:
        """Conversion has already turned it."""
        return self.take(name, outputs, inputs)

    def require_all_taken(self, spare: tuple[str, ...]) -> None:
        for name, tensor in self._tensors.items():
            taken = self._taken[name]
            if not taken and not any(fnmatchcase(name, pattern) for pattern in spare):
                raise ModelLoadError(
                    f"{self._file} holds the tensor {shown(name)}, which Oddsmith does not implement for its "
                    "architecture and sizes. Choose a model from docs/gguf.md."
                )
            if taken and name.endswith(("_exps.weight", "_exps.bias")) and taken != tensor.shape[0]:
                raise self._mismatch(f"{name} has {tensor.shape[0]} experts, where they call for {taken}")

    def _whole(self, name: str) -> StoredTensor:
        if name not in self._tensors:
            raise self._mismatch(f"{name} is missing")
        self._taken[name] += 1
        return self._tensors[name]

    def _expert(self, name: str, number: int) -> StoredTensor:
        stack = self._whole(name)
        if len(stack.shape) < 2 or number >= stack.shape[0]:
            raise self._mismatch(f"{name} has the shape {list(stack.shape)}, with no room for expert {number}")
        expert = stack._replace(shape=stack.shape[1:])
        return expert._replace(offset=stack.offset + number * expert.size)

    def _mismatch(self, evidence: str) -> ModelLoadError:
        return ModelLoadError(f"The tensors of {self._file} do not fit its settings: {evidence}. Download it again.")


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    """Conversion drops axes of length 1."""
    return [length for length in shape if length != 1]


def _in_halves(weight: FloatWeight | BlockWeight, heads: InterleavedHeads) -> Weight:
    """The backends rotate a head's first half with its second."""
    order = np.arange(len(weight.data))
    paired = order[: heads.number * heads.size].reshape(heads.number, heads.size // 2, 2)
    order[: paired.size] = paired.transpose(0, 2, 1).flatten()
    return rows_of(weight, order)
