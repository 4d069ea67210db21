"""Describes a model as GGUF stores it. There a tensor is named for its role, whatever the family."""

from collections.abc import Container, Mapping
from dataclasses import replace

from oddsmith.checkpoints.gguf.tensors import InterleavedHeads
from oddsmith.models.architecture import Architecture
from oddsmith.models.layers.attention import SelfAttention
from oddsmith.models.layers.feed_forward import MixtureOfExperts, Mlp
from oddsmith.models.layers.layer import FeedForward, Layer
from oddsmith.models.layers.parts import Projection


def as_stored(model: Architecture, tensors: Container[str], unused: tuple[str, ...]) -> Architecture:
    """`tensors` has the file's names, which tell where projections are joined and where they have biases."""
    return replace(
        model,
        norms=replace(model.norms, offset=0.0),  # Conversion has added it.
        prefixes=(),
        embedding="token_embd",
        position_embedding=model.position_embedding and "position_embd",
        layers=[_Block(f"blk.{index}", tensors).layer(layer) for index, layer in enumerate(model.layers)],
        final_norm="output_norm",
        output="output",
        unused=unused,
    )


def interleaved_heads(model: Architecture) -> dict[str, InterleavedHeads]:
    """The modules that hold queries and keys, in a family whose rows conversion reorders."""
    modules = {}
    for index, layer in enumerate(model.layers):
        shape = _attention_of(layer).shape
        counts = {"q": shape.query_heads, "k": shape.kv_heads, "qkv": shape.query_heads + shape.kv_heads}
        for part, count in counts.items():
            modules[f"blk.{index}.attn_{part}"] = InterleavedHeads(count, shape.head_dim)
    return modules


def _attention_of(layer: Layer) -> SelfAttention:
    assert isinstance(layer.mixer, SelfAttention)
    return layer.mixer


class _Block:
    def __init__(self, at: str, tensors: Container[str]) -> None:
        self._at, self._tensors = at, tensors

    def layer(self, layer: Layer) -> Layer:
        attention, feed_forward = self._attention(_attention_of(layer)), self._feed_forward(layer.feed_forward)
        return Layer(f"{self._at}.attn_norm", attention, f"{self._at}.ffn_norm", feed_forward)

    def _attention(self, attention: SelfAttention) -> SelfAttention:
        at, shape = self._at, attention.shape
        queries, keys = shape.query_heads * shape.head_dim, shape.kv_heads * shape.head_dim
        if self._has("attn_qkv.weight"):
            qkv = self._single(attention.qkv, "attn_qkv")
        else:
            qkv = self._joined(attention.qkv, {"attn_q": queries, "attn_k": keys, "attn_v": keys})
        return replace(
            attention,
            qkv=qkv,
            head_norms=attention.head_norms and (f"{at}.attn_q_norm", f"{at}.attn_k_norm"),
            out=self._single(attention.out, "attn_output"),
            out_norm=attention.out_norm and f"{at}.post_attention_norm",
        )

    def _feed_forward(self, feed_forward: FeedForward) -> FeedForward:
        if isinstance(feed_forward, Mlp):
            return self._mlp(feed_forward, "")
        assert isinstance(feed_forward, MixtureOfExperts)
        experts = [self._mlp(expert, f"_exps.{number}") for number, expert in enumerate(feed_forward.experts)]
        return replace(feed_forward, router=self._single(feed_forward.router, "ffn_gate_inp"), experts=experts)

    def _mlp(self, mlp: Mlp, suffix: str) -> Mlp:
        if len(mlp.inner.modules) == 1:
            inner = self._single(mlp.inner, f"ffn_up{suffix}")
        else:
            inner = self._joined(mlp.inner, dict.fromkeys([f"ffn_gate{suffix}", f"ffn_up{suffix}"], mlp.out.inputs))
        out_norm = mlp.out_norm and f"{self._at}.post_ffw_norm"
        return replace(mlp, inner=inner, out=self._single(mlp.out, f"ffn_down{suffix}"), out_norm=out_norm)

    def _single(self, projection: Projection, name: str) -> Projection:
        return self._joined(projection, {name: projection.outputs})

    def _joined(self, projection: Projection, sizes: Mapping[str, int]) -> Projection:
        """No key tells of biases, and no matrix is stored transposed."""
        bias = projection.bias or any(self._has(f"{name}.bias") for name in sizes)
        return Projection({f"{self._at}.{name}": size for name, size in sizes.items()}, projection.inputs, bias)

    def _has(self, name: str) -> bool:
        return f"{self._at}.{name}" in self._tensors
