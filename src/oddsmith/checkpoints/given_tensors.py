"""The tensors that a caller hands over for an update: NumPy's, PyTorch's, or those of a folder."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from oddsmith.backends.weights import STORAGE_TYPES, FloatWeight
from oddsmith.base import checks as check
from oddsmith.checkpoints.files import ModelFiles, choose_weights
from oddsmith.checkpoints.safetensors_file import FLOAT_FORMATS, StoredTensor
from oddsmith.checkpoints.tensors import stored_tensors
from oddsmith.errors import InvalidRequestError

WeightSource = str | os.PathLike[str] | Mapping[str, Any] | Iterable[tuple[str, Any]]
"""A folder, or tensors by name."""


def folder_files(path: str | os.PathLike[str]) -> ModelFiles:
    folder = Path(os.path.expanduser(path))
    if not (os.fspath(path) and os.path.isdir(folder)):
        check.refuse("source", os.fspath(path), "a folder that holds a model's weights")
    return ModelFiles(str(folder), folder, weights_name=choose_weights(folder, os.listdir(folder)))


def tensors_of_folder(files: ModelFiles) -> Iterator[tuple[str, object]]:
    return ((stored.name, stored) for stored in stored_tensors(files.weight_files()))


def named_tensors(source: object) -> Iterator[tuple[str, object]]:
    if not isinstance(source, Iterable):
        check.refuse("source", type(source).__name__, "a folder or (name, tensor) pairs, as from named_parameters()")
    for pair in source.items() if isinstance(source, Mapping) else source:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
            check.refuse("each item of source", type(pair).__name__, "a (name, tensor) pair")
        yield pair[0], pair[1]


def as_float_weight(name: str, tensor: object) -> FloatWeight:
    """It may share the caller's memory."""
    torch = sys.modules.get("torch")  # Whoever has one of its tensors has imported it.
    if isinstance(tensor, StoredTensor):
        return tensor.floats() if tensor.dtype in FLOAT_FORMATS else _refuse_type(name, tensor.dtype)
    if torch and isinstance(tensor, torch.Tensor):
        return _from_torch(name, tensor)
    if not isinstance(tensor, np.ndarray):
        check.refuse(check.shown(name), type(tensor).__name__, "a NumPy array or a PyTorch tensor")
    for format, storage in STORAGE_TYPES.items():
        if tensor.dtype.name == format and tensor.dtype.isnative:
            return FloatWeight(format, np.asarray(tensor).view(storage))
    _refuse_type(name, str(tensor.dtype))


def _from_torch(name: str, tensor: Any) -> FloatWeight:
    import torch

    if tensor.is_meta or tensor.layout != torch.strided or hasattr(tensor, "full_tensor"):
        raise InvalidRequestError(
            f"{name} is a meta, sparse or sharded tensor. Give its whole values, as full_tensor() does.", "source"
        )
    if tensor.dtype == torch.bfloat16:
        return FloatWeight("bfloat16", tensor.detach().view(torch.uint16).numpy(force=True))
    if tensor.dtype not in (torch.float16, torch.float32):
        _refuse_type(name, str(tensor.dtype))
    return as_float_weight(name, tensor.numpy(force=True))


def _refuse_type(name: str, dtype: str) -> NoReturn:
    raise InvalidRequestError(f"{name} is {dtype}. An update takes float32, bfloat16 or float16.", "source")
