"""The backend on the CPU kernels of csrc/."""
