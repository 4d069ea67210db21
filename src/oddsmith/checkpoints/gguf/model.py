"""A model in GGUF: one file, or the shards that make one."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from oddsmith.backends.weights import NATIVE_BLOCK_FORMATS
from oddsmith.base.checks import in_bytes, shown
from oddsmith.checkpoints.gguf.header import Header, StoredTensor, damaged, read_header
from oddsmith.checkpoints.gguf.tensor_types import FLOAT_FORMATS
from oddsmith.checkpoints.quantization import Quantization
from oddsmith.errors import ModelLoadError

_NOT_MODELS = {
    "adapter": "a LoRA adapter. Merge it into its model with llama-export-lora",
    "imatrix": "an importance matrix, which only serves to quantise a model. Give the model's own file",
    "mmproj": "a projector for images or sound (mmproj). Give the text model's file",
}


@dataclass(frozen=True)
class GgufModel:
    header: Header
    """The first shard's, which has the metadata."""
    tensors: dict[str, StoredTensor]
    """Of all shards."""

    def quantization(self) -> Quantization:
        formats = tuple(sorted({tensor.type.name for tensor in self.tensors.values()} - FLOAT_FORMATS.keys()))
        integer_formats = tuple(name for name in formats if name in NATIVE_BLOCK_FORMATS)
        return Quantization("gguf", formats, integer_formats, note_on_widening=self._note_on_widening())

    def loaded_bytes(self) -> int:
        return sum(map(_loaded_bytes, self.tensors.values()))

    def _note_on_widening(self) -> str | None:
        widened = [tensor for tensor in self.tensors.values() if _is_widened(tensor)]
        if not widened:
            return None
        names = ", ".join(sorted({tensor.type.name for tensor in widened}))
        stored, loaded = sum(tensor.size for tensor in widened), sum(map(_loaded_bytes, widened))
        return (
            f"There is no kernel for {names}, so those weights are widened to float32. That is exact, but takes "
            f"{in_bytes(loaded)} of memory for {in_bytes(stored)} of the file."
        )


def _is_widened(tensor: StoredTensor) -> bool:
    return tensor.type.name not in (*FLOAT_FORMATS, *NATIVE_BLOCK_FORMATS)


def _loaded_bytes(tensor: StoredTensor) -> int:
    return 4 * tensor.values if _is_widened(tensor) else tensor.size


def open_gguf(shards: Sequence[Path]) -> GgufModel:
    """Parses the files once, and again only if they change."""
    statuses = [shard.stat() for shard in shards]
    versions = [(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns) for status in statuses]
    return _opened(tuple(shards), tuple(versions))


@functools.lru_cache(maxsize=2)  # A model, and perhaps another file's tokenizer.
def _opened(shards: tuple[Path, ...], versions: object) -> GgufModel:
    headers = [read_header(shard) for shard in shards]
    _require_model(headers[0])
    tensors: dict[str, StoredTensor] = {}
    for number, header in enumerate(headers):
        _require_place(header, number, len(headers))
        if repeated := tensors.keys() & header.tensors.keys():
            raise damaged(header.file, f"an earlier shard has the tensor {shown(min(repeated))} too")
        tensors |= header.tensors
    expected = headers[0].settings.get("split.tensors.count", len(tensors))
    if expected != len(tensors):
        raise damaged(shards[0], f"split.tensors.count is {shown(expected)}, and there are {len(tensors)} tensors")
    return GgufModel(headers[0], tensors)


def _require_model(header: Header) -> None:
    kind = str(header.settings.get("general.type"))
    if header.settings.get("general.architecture") == "clip":  # Older projectors have no type of their own.
        kind = "mmproj"
    if kind in _NOT_MODELS:
        raise ModelLoadError(f"{header.file} is not a language model, but {_NOT_MODELS[kind]}.")


def _require_place(header: Header, number: int, count: int) -> None:
    """A file that was merged from shards has a count of 0."""
    own_number, own_count = header.settings.get("split.no", 0), header.settings.get("split.count") or 1
    if (own_number, own_count) != (number, count):
        raise ModelLoadError(
            f"{header.file} has split.no = {shown(own_number)} and split.count = {shown(own_count)}, but its name "
            f"makes it shard {number + 1} of {count}. Shards must lie together, named as NAME-00001-of-00003.gguf."
        )
