"""The one decoder that every family runs on."""

from oddsmith.backends.interface import Backend, Linear, Step, Tensor
from oddsmith.backends.weights import are_copies
from oddsmith.checkpoints.tensor_source import TensorSource
from oddsmith.models.adapter_sites import AdapterSites
from oddsmith.models.architecture import Architecture
from oddsmith.models.layers.parts import Loader


class Decoder:
    def __init__(
        self, backend: Backend, model: Architecture, tensors: TensorSource, sites: AdapterSites | None = None
    ) -> None:
        self._backend, self._embedding_scale = backend, model.embedding_scale
        loader, width = Loader(backend, tensors, model.norms, model.branch_scale, sites), model.hidden_size
        # The largest tensors go first, while there is most room for a second copy of one.
        tables = _load_vocabulary(backend, model, tensors)
        self.is_tied = tables[0] is tables[1]
        self._embedding, output = (
            loader.adaptable(table, described.origins, width)
            for table, described in zip(tables, model.token_tables, strict=True)
        )
        self._positions = loader.linear(model.position_table, exact=True) if model.position_table else None
        self._per_layer, widths = None, [width]
        if own := model.per_layer_embedding:
            self._per_layer, widths = own.load(loader), [width, own.width]
        self._layers = [
            backend.compile(layer.load(loader, number, width), *widths) for number, layer in enumerate(model.layers)
        ]
        final_norm = loader.norm(model.final_norm, width)
        tensors.require_all_taken(model.unused)

        def head(x: Tensor, step: None) -> Tensor:
            logits = output(x)
            if model.logit_scale:
                logits *= model.logit_scale
            return backend.soft_cap(logits, model.logit_cap) if model.logit_cap else logits

        self._final_norm = backend.compile(lambda x, step: final_norm(x), width)
        self._head = backend.compile(head, width)

    def hidden_states(self, step: Step) -> Tensor:
        x = self._backend.embed(self._embedding, step.token_ids)
        if self._embedding_scale:
            x *= self._embedding_scale
        if self._positions is not None:
            x += self._backend.embed(self._positions, step.positions)
        inputs = [self._per_layer(x, step)] if self._per_layer else []
        for layer in self._layers:
            x = layer(x, step, *inputs)
        return self._final_norm(x, step)

    def logits(self, hidden_states: Tensor) -> Tensor:
        return self._head(hidden_states, None)


def _load_vocabulary(backend: Backend, model: Architecture, tensors: TensorSource) -> tuple[Linear, Linear]:
    """The embedding and the output layer. A tied pair may be stored under either name, or under both."""
    names = list(model.table_names)
    if model.tied:
        names = [name for name in names if name in tensors] or names
    tables = [tensors.take(name, model.vocab_size, model.hidden_size) for name in names]
    embedding = backend.linear(tables[:1], None)
    if len(tables) == 1 or (model.tied and are_copies(tables[0], tables[1])):
        return embedding, embedding
    del tables[0]
    return embedding, backend.linear(tables, None)
