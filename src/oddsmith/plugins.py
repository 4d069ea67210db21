"""The logits-processor plugin that ships with Oddsmith, and the example to follow in writing one."""

import functools
from collections.abc import Collection

import numpy as np

from oddsmith.base import checks as check
from oddsmith.base import portable_math
from oddsmith.base.arrays import Floats
from oddsmith.sampling_params import LogitsProcessor, SamplingParams

# Matches are followed no further back than this, which bounds the work on a text that loops.
_LONGEST_MATCH = 50


class DryPenalty:
    """DRY ("don't repeat yourself") penalises a token that would lengthen a repeat of earlier text.

    If the last m tokens have appeared before, followed by some token, that token loses
    `dry_multiplier * dry_base ** (m - dry_allowed_length)`, provided that m is at least
    `dry_allowed_length`. No match reaches across a token id in `dry_sequence_breakers`.
    """

    extra_args = ("dry_multiplier", "dry_base", "dry_allowed_length", "dry_sequence_breakers")

    def for_request(self, params: SamplingParams) -> LogitsProcessor | None:
        args = params.extra_args or {}
        if not any(key in args for key in self.extra_args):
            return None
        multiplier = check.number("dry_multiplier", args.get("dry_multiplier"), 0)
        base = check.number("dry_base", args.get("dry_base", 1.75), 1, 100)
        allowed = check.integer("dry_allowed_length", args.get("dry_allowed_length", 2), 1, _LONGEST_MATCH)
        breakers = check.token_ids("dry_sequence_breakers", args.get("dry_sequence_breakers", []))
        return functools.partial(_dry, multiplier, base, allowed, set(breakers)) if multiplier else None


def _dry(
    multiplier: float,
    base: float,
    allowed: int,
    breakers: Collection[int],
    prompt_ids: list[int],
    output_ids: list[int],
    logits: Floats,
) -> Floats:
    tokens = np.array(prompt_ids + output_ids)
    penalties = np.zeros_like(logits)
    followers = np.arange(len(tokens))  # The positions before which the last `length` tokens appeared.
    for length in range(1, min(_LONGEST_MATCH + 1, len(tokens))):
        followers = followers[followers >= length]
        followers = followers[tokens[followers - length] == tokens[-length]]
        if not len(followers) or tokens[-length] in breakers:
            break
        if length >= allowed:
            penalties[tokens[followers]] = min(multiplier * portable_math.power(base, length - allowed), 1e30)
    return logits - penalties
