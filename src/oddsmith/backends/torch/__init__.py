"""The ops protocol on PyTorch, for GPUs."""
