"""Describes a model as GGUF stores it. There a tensor is named for its role, whatever the family."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, replace

from oddsmith.checkpoints.gguf.tensors import InterleavedHeads
from oddsmith.models.architecture import Architecture
from oddsmith.models.layers.attention import SelfAttention
from oddsmith.models.layers.feed_forward import MixtureOfExperts, Mlp, MlpBesideExperts, WithSharedExpert
from oddsmith.models.layers.layer import FeedForward, Layer, Mixer
from oddsmith.models.layers.parts import Projection
from oddsmith.models.layers.per_layer import PerLayerEmbedding, PerLayerInput
from oddsmith.models.layers.recurrent import GatedDeltaNet, ShortConvolution


def as_stored(
    model: Architecture, tensors: Container[str], renamed: Mapping[str, str], unused: tuple[str, ...]
) -> Architecture:
    """`tensors` has the file's names, which tell where projections are joined and where they have biases."""
    top = _Names("", tensors, renamed)
    reusing = [index for index, layer in enumerate(model.layers) if layer.mixer.cache is None]
    return replace(
        model,
        norms=replace(model.norms, offset=0.0),  # Conversion has added it.
        trained_as=model,
        prefixes=(),
        embedding="token_embd",
        position_embedding=model.position_embedding and "position_embd",
        per_layer_embedding=model.per_layer_embedding and top.per_layer_embedding(model.per_layer_embedding),
        layers=[replace(top, at=f"blk.{index}.").layer(layer) for index, layer in enumerate(model.layers)],
        final_norm=top.name("output_norm"),
        output="output",
        unused=(*unused, *(f"blk.{index}.attn_[kv][._]*" for index in reusing)),
    )


def interleaved_heads(model: Architecture) -> dict[str, InterleavedHeads]:
    """The modules that hold queries and keys, in a family whose rows conversion reorders."""
    modules = {}
    for index, layer in enumerate(model.layers):
        assert isinstance(layer.mixer, SelfAttention)
        shape = layer.mixer.shape
        counts = {"q": shape.query_heads, "k": shape.kv_heads, "qkv": shape.query_heads + shape.kv_heads}
        for part, count in counts.items():
            modules[f"blk.{index}.attn_{part}"] = InterleavedHeads(count, shape.head_dim)
    return modules


def _reordered(projection: Projection) -> Projection:
    """Conversion has moved its rows or columns, so no adapter fits it."""
    return replace(projection, trained_as={})


@dataclass(frozen=True)
class _Names:
    at: str
    tensors: Container[str]
    renamed: Mapping[str, str]

    def name(self, role: str) -> str:
        return self.at + self.renamed.get(role, role)

    def layer(self, layer: Layer) -> Layer:
        return replace(
            layer,
            mixer_norm=layer.mixer_norm and self.name("attn_norm"),
            mixer=self._mixer(layer.mixer),
            feed_forward_norm=layer.feed_forward_norm and self.name("ffn_norm"),
            feed_forward=self._feed_forward(layer.feed_forward),
            own_input=layer.own_input and self._own_input(layer.own_input),
            scalar=layer.scalar and self.name("layer_output_scale.weight"),
        )

    def per_layer_embedding(self, embedding: PerLayerEmbedding) -> PerLayerEmbedding:
        table = self._projection(embedding.table, "per_layer_token_embd")
        projection = self._projection(embedding.projection, "per_layer_model_proj")
        return replace(embedding, table=table, projection=projection, norm="per_layer_proj_norm")

    def _own_input(self, own: PerLayerInput) -> PerLayerInput:
        gate, out = self._projection(own.gate, "inp_gate"), self._projection(own.out, "proj")
        return replace(own, gate=gate, out=out, out_norm=self.name("post_norm"))

    def _mixer(self, mixer: Mixer) -> Mixer:
        if isinstance(mixer, ShortConvolution):
            return ShortConvolution(
                inner=self._projection(mixer.inner, "shortconv.in_proj"),
                filter=replace(mixer.filter, module=self.name("shortconv.conv")),
                out=self._projection(mixer.out, "shortconv.out_proj"),
            )
        if isinstance(mixer, GatedDeltaNet):
            return self._delta_net(mixer)
        assert isinstance(mixer, SelfAttention)
        return self._attention(mixer)

    def _attention(self, attention: SelfAttention) -> SelfAttention:
        shape, qkv = attention.shape, attention.qkv
        if len(qkv.modules) == 1 and not shape.queries_only:
            queries, keys = shape.query_heads * shape.head_dim, shape.kv_heads * shape.head_dim
            qkv = qkv.stored_as({"q": queries, "k": keys, "v": keys})
        if attention.order == "by_head":
            qkv = _reordered(qkv)
        return replace(
            attention,
            qkv=self._projection(qkv, "attn_q", "attn_k", "attn_v", joined="attn_qkv"),
            order="plain" if attention.order == "by_head" else attention.order,
            head_norms=attention.head_norms and (self.name("attn_q_norm"), self.name("attn_k_norm")),
            sinks=attention.sinks and self.name("attn_sinks.weight"),
            out=self._projection(attention.out, "attn_output"),
            out_norm=attention.out_norm and self.name("post_attention_norm"),
        )

    def _delta_net(self, net: GatedDeltaNet) -> GatedDeltaNet:
        if net.shape.key_heads not in (1, net.shape.value_heads):
            net = replace(net, inner=_reordered(net.inner), gates=_reordered(net.gates), out=_reordered(net.out))
        return GatedDeltaNet(
            shape=replace(net.shape, tiled=True),  # Conversion has reordered the value heads in every tensor.
            inner=self._projection(net.inner, "attn_qkv", "attn_gate", joined="attn_qkv_gate"),
            filter=replace(net.filter, module=self.name("ssm_conv1d")),
            gates=self._projection(net.gates, "ssm_beta", "ssm_alpha", joined="ssm_beta_alpha"),
            rates=self.name("ssm_a"),
            rates_are_logs=False,
            biases=self.name("ssm_dt.bias"),
            norm=self.name("ssm_norm"),
            out=self._projection(net.out, "ssm_out"),
        )

    def _feed_forward(self, kind: FeedForward) -> FeedForward:
        if isinstance(kind, Mlp):
            return self._mlp(kind)
        if isinstance(kind, WithSharedExpert):
            gate = self._projection(kind.gate, "ffn_gate_inp_shexp")
            return WithSharedExpert(self._mlp(kind.mlp, "_shexp"), self._mixture(kind.mixture), gate)
        if isinstance(kind, MlpBesideExperts):
            return MlpBesideExperts(
                mlp=replace(self._mlp(kind.mlp), out_norm=self.name("post_ffw_norm_1")),
                mixture=self._mixture(kind.mixture),
                router_scale=self.name("ffn_gate_inp.scale"),
                experts_norm=self.name("pre_ffw_norm_2"),
                experts_out_norm=self.name("post_ffw_norm_2"),
                out_norm=self.name("post_ffw_norm"),
            )
        assert isinstance(kind, MixtureOfExperts)
        return self._mixture(kind)

    def _mixture(self, mixture: MixtureOfExperts) -> MixtureOfExperts:
        return replace(
            mixture,
            router=self._projection(mixture.router, "ffn_gate_inp"),
            experts=[self._mlp(expert, f"_exps.{number}") for number, expert in enumerate(mixture.experts)],
            bias=mixture.bias and self.name("exp_probs_b.bias"),
            scales=mixture.scales and self.name("ffn_down_exps.scale"),
        )

    def _mlp(self, mlp: Mlp, suffix: str = "") -> Mlp:
        if len(mlp.inner.modules) == 1 and not mlp.alternating:
            inner = self._projection(mlp.inner, f"ffn_up{suffix}")
        else:
            halves = mlp.inner.stored_as(dict.fromkeys(["gate", "up"], mlp.out.inputs))
            inner = self._projection(halves, f"ffn_gate{suffix}", f"ffn_up{suffix}", joined=f"ffn_gate_up{suffix}")
        out, out_norm = self._projection(mlp.out, f"ffn_down{suffix}"), mlp.out_norm and self.name("post_ffw_norm")
        return replace(mlp, inner=inner, alternating=False, out=out, out_norm=out_norm)

    def _projection(self, projection: Projection, *roles: str, joined: str | None = None) -> Projection:
        """With a role for each of its modules. No key tells of biases, and no matrix is stored transposed."""
        modules = dict(zip(map(self.name, roles), projection.modules.values(), strict=False))
        joined = joined and self.name(joined)
        bias = projection.bias or any(f"{name}.bias" in self.tensors for name in (*modules, joined))
        return Projection(modules, projection.inputs, bias, joined=joined, trained_as=projection.trained_modules)
