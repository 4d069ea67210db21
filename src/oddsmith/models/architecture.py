"""A family's description of one model: its sizes, and where each weight lies in the checkpoint."""

from dataclasses import dataclass, field

from oddsmith.backends.paging import CacheLayout
from oddsmith.models.layers.layer import Layer
from oddsmith.models.layers.parts import NormKind, Projection
from oddsmith.models.layers.per_layer import PerLayerEmbedding


@dataclass(frozen=True)
class ModelSize:
    """All that the engine needs to know of a model before it is loaded."""

    vocab_size: int
    context_length: int
    cache: CacheLayout
    weights: int
    """About how many there are."""


@dataclass(frozen=True, kw_only=True)
class Architecture:
    vocab_size: int
    hidden_size: int
    context_length: int
    norms: NormKind
    tied: bool
    """The embedding is also the output layer."""
    embedding_scale: float | None = None
    branch_scale: float | None = None
    """On all that a mixer or a feed-forward adds to the residual."""
    logit_scale: float | None = None
    logit_cap: float | None = None

    prefixes: tuple[str, ...]
    """Dropped from the checkpoint's names, one after another, where they have them."""
    embedding: str
    position_embedding: str | None = None
    per_layer_embedding: PerLayerEmbedding | None = None
    layers: list[Layer]
    final_norm: str
    output: str = "lm_head"
    unused: tuple[str, ...]
    """Patterns for the names of tensors that some checkpoints hold and nothing needs."""
    renamed: tuple[tuple[str, str], ...] = ()
    """Parts of the names of Transformers' parameters, each with what checkpoints have in its place."""
    trained_as: "Architecture | None" = field(default=None, compare=False, repr=False)
    """The same model under the names that adapters know, if the file has others."""

    @property
    def token_tables(self) -> tuple[Projection, Projection]:
        """The embedding and the output layer."""
        named = self.trained_as or self
        embedding = self._table(self.embedding, named.embedding, self.vocab_size)
        return embedding, self._table(self.output, named.output, self.vocab_size)

    @property
    def position_table(self) -> Projection | None:
        name, trained_as = self.position_embedding, (self.trained_as or self).position_embedding
        return self._table(name, trained_as, self.context_length) if name and trained_as else None

    def _table(self, name: str, trained_as: str, rows: int) -> Projection:
        return Projection({name: rows}, self.hidden_size, trained_as={trained_as: rows})

    @property
    def table_names(self) -> tuple[str, str]:
        """Of the embedding and the output layer."""
        return f"{self.embedding}.weight", f"{self.output}.weight"

    @property
    def size(self) -> ModelSize:
        tables = 1 if self.tied else 2
        weights = sum(layer.weights for layer in self.layers) + tables * self.vocab_size * self.hidden_size
        if own := self.per_layer_embedding:
            weights += own.table.weights + own.projection.weights
        cache = CacheLayout(tuple(layer.mixer.cache for layer in self.layers), self.hidden_size)
        return ModelSize(self.vocab_size, self.context_length, cache, weights)
