"""The one decoder that every family runs on."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from oddsmith.backends.interface import Activation, AttentionShape, LayerFunction, LayerOps, Ops, Span, Tensor, widen
from oddsmith.checkpoints.tensors import Checkpoint
from oddsmith.logprobs import Floats
from oddsmith.models.architecture import Architecture, Layer, Mixture, Mlp, Projection


class Model(Protocol):
    """What the engine runs."""

    def hidden_states(self, token_ids: list[int], spans: Sequence[Span], cache: Any) -> Floats:
        """The final hidden state of each token. `spans` cut the tokens into sequences."""

    def logits(self, hidden_states: Floats) -> Floats: ...


class _Mlp(NamedTuple):
    inner: Any
    out: Any


class _Mixture(NamedTuple):
    router: Any
    experts: list[_Mlp]
    settings: Mixture

    def add_to(self, ops: Ops, total: Tensor, x: Tensor) -> Tensor:
        """Experts go in order of their numbers, so each token's sum is the same in any batch."""
        chosen, shares = _route(ops.to_numpy(ops.linear(x, self.router)), self.settings)
        for number in np.unique(chosen).tolist():
            rows, places = np.nonzero(chosen == number)
            inner, out = self.experts[number]
            total[rows] += ops.linear(ops.linear(x[rows], inner), out) * ops.from_numpy(shares[rows, places, None])
        return total


class _Layer(NamedTuple):
    number: int
    attention_norm: Any
    qkv: Any
    head_norms: list[Any]
    attention: AttentionShape
    attention_out: Any
    after_attention: Any
    mlp_norm: Any
    mlp: _Mlp | _Mixture
    after_mlp: Any

    def forward(self, ops: Ops, x: Tensor, plan: Any, cache: Any) -> Tensor:
        qkv = ops.linear(ops.norm(x, self.attention_norm), self.qkv)
        if self.head_norms:
            qkv = ops.norm_heads(qkv, self.attention, *self.head_norms)
        x = _add(ops, x, ops.attention(qkv, plan, cache, self.number), self.attention_out, self.after_attention)
        normed = ops.norm(x, self.mlp_norm)
        if isinstance(self.mlp, _Mixture):
            return self.mlp.add_to(ops, x, normed)
        return _add(ops, x, ops.linear(normed, self.mlp.inner), self.mlp.out, self.after_mlp)


def _add(ops: LayerOps, total: Tensor, x: Tensor, linear: Any, norm: Any) -> Tensor:
    return ops.add_linear(total, x, linear) if norm is None else ops.add(total, ops.norm(ops.linear(x, linear), norm))


class _Loader:
    def __init__(self, ops: Ops, model: Architecture, checkpoint: Checkpoint) -> None:
        self._ops, self._model, self._checkpoint = ops, model, checkpoint

    def _vector(self, name: str, size: int) -> Floats:
        return widen(self._checkpoint.take(name, size))

    def norm(self, name: str, size: int | None = None) -> Any:
        model, size = self._model, size or self._model.hidden_size
        weight = self._vector(f"{name}.weight", size) + model.norm_offset
        bias = self._vector(f"{name}.bias", size) if model.layer_norm else None
        return self._ops.load_norm(weight, bias, model.norm_epsilon, model.layer_norm)

    def linear(
        self, projection: Projection, activation: Activation = "none", gated: bool = False, exact: bool = False
    ) -> Any:
        modules, inputs, take = projection.modules.items(), projection.inputs, self._checkpoint.take
        if projection.transposed:
            parts = [take(f"{name}.weight", inputs, size).T for name, size in modules]
        else:
            parts = [take(f"{name}.weight", size, inputs) for name, size in modules]
        bias = (
            np.concatenate([self._vector(f"{name}.bias", size) for name, size in modules]) if projection.bias else None
        )
        return self._ops.load_linear(parts, bias, activation, gated, exact)

    def _mlp(self, mlp: Mlp) -> _Mlp:
        return _Mlp(self.linear(mlp.inner, self._model.activation, self._model.gated), self.linear(mlp.out))

    def layer(self, number: int, layer: Layer) -> LayerFunction:
        after_attention, after_mlp = map(self.norm, layer.output_norms) if layer.output_norms else (None, None)
        mlp = layer.mlp
        loaded = _Layer(
            number,
            self.norm(layer.attention_norm),
            self.linear(layer.qkv),
            [self.norm(name, layer.attention.head_dim) for name in layer.head_norms or ()],
            layer.attention,
            self.linear(layer.attention_out),
            after_attention,
            self.norm(layer.mlp_norm),
            self._mlp(mlp)
            if isinstance(mlp, Mlp)
            else _Mixture(self.linear(mlp.router, exact=True), list(map(self._mlp, mlp.experts)), mlp),
            after_mlp,
        )
        if isinstance(mlp, Mixture):  # Which ops it calls depends on the tokens.
            return functools.partial(loaded.forward, self._ops)
        return self._ops.fuse(loaded.forward, self._model.hidden_size, layer.attention)

    def vocabulary(self) -> tuple[Any, Any]:
        """The embedding and the output layer. A tied pair may be stored under either name, or under both."""
        model, names = self._model, [f"{self._model.embedding}.weight", "lm_head.weight"]
        if model.tied:
            names = [name for name in names if name in self._checkpoint] or names
        tables = [self._checkpoint.take(name, model.vocab_size, model.hidden_size) for name in names]
        embedding = self._ops.load_linear(tables[:1], None)
        if len(tables) == 1 or (model.tied and np.array_equal(tables[0], tables[1])):
            return embedding, embedding
        del tables[0]
        return embedding, self._ops.load_linear(tables, None)


class Decoder:
    def __init__(self, ops: Ops, model: Architecture, checkpoint: Checkpoint) -> None:
        self._ops, self._model, load = ops, model, _Loader(ops, model, checkpoint)
        # The largest tensors go first, while there is most room for a second copy of one.
        self._embedding, self._output = load.vocabulary()
        self._positions = None
        if name := model.position_embedding:
            self._positions = load.linear(Projection({name: model.context_length}, model.hidden_size), exact=True)
        self._shapes: list[AttentionShape] = list(dict.fromkeys(layer.attention for layer in model.layers))
        self._layers = [
            (load.layer(i, layer), self._shapes.index(layer.attention)) for i, layer in enumerate(model.layers)
        ]
        """Each with the number of its plan, which layers that attend alike share."""
        self._final_norm = load.norm(model.final_norm)
        checkpoint.require_all_taken(model.unused)

    def hidden_states(self, token_ids: list[int], spans: Sequence[Span], cache: Any) -> Floats:
        ops = self._ops
        plans = [ops.plan_attention(shape, spans) for shape in self._shapes]
        x = ops.embed(self._embedding, token_ids)
        if self._model.embedding_scale:
            x *= self._model.embedding_scale
        if self._positions is not None:
            x += ops.embed(self._positions, [span.start + i for span in spans for i in range(span.length)])
        for layer, plan in self._layers:
            x = layer(x, plans[plan], cache)
        return ops.to_numpy(ops.norm(x, self._final_norm))

    def logits(self, hidden_states: Floats) -> Floats:
        ops, cap = self._ops, self._model.logit_cap
        logits = ops.linear(ops.from_numpy(hidden_states), self._output)
        return ops.to_numpy(ops.soft_cap(logits, cap) if cap else logits)


def _route(logits: Floats, mixture: Mixture) -> tuple[Any, Floats]:
    """Each row's experts, and their shares."""
    chosen = np.argsort(-logits, axis=1, kind="stable")[:, : mixture.chosen]
    with np.errstate(invalid="ignore"):  # NaN fails its own request, further on.
        weights = np.exp(logits - logits.max(axis=1, keepdims=True), dtype=np.float64)
    shares = np.take_along_axis(weights, chosen, axis=1)
    return chosen, (shares / (shares if mixture.normalized else weights).sum(axis=1, keepdims=True)).astype(np.float32)
