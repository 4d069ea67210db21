"""Where the speculator's guesses come from."""

import itertools
import sys
import weakref
from dataclasses import dataclass, field
from typing import Protocol

from oddsmith.decoding.continuation import Continuation
from oddsmith.decoding.sampling import forced_tokens

_MATCH_LENGTHS = (1, 2, 3, 4, 6, 8, 12, 16, 24)


@dataclass
class Draft:
    sample: Continuation
    most: int
    tokens: list[int] = field(default_factory=list)


class Proposer(Protocol):
    def propose(self, drafts: list[Draft], rows: int) -> None:
        """Keeps, amends or replaces what the proposers before it came to. The step has so many rows already."""


class ForcedProposer:
    """`forced_token_ids` are certain."""

    def propose(self, drafts: list[Draft], rows: int) -> None:
        for draft in drafts:
            draft.tokens = forced_tokens(draft.sample, draft.most) or draft.tokens


@dataclass
class _Lookup:
    text: str = ""
    """A character for each token, since strings can be searched quickly."""
    doubt: int = 0
    """How many of the shorter matches to pass over. Each wasted guess adds one, so misses soon cost nothing."""
    last_guess: tuple[int, int] | None = None
    """Its position and its first token."""


class NgramProposer:
    """N-gram lookup in the prompt and the output so far. The longer the match, the more is risked."""

    def __init__(self) -> None:
        self._lookups = weakref.WeakKeyDictionary[Continuation, _Lookup]()

    def propose(self, drafts: list[Draft], rows: int) -> None:
        for draft in drafts:
            draft.tokens = draft.tokens or self._look_up(draft.sample, draft.most)

    def _look_up(self, sample: Continuation, most: int) -> list[int]:
        lookup, tokens = self._lookups.setdefault(sample, _Lookup()), sample.token_ids
        if lookup.last_guess:
            position, token = lookup.last_guess
            was_right = tokens[position : position + 1] == [token]
            lookup.doubt = max(0, lookup.doubt - 1) if was_right else lookup.doubt + 1
        lookup.text += "".join(chr(token % sys.maxunicode) for token in tokens[len(lookup.text) :])

        # One token is a poor clue, unless a grammar will vet the guess.
        passed_over = lookup.doubt if sample.controls.grammar else lookup.doubt + 1
        matched, end = _longest_match(lookup.text, _MATCH_LENGTHS[min(passed_over, len(_MATCH_LENGTHS) - 1) :])
        count = min(most, matched)
        guess = list(itertools.islice(itertools.cycle(tokens[end : end + count]), count))
        lookup.last_guess = (len(tokens), guess[0]) if guess else None
        return guess


def _longest_match(text: str, lengths: tuple[int, ...]) -> tuple[int, int]:
    """The longest of `lengths` at which the text's ending has appeared before, and where that appearance ends."""
    matched, end = 0, len(text) - 1
    for length in lengths:
        if (start := text.rfind(text[-length:], 0, end)) < 0:
            break
        matched, end = length, start + length
    return matched, end


class GrammarProposer:
    """Keeps as much of a draft as the grammar allows, and adds what the grammar then forces."""

    def propose(self, drafts: list[Draft], rows: int) -> None:
        for draft in drafts:
            if draft.sample.controls.grammar:
                draft.tokens = draft.sample.matcher.amended(draft.tokens, draft.most)


def proposers_with(draft_model: Proposer | None) -> list[Proposer]:
    return [ForcedProposer(), NgramProposer(), *([draft_model] if draft_model else []), GrammarProposer()]
