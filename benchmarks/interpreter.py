"""Runs the CUDA backend where there is no GPU, under Triton's interpreter. That takes TRITON_INTERPRET=1."""

from unittest import mock

import torch

from oddsmith.backends.torch.cuda.backend import CudaBackend


class InterpretedBackend(CudaBackend):
    def weight_type(self, stored):
        """The interpreter cannot multiply bfloat16 numbers."""
        return torch.float32 if stored == torch.bfloat16 else stored


def interpreted(captures_graphs=False):
    """A context in which every engine that loads weights gets that backend."""
    return mock.patch(
        "oddsmith.engine.loaded_model.create_backend",
        lambda config, beside: InterpretedBackend("cpu", config.dtype, config.cache_dtype, captures_graphs),
    )
