"""What a backend supplies: the ops that models are written in, and the executor that runs them over a cache."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

from oddsmith.backends.sampler import Logits, Sampler
from oddsmith.backends.weights import Weight
from oddsmith.base.arrays import Floats

BLOCK_SIZE = 16
"""The positions in one block of the cache."""

Activation = Literal["none", "relu", "silu", "gelu", "gelu_tanh"]
Tensor: TypeAlias = Any
"""A row for each token, in the backend's own type. Models only pass it on, and use `+=` and `*=`."""
Step: TypeAlias = Any
"""A batch as the backend has laid it out. Models read its `token_ids` and `positions`, and pass it on."""
LayerFunction = Callable[[Tensor, Step], Tensor]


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


class KVPages(NamedTuple):
    """A mixer's cache of keys and values, which grows by a page for each block."""

    kv_heads: int
    head_dim: int


class CacheLayout(NamedTuple):
    """What is kept for each position."""

    layers: tuple[KVPages, ...]
    hidden_size: int
    """Of the final hidden state, from which logits can be made again."""


class Span(NamedTuple):
    """New tokens of one sequence."""

    start: int
    """The position of the first."""
    length: int
    blocks: list[int]
    """The cache blocks of the whole sequence, in order."""


class Batch(NamedTuple):
    token_ids: list[int]
    slots: list[int]
    """Each token's place in the cache: its block times `BLOCK_SIZE`, plus its place in the block."""
    spans: list[Span]
    """They cut the tokens into sequences."""


class Linear(Protocol):
    def __call__(self, x: Tensor, /) -> Tensor: ...

    def add_to(self, total: Tensor, x: Tensor, /) -> Tensor:
        """total + self(x), which may overwrite `total`."""


class Norm(Protocol):
    def __call__(self, x: Tensor, /) -> Tensor: ...

    def on_heads(self, x: Tensor, first: int, count: int, /) -> Tensor:
        """Normalises `count` heads of each row, from head `first` on. May overwrite `x`."""


class Attention(Protocol):
    def __call__(self, qkv: Tensor, step: Step, /) -> Tensor:
        """Rotates queries and keys, stores keys and values in the cache, and attends causally."""


class Experts(Protocol):
    def add_to(self, total: Tensor, x: Tensor, /) -> Tensor:
        """Routes each row of `x`, and adds its experts' weighted outputs to `total`, which it may overwrite."""


class Network(Protocol):
    """A loaded model."""

    def hidden_states(self, step: Step) -> Tensor:
        """The final hidden state of each token."""

    def logits(self, hidden_states: Tensor) -> Tensor: ...


class Executor(Protocol):
    """A network and its cache. Hidden states and logits stay inside the backend."""

    logits_bytes: int
    """How much of the logits to ask for at a time."""

    def prepare(self, blocks: int, copies: Sequence[tuple[int, int]]) -> None:
        """Before a step that uses ids below `blocks`: copies each (source, target) block, in order."""

    def forward(self, batch: Batch) -> None:
        """Stores the keys, values and hidden states of the batch's tokens in their slots."""

    def logits(self, slots: Sequence[int]) -> Sequence[Logits]:
        """Of the token after each slot."""


class Backend(Protocol):
    @property
    def sampler(self) -> Sampler: ...

    def linear(
        self,
        parts: Sequence[Weight],
        bias: Floats | None,
        activation: Activation = "none",
        gated: bool = False,
        exact: bool = False,
    ) -> Linear:
        """A layer whose weight is `parts`, each [outputs, inputs], one below the other.

        A gated layer gives activation(first half of the outputs) * second half. An exact one is never quantised.
        """

    def norm(self, weight: Floats, bias: Floats | None, epsilon: float, centered: bool) -> Norm:
        """A layer norm if `centered`, else an RMS norm."""

    def attention(self, shape: AttentionShape, layer: int) -> Attention:
        """On the cache of the layer with that number."""

    def experts(
        self, router: Linear, experts: Sequence[tuple[Linear, Linear]], chosen: int, normalized: bool
    ) -> Experts:
        """Each expert is two layers in a row. If `normalized`, the router's softmax is over the `chosen` alone."""

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        """cap * tanh(x / cap), which may overwrite `x`."""

    def compile(self, function: LayerFunction, width: int) -> LayerFunction:
        """The ops above run only inside such a function. It may be called just once, to see which ops it calls."""

    def embed(self, table: Linear, ids: Sequence[int]) -> Tensor:
        """Rows of a linear layer's weight, for a step's `token_ids` or `positions`."""

    def executor(self, network: Network, layout: CacheLayout, blocks: int) -> Executor: ...
