"""An adapter that has been checked against a model."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Iterator, Mapping
from fnmatch import fnmatchcase

import numpy as np

from oddsmith.backends.weights import FloatWeight, LowRank, Weight, rows_of
from oddsmith.base.checks import shown
from oddsmith.checkpoints.peft_folder import StoredAdapter
from oddsmith.checkpoints.safetensors_file import StoredTensor
from oddsmith.errors import ModelLoadError
from oddsmith.models.architecture import Architecture
from oddsmith.models.layers.parts import Projection
from oddsmith.models.wrappers import text_alone

# How far a saved copy of a row may lie from the model's own, as a share of its length.
_ROUNDING_TO_BFLOAT16, _ROUNDING_TO_CODES = 2**-8, 0.35
_ROWS_AT_ONCE = 4096


@dataclasses.dataclass(frozen=True, eq=False)
class Adapter:
    factors: Mapping[str, LowRank]
    """By the names that the model's description gives its modules."""
    digest: str


def fit_adapter(model: Architecture, stored: StoredAdapter, read_table: Callable[[str], Weight]) -> Adapter:
    """`read_table` gives the model's own embedding or output layer, by the name of its module in the file."""
    named = model.trained_as or model
    wrapped = text_alone(named)  # It may have been trained inside a multimodal model, whatever form this one has.
    shapes = module_shapes(model)

    def own_name(path: str) -> str:
        name = functools.reduce(str.removeprefix, (*wrapped.prefixes, *named.prefixes), path)
        return named.output if name == "lm_head" else name

    factors = {}
    for path, (up, down) in stored.factors.items():
        name, shape = own_name(path), (len(up), down.shape[1])
        if any(fnmatchcase(f"{name}.weight", pattern) for pattern in wrapped.unused) and name not in shapes:
            continue
        _require_shape(path, shape, shapes.get(name))
        factors[name] = LowRank(up, down)
    if not factors:
        raise ModelLoadError("The adapter changes no module of the text model.")

    tables = {named.embedding: model.embedding, named.output: model.output}
    for path, copy in stored.base_copies.items():
        if own_name(path) not in tables:
            raise ModelLoadError(f"The adapter holds {shown(copy.name)}, which is no LoRA factor. Merge it with PEFT.")
        _require_shape(path, copy.shape, shapes[own_name(path)])
        _require_untrained(copy, read_table(tables[own_name(path)]))
    return Adapter(factors, _digest(factors))


def module_shapes(model: Architecture) -> dict[str, tuple[int, ...]]:
    """Of every module that an adapter may change."""
    parts = [*model.token_tables, model.position_table, model.per_layer_embedding, *model.layers]
    projections = [projection for part in parts for projection in _projections_in(part)]
    return {name: (rows, each.inputs) for each in projections for name, rows in each.trained_modules.items()}


def _projections_in(part: object) -> Iterator[Projection]:
    """It enters no list, and so leaves out the experts."""
    if isinstance(part, Projection):
        yield part
    elif dataclasses.is_dataclass(part):
        for field in vars(part).values():
            yield from _projections_in(field)


def _require_shape(path: str, shape: tuple[int, ...], wanted: tuple[int, ...] | None) -> None:
    if wanted is None:
        raise ModelLoadError(
            f"The adapter changes {shown(path)}. This model has no such module, or none that can be adapted: "
            "experts and convolutions cannot, nor modules that conversion to GGUF has reordered."
        )
    if shape != wanted:
        raise ModelLoadError(
            f"The adapter's {path} has shape {list(shape)}, and the model's has {list(wanted)}. "
            "It was trained on another model, or with tokens added."
        )


def _require_untrained(copy: StoredTensor, own: Weight) -> None:
    """PEFT would put the copy in the table's place, so it must be that table, give or take its rounding."""
    tolerance = _ROUNDING_TO_BFLOAT16 if isinstance(own, FloatWeight) else _ROUNDING_TO_CODES
    for first in range(0, own.shape[0], _ROWS_AT_ONCE):
        rows = np.arange(first, min(first + _ROWS_AT_ONCE, own.shape[0]))
        theirs, ours = rows_of(copy.floats(), rows).widened(), rows_of(own, rows).widened()
        is_close = np.linalg.norm(theirs - ours, axis=1) <= tolerance * np.linalg.norm(ours, axis=1) + 1e-6
        if not is_close.all():
            raise ModelLoadError(
                f"The adapter's {copy.name} differs from the model's own, first at token {rows[~is_close][0]}. "
                "It was trained on another model, or that table was trained too. Merge it with PEFT."
            )


def _digest(factors: Mapping[str, LowRank]) -> str:
    digest = hashlib.sha256()
    for name, (up, down) in sorted(factors.items()):
        digest.update(f"{name} {up.shape} {down.shape}".encode() + up.tobytes() + down.tobytes())
    return digest.hexdigest()
