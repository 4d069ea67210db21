"""What config.json says about a quantised model, and the choice of an encoding for each matrix."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from oddsmith.backends.weights import CodeFormat, Weight, are_copies
from oddsmith.checkpoints.quantization import Quantization
from oddsmith.checkpoints.quantized.codes import BITS
from oddsmith.checkpoints.quantized.matrix import StoredMatrix
from oddsmith.checkpoints.quantized.scales import Tile
from oddsmith.checkpoints.safetensors_file import FLOAT_FORMATS, StoredTensor
from oddsmith.errors import ModelLoadError

_MOST_ENCODINGS = 64
_FLOAT_BITS = 16
_ACTIVATION_TENSORS = frozenset(
    f"{activation}_{kind}"
    for activation in ("input", "output", "activation", "q", "k", "v", "kv", "prob")
    for kind in ("scale", "global_scale", "zero_point")
)


@dataclass(frozen=True)
class Encoding(ABC):
    """One way to store a matrix."""

    format: CodeFormat
    tile: Tile
    act_order: bool = field(default=False, kw_only=True)

    @property
    def label(self) -> str:
        label = f"{self.format}-{self.tile.label}"
        return f"{label}-actorder" if self.act_order else label

    @property
    def is_widened(self) -> bool:
        return self.act_order or not self.tile.is_native

    @abstractmethod
    def read(self, matrix: StoredMatrix) -> Weight:
        """Finds every part before it unpacks any, since the matrix may be in another encoding."""


class Reading(NamedTuple):
    weight: Weight
    sources: set[str]


@dataclass(frozen=True)
class Scheme:
    method: str
    """As vLLM's `quantization` names it."""
    encodings: tuple[Encoding, ...]
    rounds_activations: bool = False
    """The checkpoint asks for that, or for a rounded cache. We round neither."""

    @staticmethod
    def of(method: str, encodings: Iterable[Encoding], rounds_activations: bool = False) -> "Scheme":
        distinct = tuple(dict.fromkeys(encodings))
        if len(distinct) > _MOST_ENCODINGS:
            raise ModelLoadError(
                f"config.json's quantization_config has {len(distinct)} formats, and Oddsmith supports at most "
                f"{_MOST_ENCODINGS}. Use the config.json that came with the weights."
            )
        return Scheme(method, distinct, rounds_activations)

    @property
    def formats(self) -> list[str]:
        return sorted({self._label(encoding) for encoding in self.encodings})

    @property
    def least_bits(self) -> int:
        """That any weight takes, in the files or in memory."""
        return min((BITS[encoding.format] for encoding in self.encodings), default=_FLOAT_BITS)

    @property
    def widened_formats(self) -> list[str]:
        """Those whose weights take 32 bits each in memory."""
        return sorted({self._label(encoding) for encoding in self.encodings if encoding.is_widened})

    def quantization(self) -> Quantization:
        integers = {self._label(one) for one in self.encodings if one.format != "e4m3" and not one.is_widened}
        return Quantization(
            self.method, tuple(self.formats), tuple(sorted(integers)), self.rounds_activations, self._note_on_widening()
        )

    def _note_on_widening(self) -> str | None:
        if not self.widened_formats:
            return None
        return (
            f"No kernel reads {' or '.join(self.widened_formats)}, so those weights are widened to float32. "
            "They stay exact, and take 4 bytes each in memory."
        )

    def _label(self, encoding: Encoding) -> str:
        return f"{self.method}-{encoding.label}"

    def read(self, matrix: StoredMatrix) -> Reading:
        """The tensors' types and shapes say which of the encodings a matrix has.

        The config's patterns would too, but they match the module names of whichever library version wrote them.
        """
        readings: list[Reading] = []
        failures: dict[int, ModelLoadError] = {}
        for encoding in self.encodings:
            attempt = replace(matrix)
            try:
                readings.append(Reading(encoding.read(attempt), attempt.sources))
            except ModelLoadError as error:
                failures.setdefault(len(attempt.sources), error)
        if not readings:
            raise failures[max(failures)]  # The encoding that got furthest knows best what is wrong.
        most = max(len(reading.sources) for reading in readings)
        chosen, *rivals = [reading for reading in readings if len(reading.sources) == most]
        if not all(are_copies(chosen.weight, rival.weight) for rival in rivals):
            raise ModelLoadError(
                f"{matrix.name} fits more than one of {', '.join(self.formats)}, with different values. "
                "Quantise the model with group sizes that are powers of two."
            )
        return chosen

    def can_spare(self, stored: StoredTensor) -> bool:
        """Whether the model computes the same without a tensor that nothing has read."""
        part = stored.name.rpartition(".")[2]
        if part == "bias" and stored.dtype in FLOAT_FORMATS and all(stored.shape):
            return not stored.floats().widened().any()  # AutoGPTQ gives a bias of zeros to modules that have none.
        return self.rounds_activations and part in _ACTIVATION_TENSORS
