"""How a checkpoint's weights are quantised, whichever kind of file holds them."""

from typing import NamedTuple


class Quantization(NamedTuple):
    method: str | None = None
    """By vLLM's name for it."""
    formats: tuple[str, ...] = ()
    integer_formats: tuple[str, ...] = ()
    """Those that the native kernels can multiply by 8-bit activations."""
    rounds_activations: bool = False
    """The checkpoint asks for that, or for a quantised KV cache."""
    note_on_widening: str | None = None
