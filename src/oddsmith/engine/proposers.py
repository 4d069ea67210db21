"""Guesses at a sample's next tokens, for the engine to compute ahead.

A guess never changes a result. Each token is still chosen from its own logits with its own random number, and what
was computed for a guess is used only if the choice agrees.
"""

import itertools
import sys

from oddsmith.decoding.continuation import Continuation

_MATCH_LENGTHS = (1, 2, 3, 4, 6, 8, 12, 16, 24)


class Drafter:
    def __init__(self, sample: Continuation) -> None:
        self._sample = sample
        self._text = ""
        """A character for each token, since strings can be searched quickly."""
        self._doubt = 0
        """How many of the shorter matches to pass over. Each wasted guess adds one, so misses soon cost nothing."""
        self._last_guess: tuple[int, int] | None = None

    def draft(self, tokens: list[int], most: int) -> list[int]:
        """`tokens` are the prompt's and the sample's."""
        sample = self._sample
        most = min(most, sample.spec.max_tokens - len(sample.token_ids) - 1)
        if most <= 0:
            return []
        if self._last_guess:
            position, token = self._last_guess
            self._doubt = max(0, self._doubt + (-1 if tokens[position : position + 1] == [token] else 1))
        repeated = self._repeated(tokens, most)
        self._last_guess = (len(tokens), repeated[0]) if repeated else None
        return sample.matcher.amended(repeated, most) if sample.spec.grammar else repeated

    def _repeated(self, tokens: list[int], most: int) -> list[int]:
        """What followed the last time that the text ended as it does now. The longer the match, the more is risked."""
        self._text = text = self._text + "".join(chr(token % sys.maxunicode) for token in tokens[len(self._text) :])
        matched, end = 0, len(text) - 1
        # One token is a poor clue, unless a grammar will vet the guess.
        passed_over = self._doubt + (not self._sample.spec.grammar)
        for length in _MATCH_LENGTHS[min(passed_over, len(_MATCH_LENGTHS) - 1) :]:
            if (start := text.rfind(text[-length:], 0, end)) < 0:
                break
            matched, end = length, start + length
        count = min(most, matched)
        return list(itertools.islice(itertools.cycle(tokens[end : end + count]), count))
