"""What a backend supplies: the ops that models are written in, and the executor that runs them over a cache."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

from oddsmith.backends.paging import WIDEST_VECTOR, Paging, State
from oddsmith.backends.sampler import Logits, Sampler
from oddsmith.backends.weights import LowRank, Weight
from oddsmith.base.arithmetic import round_up
from oddsmith.base.arrays import Floats

Activation = Literal["none", "relu", "silu", "gelu", "gelu_tanh", "sigmoid", "clamped_swiglu"]
"""The last is gpt-oss's. It caps a gate at 7 and clamps the value to ±7: (value + 1) * gate * sigmoid(1.702 gate)."""
Tensor: TypeAlias = Any
"""A row for each token, in the backend's own type. Models only pass it on, and use `+=` and `*=`.

A factor is a number, a tensor of the same width, or a tensor with one column.
"""
Step: TypeAlias = Any
"""A batch as the backend has laid it out. Models read its `token_ids` and `positions`, and pass it on."""
LoadedAdapter: TypeAlias = Any
LayerFunction = Callable[..., Tensor]
"""Of a tensor, the step, and any further tensors."""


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
    query_growth: tuple[float, int] | None = None
    """(beta, length): a query is multiplied by 1 + beta * ln(1 + position // length)."""
    queries_only: bool = False
    """The keys and values are those that an earlier layer has stored."""


@dataclass(frozen=True)
class ConvolutionShape:
    channels: int
    taps: int
    """How many positions a token sees, its own included."""
    activation: Activation = "none"

    @property
    def state(self) -> State:
        """The inputs of the latest positions."""
        return State(((self.taps - 1) * self.channels,))


@dataclass(frozen=True)
class DeltaShape:
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    tiled: bool = False
    """Value head h uses key head h % key_heads. Otherwise neighbouring value heads share one."""

    @property
    def qkv_width(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def state(self) -> State:
        """A matrix for each value head."""
        return State((self.key_dim * round_up(self.value_dim, WIDEST_VECTOR),) * self.value_heads)


@dataclass(frozen=True, eq=False)
class Routing:
    """How a router's logits choose experts and weigh them."""

    chosen: int
    normalized: bool
    """The weights of the chosen ones are made to sum to 1."""
    sigmoid: bool = False
    """Each weight is the sigmoid of its logit, and 1e-6 is added to their sum. Otherwise they are a softmax."""
    bias: Floats | None = None
    """Added to each sigmoid for the choice, but not for the weight."""
    scales: Floats | None = None
    """A last factor for each expert's weight."""


class Span(NamedTuple):
    """New tokens of one sequence."""

    start: int
    """The position of the first."""
    length: int
    blocks: list[int]
    """The page of each block of the whole sequence, in order.

    If an earlier step had this very list, then the blocks before that of `start` have kept all their pages.
    """
    windows: Sequence[list[int]] = ()
    """The sliding layers' pages, for each of the last blocks."""
    state: Sequence[int] = ()
    """The pages of the recurrent state before the first token. At position 0 they are not read."""
    saves: Sequence[tuple[int, list[int]]] = ()
    """(end, pages): the state after the tokens before `end` is written there. In order, up to the span's end."""


class Batch(NamedTuple):
    token_ids: list[int]
    slots: list[int]
    """Each token's place in the cache: its block's page times `BLOCK_SIZE`, plus its place in the block."""
    spans: list[Span]
    """They cut the tokens into sequences."""


class Linear(Protocol):
    def __call__(self, x: Tensor, /) -> Tensor: ...

    def add_to(self, total: Tensor, x: Tensor, /) -> Tensor:
        """total + self(x), which may overwrite `total`."""

    def multiply_into(self, product: Tensor, x: Tensor, /) -> Tensor:
        """product * self(x), which may overwrite `product`."""


class Norm(Protocol):
    def __call__(self, x: Tensor, /) -> Tensor: ...

    def on_heads(self, x: Tensor, first: int, count: int, /) -> Tensor:
        """Normalises `count` heads of each row, from head `first` on. May overwrite `x`."""


class Attention(Protocol):
    def __call__(self, qkv: Tensor, step: Step, /) -> Tensor:
        """Rotates queries and keys, stores keys and values in the cache, and attends causally."""


class Convolution(Protocol):
    def __call__(self, x: Tensor, step: Step, /) -> Tensor:
        """Each channel's weighted sum over the latest positions, and then the activation."""


class DeltaRule(Protocol):
    def __call__(self, qkv: Tensor, gates: Tensor, step: Step, /) -> Tensor:
        """The gated delta rule. `qkv` has all queries, all keys, then all values; `gates` has all b, then all a.

        Queries and keys are scaled to length 1. Then for each value head and token, with its state S:
        S *= exp(rate * softplus(a + bias)); S += k (sigmoid(b) (v - S'k))'; and the result is S'q / sqrt(key_dim).
        """


class Experts(Protocol):
    def __call__(self, x: Tensor, logits: Tensor, /) -> Tensor:
        """Routes each row of `x` by its logits, and sums its experts' weighted outputs."""

    def add_to(self, total: Tensor, x: Tensor, logits: Tensor, /) -> Tensor:
        """total + self(x, logits), which may overwrite `total`."""


class Adapters(Protocol):
    """LoRA adapters, which change the sums of linear layers before their activation."""

    def attach(self, linear: Linear, site: int) -> Linear:
        """The same layer, with a number by which adapters can change it. It shares its weights with `linear`."""

    def load(self, changes: Mapping[int, Sequence[LowRank]]) -> LoadedAdapter:
        """For each site that it changes, runs of outputs that together cover the layer's weight."""

    def select(self, groups: Sequence[tuple[LoadedAdapter, list[int]]]) -> None:
        """Which rows have which adapter, from now on: every row in one group, or no groups at all."""


class Network(Protocol):
    """A loaded model."""

    def hidden_states(self, step: Step) -> Tensor:
        """The final hidden state of each token."""

    def logits(self, hidden_states: Tensor) -> Tensor: ...


class Executor(Protocol):
    """A network and its cache. Logits stay inside the backend."""

    logits_bytes: int
    """How much of the logits to ask for at a time."""

    def prepare(self, pages: int, copies: Sequence[tuple[int, int]]) -> None:
        """Before a step that uses ids below `pages`: copies each (source, target) page, in order."""

    def forward(self, batch: Batch) -> None:
        """Stores the keys, values and hidden states of the batch's tokens in their slots, and the spans' states."""

    def logits(self, slots: Sequence[int]) -> Sequence[Logits]:
        """Of the token after each slot."""

    def hidden_states(self, slots: Sequence[int]) -> Floats:
        """A copy, on the host, of the final hidden state in each slot."""


class Backend(Protocol):
    @property
    def sampler(self) -> Sampler: ...

    @property
    def adapters(self) -> Adapters: ...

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

    def attention(self, shape: AttentionShape, layer: int, sinks: Floats | None = None) -> Attention:
        """On the cache of the layer with that number. A head's sink is one more score, which has no value."""

    def convolution(self, shape: ConvolutionShape, layer: int, weight: Floats, bias: Floats | None) -> Convolution:
        """`weight` is [taps, channels], oldest first. Its state is the first piece of the layer's."""

    def delta_rule(self, shape: DeltaShape, layer: int, rates: Floats, biases: Floats) -> DeltaRule:
        """Its state is the last pieces of the layer's."""

    def experts(self, experts: Sequence[tuple[Linear, Linear]], routing: Routing) -> Experts:
        """Each expert is two layers in a row."""

    def columns(self, x: Tensor, first: int, count: int) -> Tensor:
        """A copy of some of them."""

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        """cap * tanh(x / cap), which may overwrite `x`."""

    def compile(self, function: LayerFunction, *widths: int) -> LayerFunction:
        """The ops above run only inside such a function. It may be called just once, to see which ops it calls."""

    def embed(self, table: Linear, ids: Sequence[int]) -> Tensor:
        """Rows of a linear layer's weight, for a step's `token_ids` or `positions`."""

    def executor(self, network: Network, paging: Paging, pages: int) -> Executor: ...
