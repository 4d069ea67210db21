"""Causal self-attention, as a mixer."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from oddsmith.backends.interface import AttentionShape, Step, Tensor
from oddsmith.backends.paging import KVPages
from oddsmith.models.layers.layer import MixerFunction
from oddsmith.models.layers.parts import Loader, Matrix, Projection

RowOrder = Literal["plain", "by_head", "gated", "no_values"]
"""Of the stored projection.

- plain: all queries, all keys, all values.
- by_head: the first head's query, key and value, then the second's.
- gated: as plain, but each query is followed by a gate, whose sigmoid scales that head's output.
- no_values: as plain, but the keys' rows make the values too.
"""


@dataclass(frozen=True)
class SelfAttention:
    qkv: Projection
    shape: AttentionShape
    out: Projection
    order: RowOrder = "plain"
    head_norms: tuple[str, str] | None = None
    """For each head of the queries, and of the keys."""
    norms_span_heads: bool = False
    """Each of those norms takes all its heads together."""
    normalizes_values: bool = False
    """For each head, with no weight."""
    sinks: str | None = None
    kv_layer: int | None = None
    """Whose keys and values it reads, if its shape has only queries."""
    out_norm: str | None = None

    @property
    def weights(self) -> int:
        return self.qkv.weights + self.out.weights

    @property
    def cache(self) -> KVPages | None:
        shape = self.shape
        return None if shape.queries_only else KVPages(shape.kv_heads, shape.head_dim, shape.window)

    def load(self, loader: Loader, layer: int) -> MixerFunction:
        qkv, gates = self._in_order(loader.read(self.qkv))
        project, normalize = loader.linear(qkv), self._norms(loader)
        gate = loader.linear(gates, "sigmoid") if gates else None
        sinks = loader.floats(self.sinks, self.shape.query_heads) if self.sinks else None
        attend = loader.backend.attention(self.shape, layer if self.kv_layer is None else self.kv_layer, sinks)
        add_output = loader.output(self.out, self.out_norm)

        def mix(residual: Tensor, x: Tensor, step: Step) -> Tensor:
            attended = attend(normalize(project(x)), step)
            return add_output(residual, gate.multiply_into(attended, x) if gate else attended)

        return mix

    def _in_order(self, stored: Matrix) -> tuple[Matrix, Matrix | None]:
        """All queries, keys and values; and the gates."""
        heads = self.shape.query_heads
        by_head = np.arange(self.qkv.outputs).reshape(-1, self.shape.head_dim)
        if self.order == "by_head":
            return stored.rows(by_head[0::3], by_head[1::3], by_head[2::3]), None
        if self.order == "gated":
            queries, gates = by_head[0 : 2 * heads : 2], by_head[1 : 2 * heads : 2]
            return stored.rows(queries, by_head[2 * heads :]), stored.rows(gates)
        if self.order == "no_values":
            return stored.rows(by_head, by_head[heads:]), None
        return stored, None

    def _norms(self, loader: Loader) -> Callable[[Tensor], Tensor]:
        heads, kv_heads, size = self.shape.query_heads, self.shape.kv_heads, self.shape.head_dim
        runs = []  # Each is a norm, its first head and their number, in heads of the norm's own size.
        if self.head_norms and self.norms_span_heads:
            runs.append((loader.norm(self.head_norms[0], heads * size), 0, 1))
            runs.append((loader.norm(self.head_norms[1], kv_heads * size), heads // kv_heads, 1))
        elif self.head_norms:
            runs.append((loader.norm(self.head_norms[0], size), 0, heads))
            if not self.shape.queries_only:
                runs.append((loader.norm(self.head_norms[1], size), heads, kv_heads))
        if self.normalizes_values and not self.shape.queries_only:
            runs.append((loader.norm_with(np.ones(size, np.float32)), heads + kv_heads, kv_heads))

        def normalize(qkv: Tensor) -> Tensor:
            for norm, first, count in runs:
                qkv = norm.on_heads(qkv, first, count)
            return qkv

        return normalize
