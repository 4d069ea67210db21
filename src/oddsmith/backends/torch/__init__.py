"""The backend on PyTorch, for GPUs."""
