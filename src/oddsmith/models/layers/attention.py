"""Causal self-attention, as a mixer."""

from dataclasses import dataclass

from oddsmith.backends.interface import AttentionShape, KVPages, Step, Tensor
from oddsmith.models.layers.layer import MixerFunction
from oddsmith.models.layers.parts import Loader, Projection


@dataclass(frozen=True)
class SelfAttention:
    qkv: Projection
    shape: AttentionShape
    out: Projection
    head_norms: tuple[str, str] | None = None
    """For each head of the queries, and of the keys."""
    out_norm: str | None = None

    @property
    def weights(self) -> int:
        return self.qkv.weights + self.out.weights

    @property
    def cache(self) -> KVPages:
        return KVPages(self.shape.kv_heads, self.shape.head_dim)

    def load(self, loader: Loader, layer: int) -> MixerFunction:
        shape, project = self.shape, loader.linear(self.qkv)
        head_norms = [loader.norm(name, shape.head_dim) for name in self.head_norms or ()]
        attend, add_output = loader.backend.attention(shape, layer), loader.output(self.out, self.out_norm)

        def mix(residual: Tensor, x: Tensor, step: Step) -> Tensor:
            qkv = project(x)
            if head_norms:
                query_norm, key_norm = head_norms
                qkv = query_norm.on_heads(qkv, 0, shape.query_heads)
                qkv = key_norm.on_heads(qkv, shape.query_heads, shape.kv_heads)
            return add_output(residual, attend(qkv, step))

        return mix
