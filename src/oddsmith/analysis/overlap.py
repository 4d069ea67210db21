"""The end of a context, where it shares a token with what follows: " Fra", when the whole text has " France".

Scoring backs up to the last token that both have, and divides by the probability of the context's remaining bytes.
"""

import bisect
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from oddsmith.analysis.windows import Window, last_mass
from oddsmith.base import portable_math
from oddsmith.base.sequences import shared_length
from oddsmith.errors import GenerationError
from oddsmith.frontend.frontend import Ask
from oddsmith.outputs import RequestOutput
from oddsmith.sampling_params import SamplingParams
from oddsmith.text.prefixes import TokenPrefixes, token_mask
from oddsmith.text.tokenizer import Tokenizer


class _Choice(NamedTuple):
    """The tokens that cover some bytes."""

    mask: bytes
    best: SamplingParams
    """Takes the likeliest of them."""


class _Route(NamedTuple):
    """One way to write the remaining bytes: the tokens that a window scores, then any token that covers the rest."""

    window: Window
    choice: _Choice


class Remainder(NamedTuple):
    """What the model makes of the context's remaining bytes."""

    logprob: float
    best_tokens: dict[tuple[int, ...], int]
    """After the tokens of each route, the likeliest token that covers the rest."""


class Overlap(NamedTuple):
    shared: int
    """How many tokens the context has in common with every whole text."""
    routes: list[_Route]
    starts: list[int]
    """For each whole text, the position of its first token that has more than the context's bytes."""

    def asks(self, temperature: float = 1.0) -> list[Ask]:
        asks = []
        for window, choice in self.routes:
            # The mass is read at a further token. Any will do.
            longer = window._replace(token_ids=[*window.token_ids, window.token_ids[-1]])
            asks += [longer.ask(temperature=temperature, mass_mask=choice.mask), Ask(window.token_ids, choice.best)]
        return asks

    def read(self, outputs: Iterator[RequestOutput]) -> Remainder:
        logprobs, best_tokens = [], {}
        for window, _ in self.routes:
            scored = next(outputs)
            lead = window.scores(scored).arrays.chosen[:-1].tolist()
            logprobs.append(math.fsum([*lead, last_mass(scored)]))
            best_tokens[tuple(window.token_ids)] = _chosen(next(outputs))
        return Remainder(portable_math.log_sum_exp(logprobs) if logprobs else 0.0, best_tokens)


def _chosen(output: RequestOutput) -> int:
    if output.error:
        raise GenerationError(f"Scoring failed. {output.error}")
    return output.outputs[0].token_ids[0]


class OverlapFinder:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._bytes, self._vocab_size = tokenizer.token_bytes, vocab_size
        self._prefixes = TokenPrefixes(tokenizer.token_bytes, vocab_size)
        # Half of a vocabulary can begin with a space, so requests share these lists.
        self._choice = functools.lru_cache(maxsize=256)(self._choice_covering)

    def find(self, context: list[int], wholes: Sequence[list[int]]) -> Overlap:
        """Each of `wholes` is the tokens of the context's text and a continuation together."""
        shared = min(shared_length(context, whole) for whole in wholes)
        if shared == len(context):
            return Overlap(shared, [], [shared] * len(wholes))
        tails = [ids[shared:] for ids in (context, *wholes)]
        # Less than the context has, if the tokenizer's normalizer joins characters across the boundary.
        texts = [b"".join(map(self._bytes, tail)) for tail in tails]
        remaining = texts[0][: min(shared_length(texts[0], text) for text in texts)]
        choices: dict[tuple[int, ...], _Choice | None] = {}
        starts = []
        for tail in tails:
            offsets = [0, *itertools.accumulate(len(self._bytes(token)) for token in tail)]
            for count in range(bisect.bisect_left(offsets, len(remaining))):
                choices[tuple(tail[:count])] = self._choice(remaining[offsets[count] :])
            starts.append(shared + bisect.bisect_right(offsets, len(remaining)) - 1)
        routes = [
            _Route(Window([*context[:shared], *lead], shared), choice) for lead, choice in choices.items() if choice
        ]
        return Overlap(shared, routes, starts[1:])

    def _choice_covering(self, rest: bytes) -> _Choice | None:
        if not (covering := self._prefixes.covering(rest)):
            return None
        best = SamplingParams(max_tokens=1, temperature=0, allowed_token_ids=covering)
        return _Choice(token_mask(covering, self._vocab_size), best)
