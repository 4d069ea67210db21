"""The CPU kernels of csrc/, behind the ops protocol."""
