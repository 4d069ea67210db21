"""The controls that change logits: a function for each, and the order they run in."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np

from oddsmith.backends.native.sampler import Vocabulary
from oddsmith.decoding.bad_words import BadWords
from oddsmith.decoding.continuation import Continuation, Rule
from oddsmith.logprobs import Floats
from oddsmith.sampling_params import SamplingParams
from oddsmith.text.tokenizer import Tokenizer


def ban(ids: Sequence[int]) -> Rule:
    banned = np.array(ids)

    def rule(logits: Floats, continuation: Continuation) -> None:
        logits[banned] = -np.inf

    return rule


def follow_grammar(vocabulary: Vocabulary) -> Rule:
    return lambda logits, continuation: vocabulary.mask(logits, continuation.matcher.allowed())


def allow_only(ids: Sequence[int]) -> Rule:
    allowed = np.array(ids)

    def rule(logits: Floats, continuation: Continuation) -> None:
        kept = logits[allowed]
        logits.fill(-np.inf)
        logits[allowed] = kept

    return rule


def add_bias(biases: Mapping[int, float]) -> Rule:
    ids, amounts = np.array(list(biases)), np.array(list(biases.values()), np.float32)

    def rule(logits: Floats, continuation: Continuation) -> None:
        logits[ids] += amounts

    return rule


def penalize_repetition(prompt_ids: Sequence[int], penalty: float) -> Rule:
    in_prompt = np.unique(prompt_ids)

    def rule(logits: Floats, continuation: Continuation) -> None:
        ids = np.concatenate([in_prompt, np.array(continuation.token_ids, np.intp)])
        seen = logits[ids]
        logits[ids] = np.where(seen > 0, seen / penalty, seen * penalty)

    return rule


def penalize_output(frequency: float, presence: float) -> Rule:
    def rule(logits: Floats, continuation: Continuation) -> None:
        ids, counts = np.unique(np.array(continuation.token_ids, np.intp), return_counts=True)
        logits[ids] = logits[ids] - frequency * counts.astype(np.float32) - presence

    return rule


def ban_repeated_ngrams(prompt_ids: Sequence[int], size: int) -> Rule:
    prompt = np.array(prompt_ids)

    def rule(logits: Floats, continuation: Continuation) -> None:
        tokens = np.concatenate([prompt, np.array(continuation.token_ids, np.intp)])
        ends = np.arange(size - 1, len(tokens))  # Of the n-grams that begin as the next one would.
        for back in range(1, size):
            if not len(ends):
                return
            ends = ends[tokens[ends - back] == tokens[-back]]
        logits[tokens[ends]] = -np.inf

    return rule


def delay_stop(ids: Collection[int], until: float) -> Rule:
    stops = np.array(list(ids), np.intp)

    def rule(logits: Floats, continuation: Continuation) -> None:
        if len(continuation.token_ids) < until:
            before = logits[stops]
            logits[stops] = -np.inf
            if continuation.spec.grammar and logits.max() == -np.inf:  # A finished grammar wins.
                logits[stops] = before

    return rule


def can_raise_logits(params: SamplingParams) -> bool:
    return (
        any(bias > 0 for bias in (params.logit_bias or {}).values())
        or params.repetition_penalty < 1
        or min(params.presence_penalty, params.frequency_penalty) < 0
    )


def apply_rules(rules: Sequence[Rule], logits: Floats, continuation: Continuation) -> None:
    with np.errstate(all="ignore"):  # What overflows fails its request at the draw; it need not warn too.
        for rule in rules:
            rule(logits, continuation)


class RuleBook:
    """Makes the rules of a request, for one model."""

    def __init__(self, vocabulary: Vocabulary, tokenizer: Tokenizer, vocab_size: int, eos_ids: Collection[int]) -> None:
        self._vocabulary, self._eos_ids = vocabulary, eos_ids
        unknown = tokenizer.unknown_ids(vocab_size)
        self._always = [ban(unknown)] if unknown else []
        self._bad_words = functools.cache(lambda text_bytes: BadWords(text_bytes, vocab_size))

    def rules(self, params: SamplingParams, prompt_ids: list[int], text_bytes: Callable[[int], bytes]) -> list[Rule]:
        rules = self._always[:]
        constrained = params.structured_outputs or params.guided_decoding
        if constrained:
            rules.append(follow_grammar(self._vocabulary))
        if params.allowed_token_ids:
            rules.append(allow_only(params.allowed_token_ids))
        if params.logit_bias:
            rules.append(add_bias(params.logit_bias))
        if params.repetition_penalty != 1:
            rules.append(penalize_repetition(prompt_ids, params.repetition_penalty))
        if params.frequency_penalty or params.presence_penalty:
            rules.append(penalize_output(params.frequency_penalty, params.presence_penalty))
        if params.bad_words:
            rules.append(self._bad_words(text_bytes).rule(params.bad_words))
        if params.no_repeat_ngram_size:
            rules.append(ban_repeated_ngrams(prompt_ids, params.no_repeat_ngram_size))
        # These come last, because they ask whether anything else is left.
        if params.min_tokens:
            rules.append(delay_stop({*self._eos_ids, *(params.stop_token_ids or ())}, params.min_tokens))
        if constrained and params.ignore_eos:  # Nothing can follow EOS in a grammar, so it is put off instead.
            rules.append(delay_stop(self._eos_ids, np.inf))
        return rules
