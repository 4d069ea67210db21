"""The built-in controls. Each gives its part of the `Edits` that the backend makes to a row of logits."""

import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from oddsmith.backends.sampler import Bias, Counts, Edits, Repetition
from oddsmith.base.arrays import Indexes
from oddsmith.decoding.continuation import Continuation, Rule
from oddsmith.text.prefixes import token_mask


def _all_tokens(continuation: Continuation) -> Indexes:
    return np.concatenate([continuation.request.prompt_array, np.array(continuation.generated(), np.intp)])


def ban(ids: Sequence[int]) -> Rule:
    banned = np.array(ids, np.intp)
    return lambda edits, continuation: edits.banned.append(banned)


def follow_grammar(edits: Edits, continuation: Continuation) -> None:
    if not continuation.held:  # Token healing has its own mask until the prompt's bytes are written.
        edits.allowed.append(continuation.matcher.allowed())


def allow_only(ids: Sequence[int], vocab_size: int) -> Rule:
    mask = token_mask(ids, vocab_size)
    return lambda edits, continuation: edits.allowed.append(mask)


def end_thinking(vocab_size: int) -> Rule:
    def rule(edits: Edits, continuation: Continuation) -> None:
        if (budget := continuation.thinking_budget) is None:
            return
        token = budget.due_token(inside_character=bool(continuation.detokenizer.pending))
        if token is not None:
            allow_only([token], vocab_size)(edits, continuation)

    return rule


def add_bias(biases: Mapping[int, float]) -> Rule:
    bias = Bias(np.array(list(biases), np.intp), np.array(list(biases.values()), np.float32))

    def rule(edits: Edits, continuation: Continuation) -> None:
        edits.bias = bias

    return rule


def penalize_repetition(penalty: float) -> Rule:
    def rule(edits: Edits, continuation: Continuation) -> None:
        edits.repetition = Repetition(_all_tokens(continuation), penalty)

    return rule


def penalize_output(frequency: float, presence: float) -> Rule:
    def rule(edits: Edits, continuation: Continuation) -> None:
        ids, counts = np.unique(np.array(continuation.generated(), np.intp), return_counts=True)
        edits.counts = Counts(ids, counts.astype(np.float32), frequency, presence)

    return rule


def ban_repeated_ngrams(size: int) -> Rule:
    def rule(edits: Edits, continuation: Continuation) -> None:
        tokens = _all_tokens(continuation)
        ends = np.arange(size - 1, len(tokens))  # Of the n-grams that begin as the next one would.
        for back in range(1, size):
            if not len(ends):
                return
            ends = ends[tokens[ends - back] == tokens[-back]]
        edits.banned.append(tokens[ends])

    return rule


def delay_stop(ids: Collection[int], until: float = math.inf) -> Rule:
    stops = np.array(list(ids), np.intp)

    def rule(edits: Edits, continuation: Continuation) -> None:
        if continuation.num_generated >= until:
            return
        if continuation.controls.grammar:  # A finished grammar wins.
            edits.postponed.append(stops)
        else:
            edits.banned.append(stops)

    return rule
