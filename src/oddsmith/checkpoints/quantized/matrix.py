"""The tensors that together hold one quantised matrix."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NoReturn

from oddsmith.checkpoints.safetensors_file import StoredTensor, lacking
from oddsmith.errors import ModelLoadError


def packed_names(name: str) -> list[str]:
    """Where the formats that pack a weight's codes put them."""
    return [_name_of(part, name) for part in ("qweight", "weight_packed", "weight_blocks")]


def _name_of(part: str, name: str) -> str:
    return name.removesuffix("weight") + part


@dataclass(frozen=True)
class StoredMatrix:
    """Its parts go by their names in a module, such as "weight_scale"."""

    tensors: Mapping[str, StoredTensor]
    name: str
    outputs: int
    inputs: int
    sources: set[str] = field(default_factory=set, init=False)
    """The tensors that have been found as they should be."""

    def dtype(self, part: str) -> str | None:
        """None if there is no such part."""
        stored = self.tensors.get(_name_of(part, self.name))
        return None if stored is None else stored.dtype

    def part(self, part: str, dtypes: Collection[str], *shapes: tuple[int, ...]) -> StoredTensor:
        """It must have one of the types, and one of the shapes."""
        name = _name_of(part, self.name)
        if name not in self.tensors:
            raise lacking(name)
        stored = self.tensors[name]
        if stored.dtype not in dtypes:
            refuse_damaged(stored, f"is stored as {stored.dtype}, where config.json calls for {' or '.join(dtypes)}")
        stored.require_shape(*shapes)
        self.sources.add(name)
        return stored


def refuse_damaged(stored: StoredTensor, fault: str) -> NoReturn:
    raise ModelLoadError(f"{stored.name} {fault}. Download the model again, or quantise it again.")
