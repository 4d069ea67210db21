"""A checkpoint with some or all of its tensors replaced."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from oddsmith.backends.weights import FloatWeight, Weight
from oddsmith.checkpoints.safetensors_file import StoredTensor
from oddsmith.checkpoints.tensor_source import TensorSource

KeptTensor = FloatWeight | StoredTensor
"""The engine's own copy of a tensor, in memory or in a file."""


def as_weight(tensor: KeptTensor) -> FloatWeight:
    return tensor if isinstance(tensor, FloatWeight) else tensor.floats()


@dataclass
class Parameters:
    """The tensors that a loaded model was made from, which are those that an update may replace."""

    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    quantized: set[str] = field(default_factory=set)
    tied: list[tuple[str, ...]] = field(default_factory=list)
    """Each group of names stands for one tensor."""


@dataclass(frozen=True)
class Weights:
    """One version of a model's weights. Version 0 is the checkpoint."""

    version: int = 0
    replaced: Mapping[str, KeptTensor] = field(default_factory=dict)
    """By this update and by those before it."""
    unchanged: frozenset[str] = frozenset()
    """What an updated model still reads from the checkpoint."""

    @property
    def reads_checkpoint(self) -> bool:
        return not self.version or bool(self.unchanged)


class OverlaidTensors:
    """A `TensorSource` of one version, which notes what is taken. It opens the checkpoint only if it must."""

    def __init__(self, open_checkpoint: Callable[[], TensorSource], weights: Weights) -> None:
        self._checkpoint, self._weights = functools.cache(open_checkpoint), weights
        self.taken = Parameters()

    def __contains__(self, name: str) -> bool:
        if not self._weights.version:
            return name in self._checkpoint()
        return name in self._weights.replaced or name in self._weights.unchanged

    def take(self, name: str, *shape: int) -> Weight:
        if name in self._weights.replaced:
            return self._noted(name, shape, as_weight(self._weights.replaced[name]))
        return self._noted(name, shape, self._checkpoint().take(name, *shape))

    def take_transposed(self, name: str, outputs: int, inputs: int) -> Weight:
        if name in self._weights.replaced:
            return self._noted(name, (inputs, outputs), as_weight(self._weights.replaced[name]).transposed())
        return self._noted(name, (inputs, outputs), self._checkpoint().take_transposed(name, outputs, inputs))

    def require_all_taken(self, spare: tuple[str, ...]) -> None:
        if not self._weights.version:  # An update has had its names checked.
            self._checkpoint().require_all_taken(spare)

    def _noted(self, name: str, shape: tuple[int, ...], weight: Weight) -> Weight:
        self.taken.shapes[name] = shape
        if not isinstance(weight, FloatWeight):
            self.taken.quantized.add(name)
        return weight
