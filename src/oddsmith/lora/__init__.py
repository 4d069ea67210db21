"""LoRA adapters, under vLLM's module path."""
