"""The tensors of a model's safetensors or PyTorch files, read one at a time."""

import functools
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from oddsmith.backends.weights import FloatWeight, Weight
from oddsmith.checkpoints import pytorch_file
from oddsmith.checkpoints.quantized import Scheme
from oddsmith.checkpoints.quantized.matrix import StoredMatrix, packed_names
from oddsmith.checkpoints.safetensors_file import FLOAT_FORMATS, StoredTensor, lacking, tensors_in
from oddsmith.errors import ModelLoadError

_STACK = re.compile(r"(?P<experts>.*\.experts)\.(?P<module>gate_up_proj|down_proj)(?P<part>|_bias|_blocks|_scales)")
_PARTS = {"": "weight", "_bias": "bias", "_blocks": "weight_blocks", "_scales": "weight_scales"}
_MAX_STACK = 4096


def stored_tensors(files: Sequence[Path]) -> Iterator[StoredTensor]:
    for file in files:
        yield from pytorch_file.tensors_in(file) if file.suffix == ".bin" else tensors_in(file)


def names_in_stack(name: str, shape: tuple[int, ...]) -> list[str] | None:
    """Experts that share a tensor, along its first axis, are named as if each were a module of its own."""
    stack = _STACK.fullmatch(name)
    if not (stack and len(shape) > 1 and shape[0] <= _MAX_STACK):
        return None
    return [f"{stack['experts']}.{number}.{stack['module']}.{_PARTS[stack['part']]}" for number in range(shape[0])]


def _unstacked(stored: StoredTensor) -> list[StoredTensor]:
    names = names_in_stack(stored.name, stored.shape)
    if names is None or not stored.is_readable:
        return [stored]
    return [stored.slice(number)._replace(name=name) for number, name in enumerate(names)]


class Tensors:
    def __init__(self, files: Sequence[Path], prefixes: Sequence[str], scheme: Scheme | None = None) -> None:
        self._scheme = scheme
        self._took_quantized = False
        self._unread: dict[str, StoredTensor] = {}
        for stored in stored_tensors(files):
            name = functools.reduce(str.removeprefix, prefixes, stored.name)
            self._unread |= {each.name: each for each in _unstacked(stored._replace(name=name))}

    def __contains__(self, name: str) -> bool:
        return name in self._unread or self._is_quantized(name)

    def take(self, name: str, *shape: int) -> Weight:
        if len(shape) == 2 and self._is_quantized(name):
            return self._take_quantized(StoredMatrix(self._unread, name, shape[0], shape[1]))
        return self._take_floats(name, shape)

    def take_transposed(self, name: str, outputs: int, inputs: int) -> Weight:
        """For a module whose floats are stored as [inputs, outputs]. Quantisers store it like any other."""
        if self._is_quantized(name):
            return self.take(name, outputs, inputs)
        return self._take_floats(name, (inputs, outputs)).transposed()

    def require_all_taken(self, spare: tuple[str, ...]) -> None:
        """A weight that nothing reads means that the model computes something we do not."""
        if self._scheme and self._scheme.encodings and not self._took_quantized:
            raise ModelLoadError(
                f"config.json says that the model is quantised with {self._scheme.method}, but no weight is. "
                "Remove its quantization_config."
            )
        if unused := sorted(name for name in self._unread if not self._is_spare(name, spare)):
            raise ModelLoadError(
                f"The weights hold {unused[0]!r} ({len(unused)} such in all), for which config.json has no place. "
                "Use the config.json that came with the weights."
            )

    def _is_spare(self, name: str, patterns: tuple[str, ...]) -> bool:
        if any(fnmatchcase(name, pattern) for pattern in patterns):
            return True
        return self._scheme is not None and self._scheme.can_spare(self._unread[name])

    def _is_quantized(self, name: str) -> bool:
        if name in self._unread:
            return self._scheme is not None and self._unread[name].dtype not in FLOAT_FORMATS
        return any(packed in self._unread for packed in packed_names(name))

    def _take_floats(self, name: str, shape: tuple[int, ...]) -> FloatWeight:
        if name not in self._unread:
            raise lacking(name)
        stored = self._unread.pop(name)
        stored.require_shape(shape)
        if stored.dtype not in FLOAT_FORMATS:
            raise ModelLoadError(
                f"{name} is stored as {stored.dtype}, which config.json does not call for. "
                "Use a BF16, F16 or F32 checkpoint, or one from docs/quantized-safetensors.md."
            )
        return stored.floats()

    def _take_quantized(self, matrix: StoredMatrix) -> Weight:
        if self._scheme is None or not self._scheme.encodings:
            raise ModelLoadError(
                f"{matrix.name} is quantised, but config.json has no quantization_config that says how. "
                "If the model has a quantize_config.json or quant_config.json, copy that there, with its quant_method."
            )
        weight, sources = self._scheme.read(matrix)
        self._took_quantized = True
        for name in sources:
            del self._unread[name]
        return weight
