"""The one decoder that every family runs on."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from oddsmith.backends.ops import Activation, Ops, Span, widen
from oddsmith.logprobs import Floats
from oddsmith.models.architecture import Architecture, Projection
from oddsmith.models.checkpoint import Checkpoint


class _Layer(NamedTuple):
    attention_norm: Any
    qkv: Any
    attention_out: Any
    mlp_norm: Any
    mlp_in: Any
    mlp_out: Any


class Decoder:
    def __init__(self, ops: Ops, model: Architecture, checkpoint: Checkpoint) -> None:
        self._ops, self._model = ops, model

        def vector(name: str, size: int) -> Floats:
            return widen(checkpoint.take(name, size))

        def norm(name: str) -> Any:
            bias = vector(f"{name}.bias", model.hidden_size) if model.layer_norm else None
            return ops.load_norm(
                vector(f"{name}.weight", model.hidden_size), bias, model.norm_epsilon, model.layer_norm
            )

        def linear(projection: Projection, activation: Activation = "none", gated: bool = False) -> Any:
            modules, inputs = projection.modules.items(), projection.inputs
            if projection.transposed:
                parts = [checkpoint.take(f"{name}.weight", inputs, size).T for name, size in modules]
            else:
                parts = [checkpoint.take(f"{name}.weight", size, inputs) for name, size in modules]
            bias = np.concatenate([vector(f"{name}.bias", size) for name, size in modules]) if projection.bias else None
            return ops.load_linear(parts, bias, activation, gated)

        # The largest tensors go first, while there is most room for a second copy of one.
        self._embedding, self._output = _load_vocabulary(ops, model, checkpoint)
        self._positions = None
        if model.position_embedding:
            self._positions = linear(Projection({model.position_embedding: model.context_length}, model.hidden_size))
        self._layers = [
            _Layer(
                norm(layer.attention_norm),
                linear(layer.qkv),
                linear(layer.attention_out),
                norm(layer.mlp_norm),
                linear(layer.mlp_in, model.activation, model.gated),
                linear(layer.mlp_out),
            )
            for layer in model.layers
        ]
        self._final_norm = norm(model.final_norm)
        checkpoint.require_all_taken(model.buffers)

    def hidden_states(self, token_ids: list[int], spans: Sequence[Span], cache: Any) -> Floats:
        """The final hidden state of each token. `spans` cut the tokens into sequences."""
        ops = self._ops
        plan = ops.plan_attention(self._model.attention, spans)
        x = ops.embed(self._embedding, token_ids)
        if self._positions is not None:
            x += ops.embed(self._positions, [span.start + i for span in spans for i in range(span.length)])
        for index, layer in enumerate(self._layers):
            qkv = ops.linear(ops.norm(x, layer.attention_norm), layer.qkv)
            x = ops.add_linear(x, ops.attention(qkv, plan, cache, index), layer.attention_out)
            inner = ops.linear(ops.norm(x, layer.mlp_norm), layer.mlp_in)
            x = ops.add_linear(x, inner, layer.mlp_out)
        return ops.to_numpy(ops.norm(x, self._final_norm))

    def logits(self, hidden_states: Floats) -> Floats:
        return self._ops.to_numpy(self._ops.linear(self._ops.from_numpy(hidden_states), self._output))


def _load_vocabulary(ops: Ops, model: Architecture, checkpoint: Checkpoint) -> tuple[Any, Any]:
    """The embedding and the output layer. A tied pair may be stored under either name, or under both."""
    names = [f"{model.embedding}.weight", "lm_head.weight"]
    if model.tied:
        names = [name for name in names if name in checkpoint] or names
    tables = [checkpoint.take(name, model.vocab_size, model.hidden_size) for name in names]
    embedding = ops.load_linear(tables[:1], None)
    if len(tables) == 1 or (model.tied and np.array_equal(tables[0], tables[1])):
        return embedding, embedding
    del tables[0]
    return embedding, ops.load_linear(tables, None)
