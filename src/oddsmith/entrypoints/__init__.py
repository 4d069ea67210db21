"""The modules that vLLM's launch lines name."""
