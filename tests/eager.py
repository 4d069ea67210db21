"""Runs a backend's ops one at a time, on NumPy arrays."""

import numpy as np

from oddsmith.backends.interface import Batch
from oddsmith.backends.native.backend import NativeBackend
from oddsmith.backends.native.kernels import Kernels
from oddsmith.backends.paging import CacheLayout, Formats, KVPages, lay_out
from oddsmith.backends.weights import FloatWeight

FORMATS = {"uint16": "bfloat16", "float16": "float16", "float32": "float32"}


def weights(*parts):
    return [FloatWeight(FORMATS[p.dtype.name], p) if isinstance(p, np.ndarray) else p for p in parts]


class Eager:
    def __init__(self, isa, threads=3, *options, byte_dot=True):
        self.kernels = Kernels(threads, isa)
        self.kernels.has_byte_dot &= byte_dot
        self.backend = NativeBackend(self.kernels, *options)

    def linear(self, parts, *options):
        return self.backend.linear(weights(*parts), *options)

    def run(self, function, *inputs, step=None):
        """`function` takes a tensor for each input. One that works in place must give its first."""
        inputs = [x.copy() for x in inputs]
        program = self.kernels.module.Program(function, [x.shape[1] for x in inputs])
        result = program.run(self.kernels.pool, inputs, step and step.native)
        return inputs[0] if result is None else result

    def cache(self, shape, blocks, layers=2):
        return self.executor((KVPages(shape.kv_heads, shape.head_dim),) * layers, blocks)

    def executor(self, layers, pages, slides=False):
        formats = Formats(np.dtype(self.backend._cache_dtype).itemsize, 4, 16)
        return self.backend.executor(None, lay_out(CacheLayout(layers, 1), formats, slides), pages)

    def attend(self, attention, cache, qkv, *spans):
        return self.run(lambda x: attention(x, None), qkv, step=cache.step(Batch([], [], list(spans))))
