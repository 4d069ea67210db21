"""Settles which backend and device an engine's options call for, and what a model will cost there."""

import importlib.util
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from oddsmith.backends.interface import Backend
from oddsmith.backends.native.backend import NativeBackend
from oddsmith.backends.native.kernels import Kernels, chosen_isa
from oddsmith.backends.paging import WIDEST_VECTOR, CacheLayout, Formats, Paging, lay_out
from oddsmith.base.checks import refuse
from oddsmith.base.machine import available_memory, usable_cores
from oddsmith.config import EngineArgs
from oddsmith.errors import ModelLoadError

ARITHMETIC_VERSION = 2
"""Of the native backend, on any CPU. It rises whenever a bit of any result moves. Version 1 differed by CPU."""
_GPU_SHARE = 0.85
# Left free for a step's activations, its logits and the sampler's work on them.
_GPU_WORKSPACE = 2 << 30
_ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}


class GpuMemory(NamedTuple):
    free: int
    total: int


@dataclass(frozen=True)
class Hardware:
    cores: int
    isa: str
    memory: int
    """What is available on the host."""
    gpus: Mapping[str, GpuMemory]
    """Each that PyTorch can use, best first. Only the one that the options lead to has had its memory measured."""


@dataclass(frozen=True)
class BackendConfig:
    name: str
    device: str
    dtype: str
    cache_dtype: str
    quantization: str | None
    activation_dtype: str
    num_threads: int
    isa: str
    memory: int
    """What the weights and the cache may take together."""
    converts_weights: bool
    """To `dtype`, as they are loaded. Otherwise the kernels widen them as they read."""
    captures_graphs: bool

    @property
    def on_cuda(self) -> bool:
        return self.device.startswith("cuda")

    @property
    def arithmetic_version(self) -> int | None:
        """PyTorch's bits depend on the device and on its libraries, so they have none."""
        return ARITHMETIC_VERSION if self.name == "native" else None

    @property
    def arithmetic(self) -> str:
        """Results can repeat only where this is the same."""
        if self.name == "torch":
            cache = None if self.cache_dtype == self.dtype else f"kv_{self.cache_dtype}"
            device = self.device.partition(":")[0]
            return "-".join(filter(None, ["torch", device, self.dtype, cache, "device_dependent"]))
        halves = "kv16" if self.cache_dtype == "float16" else None
        inputs = None
        if (self.activation_dtype == "int8") != bool(self.quantization):
            inputs = f"{self.activation_dtype}_inputs"
        return "-".join(filter(None, [f"native{self.arithmetic_version}", self.quantization, inputs, halves]))

    def weight_bytes(self, count: int, stored_bytes: int) -> int:
        """What so many weights take once they are loaded."""
        if self.converts_weights:
            return count * _ITEM_BYTES[self.dtype]
        return count * 17 // 16 if self.quantization else stored_bytes

    def paging(self, layout: CacheLayout, slides: bool) -> Paging:
        head_multiple = WIDEST_VECTOR if self.name == "native" else 1
        return lay_out(layout, Formats(_ITEM_BYTES[self.cache_dtype], _ITEM_BYTES[self.dtype], head_multiple), slides)


def require_torch_extra(needed_by: str, module: str = "torch") -> None:
    if not (importlib.util.find_spec("torch") and importlib.util.find_spec(module)):
        raise ModelLoadError(f'{needed_by} needs {module}. Install Oddsmith with its extra: pip install ".[torch]"')


def probe_hardware(args: EngineArgs, needs_torch: bool) -> Hardware:
    """PyTorch takes seconds to import, so GPUs are looked for only where the options could lead to one."""
    if args.backend == "torch":
        require_torch_extra('backend="torch"')
    elif args.device not in (None, "auto", "cpu"):
        require_torch_extra(f"device={args.device!r}")
    device = _wanted_device(args, needs_torch)
    may_use_gpu = device != "cpu" and importlib.util.find_spec("torch")
    return Hardware(usable_cores(), chosen_isa(), available_memory(), _gpus(device) if may_use_gpu else {})


def _gpus(wanted: str) -> dict[str, GpuMemory]:
    import torch

    names = []
    if torch.cuda.is_available():
        require_torch_extra("CUDA", "triton")
        names += ["cuda", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if torch.backends.mps.is_available():
        names.append("mps")
    gpus = dict.fromkeys(names, GpuMemory(0, 0))
    # Measuring a device takes some of its memory, so the others are left alone.
    if (device := "cuda" if wanted == "auto" else wanted).startswith("cuda") and device in gpus:
        torch.cuda.empty_cache()  # What an earlier engine held is free.
        gpus[device] = GpuMemory(*torch.cuda.mem_get_info(device))
    return gpus


def needs_native(args: EngineArgs) -> bool:
    return args.backend == "native" or "int8" in (args.quantization, args.activation_dtype)


def _wanted_device(args: EngineArgs, needs_torch: bool) -> str:
    if args.device is None:
        return "auto" if needs_torch or args.backend == "torch" else "cpu"
    return args.device


def _device(args: EngineArgs, needs_torch: bool, hardware: Hardware, notes: list[str]) -> str:
    device = _wanted_device(args, needs_torch)
    if device == "auto":
        device = "cpu" if needs_native(args) else next(iter(hardware.gpus), "cpu")
        notes.append("Running on the CPU." if device == "cpu" else f"Running on the GPU ({device}).")
    if device != "cpu" and args.backend == "native":
        refuse("device", device, 'cpu with backend="native"')
    if device != "cpu" and device not in hardware.gpus:
        refuse("device", device, f"one that PyTorch can use here: {', '.join([*hardware.gpus, 'cpu'])}")
    return device


def _activation_dtype(args: EngineArgs) -> str:
    if args.activation_dtype == "auto":
        return "int8" if args.quantization == "int8" else "float32"
    return args.activation_dtype


def choose_backend(
    args: EngineArgs, needs_torch: bool, is_quantized: bool, hardware: Hardware, notes: list[str]
) -> BackendConfig:
    """Adds to `notes` what the user should be told."""
    device, memory = _device(args, needs_torch, hardware, notes), hardware.memory
    if device.startswith("cuda"):
        free, total = hardware.gpus[device]
        memory = max(0, min(int(total * (args.gpu_memory_utilization or _GPU_SHARE)), free - _GPU_WORKSPACE))
    elif args.gpu_memory_utilization is not None:
        notes.append("gpu_memory_utilization has no effect without CUDA: kv_cache_memory_bytes sizes the cache.")

    name = "torch" if needs_torch or args.backend == "torch" or device != "cpu" else "native"
    dtype = "float32" if args.dtype == "auto" else str(args.dtype)
    for option in ("quantization", "activation_dtype"):
        if name == "torch" and getattr(args, option) == "int8":
            refuse(option, "int8", "left out with PyTorch; it is for the native kernels")
    if name == "native" and dtype != "float32":
        notes.append("dtype has no effect on the native kernels: their arithmetic is float32.")
        dtype = "float32"
    widens_on_cuda = device.startswith("cuda") and dtype == "float32" and not (needs_torch or is_quantized)
    return BackendConfig(
        name=name,
        device=device,
        dtype=dtype,
        cache_dtype=dtype if args.kv_cache_dtype == "auto" else args.kv_cache_dtype,
        quantization="int8" if args.quantization == "int8" else None,
        activation_dtype=_activation_dtype(args),
        num_threads=args.num_threads or hardware.cores,
        isa=hardware.isa,
        memory=memory,
        converts_weights=name == "torch" and not widens_on_cuda,
        captures_graphs=not args.enforce_eager,
    )


def create_backend(config: BackendConfig, beside: Backend | None = None) -> Backend:
    """It shares the threads of a backend that it takes turns with. Two sets would spin on the same cores."""
    if config.name == "native":
        kernels = beside.kernels if isinstance(beside, NativeBackend) else Kernels(config.num_threads, config.isa)
        return NativeBackend(kernels, config.quantization, config.cache_dtype, config.activation_dtype)
    import torch

    torch.set_num_threads(config.num_threads)
    if config.on_cuda:
        from oddsmith.backends.torch.cuda.backend import CudaBackend

        # Weights that were cut from the freed cache of an earlier load would keep PyTorch from releasing the rest.
        torch.cuda.empty_cache()
        return CudaBackend(config.device, config.dtype, config.cache_dtype, config.captures_graphs)
    from oddsmith.backends.torch.backend import TorchBackend

    return TorchBackend(config.device, config.dtype, config.cache_dtype)
