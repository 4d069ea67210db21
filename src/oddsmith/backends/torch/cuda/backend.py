"""The torch backend with Triton's kernels in place of PyTorch's."""

import torch

from oddsmith.backends.torch.backend import TorchBackend
from oddsmith.backends.torch.cuda.attention import TritonAttention
from oddsmith.backends.torch.cuda.executor import CudaExecutor
from oddsmith.backends.torch.cuda.matmul import TritonLinear
from oddsmith.backends.torch.cuda.norm import TritonNorm


class CudaBackend(TorchBackend):
    linear_type = TritonLinear
    norm_type = TritonNorm
    attention_type = TritonAttention
    executor_type = CudaExecutor

    def weight_type(self, stored: torch.dtype) -> torch.dtype:
        """For float32 arithmetic, the kernel widens weights as it reads them."""
        return stored if self.dtype == torch.float32 else self.dtype
