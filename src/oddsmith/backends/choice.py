"""Settles which backend and device an engine's options call for."""

import importlib.util
import logging

from oddsmith.backends.interface import Ops
from oddsmith.backends.native.backend import NativeOps
from oddsmith.backends.native.kernels import Kernels
from oddsmith.base.checks import refuse
from oddsmith.config import EngineArgs
from oddsmith.errors import ModelLoadError

_GPU_SHARE = 0.85
_log = logging.getLogger("oddsmith")


def require_torch_extra(needed_by: str, module: str = "torch") -> None:
    if not (importlib.util.find_spec("torch") and importlib.util.find_spec(module)):
        raise ModelLoadError(f'{needed_by} needs {module}. Install Oddsmith with its extra: pip install ".[torch]"')


def _usable_devices() -> list[str]:
    """Best first."""
    if not importlib.util.find_spec("torch"):
        return ["cpu"]
    import torch

    cuda = (
        ["cuda", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))] if torch.cuda.is_available() else []
    )
    return [*cuda, *["mps"] * torch.backends.mps.is_available(), "cpu"]


def choose_ops(args: EngineArgs, kernels: Kernels) -> Ops:
    """Writes what it settles into `args`, so that another engine made from them is the same."""
    native_only = args.backend == "native" or args.quantization
    if args.backend == "torch" or args.device not in (None, "auto", "cpu"):
        require_torch_extra('backend="torch"' if args.backend == "torch" else f"device={args.device!r}")
    if args.device == "auto" or (args.device is None and args.backend == "torch"):
        args.device = "cpu" if native_only else _usable_devices()[0]
        _log.warning("Running on the CPU." if args.device == "cpu" else f"Running on the GPU ({args.device}).")
    if args.device not in (None, "cpu"):
        if args.backend == "native":
            refuse("device", args.device, 'cpu with backend="native"')
        if args.device not in (usable := _usable_devices()):
            refuse("device", args.device, f"one that PyTorch can use here: {', '.join(usable)}")
        args.backend = "torch"
    if args.gpu_memory_utilization is not None and not str(args.device).startswith("cuda"):
        _log.warning("gpu_memory_utilization has no effect without CUDA: kv_cache_memory_bytes sizes the cache.")
        args.gpu_memory_utilization = None

    if args.backend != "torch":
        if args.dtype not in ("auto", "float32"):
            _log.warning("dtype has no effect on the native kernels: their arithmetic is float32.")
        args.dtype = "auto"
        return NativeOps(kernels, args.quantization, args.kv_cache_dtype)
    if args.quantization:
        refuse("quantization", args.quantization, "None with PyTorch; it is for the native kernels")
    if str(args.device).startswith("cuda"):
        require_torch_extra("CUDA", "triton")
    from oddsmith.backends.torch.backend import TorchOps

    dtype, share = "float32" if args.dtype == "auto" else args.dtype, args.gpu_memory_utilization or _GPU_SHARE
    return TorchOps(str(args.device), dtype, args.kv_cache_dtype, kernels.num_threads, share)
