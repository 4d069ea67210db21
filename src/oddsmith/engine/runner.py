"""Runs the model, and keeps what it computed for each cached position."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from oddsmith.backends.interface import Ops, Span
from oddsmith.base.machine import reserve
from oddsmith.engine.blocks import Block
from oddsmith.engine.scheduler import Plan
from oddsmith.logprobs import Floats
from oddsmith.models.architecture import ModelSize
from oddsmith.models.decoder import Model

CACHED_TOP = 20
_SCORES = np.dtype(
    [
        ("depth", np.int32),  # How many alternatives are stored, plus one; 0 for nothing at all.
        ("token", np.int32),
        # The fields of a Summary.
        ("logits", np.float32),
        ("ranks", np.int32),
        ("peaks", np.float32),
        ("log_totals", np.float32),
        ("entropies", np.float32),
        ("top_ids", np.int32, CACHED_TOP),
        ("top_logits", np.float32, CACHED_TOP),
    ]
)
# Logits are made this much at a time, but in enough rows for arithmetic, not memory, to set the pace.
_SLICE_BYTES = 12 << 20
_MIN_SLICE_ROWS = 32


def block_bytes(ops: Ops, model: ModelSize) -> int:
    """All that one block costs: keys and values, hidden states and scores."""
    per_position = 4 * model.hidden_size + _SCORES.itemsize
    return ops.cache_block_bytes(model.cache) + ops.block_size * per_position


class Runner:
    def __init__(self, ops: Ops, model: ModelSize, decoder: Model, blocks: int) -> None:
        self._ops, self._decoder, self._block_size = ops, decoder, ops.block_size
        slots = blocks * ops.block_size
        self._cache = ops.new_cache(model.cache, blocks)
        self._hidden = reserve(slots * model.hidden_size * 4).view(np.float32).reshape(slots, -1)
        self.scores = reserve(slots * _SCORES.itemsize).view(_SCORES)
        """For each slot, how the token after it was last scored."""
        self.slice_rows = max(_MIN_SLICE_ROWS, _SLICE_BYTES // (4 * model.vocab_size))

    def slots(self, blocks: Sequence[Block], start: int, end: int) -> list[int]:
        size = self._block_size
        return [blocks[position // size].id * size + position % size for position in range(start, end)]

    def run(self, plan: Plan, touched_blocks: int) -> None:
        size = self._block_size
        self._ops.prepare_cache(self._cache, touched_blocks, plan.copies)
        for source, target in plan.copies:
            for store in (self._hidden, self.scores):
                store[target * size : (target + 1) * size] = store[source * size : (source + 1) * size]
        token_ids: list[int] = []
        slots, spans = [], []
        for sequence, start, length, draft in plan.work:
            if length:
                token_ids += (*sequence.token_ids[start : start + length], *draft)
                slots += self.slots(sequence.blocks, start, start + length + len(draft))
                spans.append(Span(start, length + len(draft), [block.id for block in sequence.blocks]))
        if spans:
            self._hidden[slots] = self._decoder.hidden_states(token_ids, spans, self._cache)
            self.scores["depth"][slots] = 0

    def logits(self, slots: Sequence[int]) -> Iterator[Floats]:
        """The logits that follow these slots, in slices of near-equal size, each made when it is asked for."""
        slices = -(-len(slots) // self.slice_rows)
        bounds = [len(slots) * i // slices for i in range(1, slices + 1)]
        for start, end in itertools.pairwise([0, *bounds]):
            yield self._decoder.logits(self._hidden[slots[start:end]])
