"""The torch backend on CUDA: Triton kernels whose sums have one order, replayed as CUDA graphs."""
