"""A family's description of one model: its sizes, and where each weight lies in the checkpoint."""

from dataclasses import dataclass

from oddsmith.backends.interface import Activation, AttentionShape, CacheShape


@dataclass(frozen=True)
class ModelSize:
    """All that the engine needs to know of a model before it is loaded."""

    vocab_size: int
    hidden_size: int
    context_length: int
    cache: CacheShape
    weights: int
    """About how many there are."""


@dataclass(frozen=True)
class Projection:
    """One matrix product, from the modules whose outputs it joins."""

    modules: dict[str, int]
    """Each module's name and output size."""
    inputs: int
    bias: bool = False
    transposed: bool = False
    """Stored as [inputs, outputs]."""

    @property
    def weights(self) -> int:
        return sum(self.modules.values()) * self.inputs


@dataclass(frozen=True)
class Mlp:
    inner: Projection
    out: Projection

    @property
    def weights(self) -> int:
        return self.inner.weights + self.out.weights


@dataclass(frozen=True)
class Mixture:
    """A router picks some of the experts for each token, and weighs them by a softmax."""

    router: Projection
    experts: list[Mlp]
    chosen: int
    normalized: bool
    """The softmax is over the chosen ones, not over all."""

    @property
    def weights(self) -> int:
        return self.router.weights + sum(expert.weights for expert in self.experts)


@dataclass(frozen=True)
class Layer:
    attention_norm: str
    qkv: Projection
    attention: AttentionShape
    attention_out: Projection
    mlp_norm: str
    mlp: Mlp | Mixture
    head_norms: tuple[str, str] | None = None
    """For each head of the queries, and of the keys."""
    output_norms: tuple[str, str] | None = None
    """For what attention adds to the residual, and for what the MLP adds."""


@dataclass(frozen=True, kw_only=True)
class Architecture:
    vocab_size: int
    hidden_size: int
    context_length: int
    activation: Activation
    gated: bool
    norm_epsilon: float
    layer_norm: bool
    """Centred and with a bias; otherwise RMS norm."""
    norm_offset: float = 0.0
    """Added to every norm's stored weight."""
    tied: bool
    """The embedding is also the output layer."""
    embedding_scale: float | None = None
    logit_cap: float | None = None

    prefixes: tuple[str, ...]
    """Dropped from the checkpoint's names, one after another, where they have them."""
    embedding: str
    position_embedding: str | None = None
    layers: list[Layer]
    final_norm: str
    unused: tuple[str, ...]
    """Patterns for the names of tensors that some checkpoints hold and nothing needs."""

    @property
    def size(self) -> ModelSize:
        weights = sum(layer.qkv.weights + layer.attention_out.weights + layer.mlp.weights for layer in self.layers)
        weights += self.vocab_size * self.hidden_size * (1 if self.tied else 2)
        heads = self.layers[0].attention
        cache = CacheShape(len(self.layers), heads.kv_heads, heads.head_dim)
        return ModelSize(self.vocab_size, self.hidden_size, self.context_length, cache, weights)
