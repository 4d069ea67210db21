"""A family's description of one model: its sizes, and where each weight lies in the checkpoint."""

from dataclasses import dataclass

from oddsmith.backends.ops import Activation, AttentionShape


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
class Layer:
    attention_norm: str
    qkv: Projection
    attention_out: Projection
    mlp_norm: str
    mlp_in: Projection
    mlp_out: Projection


@dataclass(frozen=True)
class Architecture:
    vocab_size: int
    hidden_size: int
    context_length: int
    attention: AttentionShape
    activation: Activation
    gated: bool
    norm_epsilon: float
    layer_norm: bool
    """Centred and with a bias; otherwise RMS norm."""
    tied: bool
    """The embedding is also the output layer."""

    prefix: str
    """Of every name but the output layer's. A checkpoint of the bare model leaves it out."""
    embedding: str
    position_embedding: str | None
    layers: list[Layer]
    final_norm: str
    buffers: tuple[str, ...]
    """Endings of the names of tensors that some checkpoints hold and nothing needs."""

    @property
    def weights(self) -> int:
        """About how many there are."""
        projections = (
            p for layer in self.layers for p in (layer.qkv, layer.attention_out, layer.mlp_in, layer.mlp_out)
        )
        return sum(p.weights for p in projections) + self.vocab_size * self.hidden_size * (1 if self.tied else 2)
