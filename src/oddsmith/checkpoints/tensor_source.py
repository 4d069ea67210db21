"""What a model needs of its weights, whichever kind of file holds them."""

from typing import Protocol

from oddsmith.backends.weights import Weight


class TensorSource(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def take(self, name: str, *shape: int) -> Weight:
        """Refuses a tensor that is absent, or has another shape."""

    def take_transposed(self, name: str, outputs: int, inputs: int) -> Weight:
        """For a module that Transformers stores as [inputs, outputs]."""

    def require_all_taken(self, spare: tuple[str, ...]) -> None:
        """Refuses a tensor that was not taken, unless its name matches one of these patterns."""
