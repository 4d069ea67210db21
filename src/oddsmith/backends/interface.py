"""What a backend supplies. Its tensors, weights, caches and plans are opaque to everything else."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
import numpy.typing as npt

from oddsmith.logprobs import Floats

Activation = Literal["none", "relu", "silu", "gelu", "gelu_tanh"]
Tensor = Any
"""A row for each token. It has NumPy's arithmetic operators, and can be indexed by an array of rows."""
BFLOAT16 = np.dtype(np.uint16)
"""NumPy has no such type, so weights of it travel as their bits. (ml_dtypes takes a second to import.)"""


def widen(weights: npt.NDArray[Any]) -> Floats:
    if weights.dtype == BFLOAT16:
        return (weights.astype(np.uint32) << 16).view(np.float32)
    return weights.astype(np.float32)


@dataclass(frozen=True)
class AttentionShape:
    query_heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rotary_frequencies: tuple[float, ...] = ()
    """Dimension i turns with dimension i + len(rotary_frequencies)."""
    rotary_scale: float = 1.0
    window: int | None = None
    """How many positions a token sees, its own included."""
    soft_cap: float | None = None


class CacheShape(NamedTuple):
    layers: int
    kv_heads: int
    head_dim: int


class Span(NamedTuple):
    """New tokens of one sequence."""

    start: int
    """The position of the first."""
    length: int
    blocks: list[int]
    """The cache blocks of the whole sequence, in order."""


class LayerOps(Protocol):
    """All that a layer without experts is made of."""

    def norm(self, x: Tensor, layer: Any) -> Tensor: ...

    def norm_heads(self, qkv: Tensor, shape: AttentionShape, queries: Any, keys: Any) -> Tensor:
        """Applies a norm to each head of the queries, and another to each of the keys. May overwrite `qkv`."""

    def linear(self, x: Tensor, layer: Any) -> Tensor: ...

    def add_linear(self, total: Tensor, x: Tensor, layer: Any) -> Tensor:
        """total + linear(x), which may overwrite `total`."""

    def add(self, total: Tensor, x: Tensor) -> Tensor:
        """Which may overwrite `total`."""

    def attention(self, qkv: Tensor, plan: Any, cache: Any, layer: int) -> Tensor:
        """Rotates queries and keys, stores keys and values in the cache, and attends causally."""


LayerFunction = Callable[[Tensor, Any, Any], Tensor]
"""Of the residual, which it may overwrite, an attention plan and the cache."""


class Ops(LayerOps, Protocol):
    block_size: int
    name: str
    """Of the arithmetic. Results can repeat only where it is the same."""
    on_gpu: bool
    """Whether it has memory of its own."""

    def memory(self) -> int:
        """What the weights and the cache may take together."""

    def weight_bytes(self, count: int, stored_bytes: int) -> int:
        """What so many weights take once they are loaded."""

    def load_linear(
        self,
        parts: Sequence[npt.NDArray[Any]],
        bias: Floats | None,
        activation: Activation = "none",
        gated: bool = False,
        exact: bool = False,
    ) -> Any:
        """A layer whose weight is `parts`, each [outputs, inputs], one below the other.

        A gated layer gives activation(first half of the outputs) * second half. An exact one is never quantised.
        """

    def load_norm(self, weight: Floats, bias: Floats | None, epsilon: float, centered: bool) -> Any:
        """A layer norm if `centered`, else an RMS norm."""

    def cache_block_bytes(self, shape: CacheShape) -> int: ...

    def new_cache(self, shape: CacheShape, blocks: int) -> Any: ...

    def prepare_cache(self, cache: Any, blocks: int, copies: Sequence[tuple[int, int]]) -> None:
        """Before a step that uses ids below `blocks`: copies each (source, target) block, in order."""

    def plan_attention(self, shape: AttentionShape, spans: Sequence[Span]) -> Any:
        """What all layers of a step share."""

    def embed(self, layer: Any, ids: list[int]) -> Tensor:
        """Rows of a linear layer's weight."""

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        """cap * tanh(x / cap), which may overwrite `x`."""

    def fuse(self, layer: Callable[..., Tensor], width: int, shape: AttentionShape) -> LayerFunction:
        """`layer(ops, x, plan, cache)` with `ops` filled in. It may be run only once, to see which ops it calls."""

    def to_numpy(self, x: Tensor) -> Floats: ...

    def from_numpy(self, x: Floats) -> Tensor: ...
