"""Token healing. A prompt's last tokens are taken off, and the output is held to their bytes.

While it is held, each token either follows a usual spelling of those bytes, or covers all that are left. Other ways
to spell a part of them are ruled out: the model could not know that they must go on as the prompt did.
"""

import functools
from collections.abc import Container, Sequence

import numpy as np

from oddsmith.backends.sampler import Edits
from oddsmith.decoding.continuation import Continuation
from oddsmith.decoding.grammar import Matcher
from oddsmith.decoding.request import Request
from oddsmith.text.prefixes import TokenPrefixes, token_mask
from oddsmith.text.tokenizer import Tokenizer

_MOST_TOKENS = 8


def _with_tokens(mask: bytes, tokens: list[int]) -> bytes:
    changed = bytearray(mask)
    for token in tokens:
        changed[token // 8] |= 1 << token % 8
    return bytes(changed)


class Healer:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer, self._bytes, self._vocab_size = tokenizer, tokenizer.visible_bytes, vocab_size
        self._prefixes = TokenPrefixes(tokenizer.visible_bytes, vocab_size)
        self._covering_mask = functools.lru_cache(maxsize=256)(self._find_covering_mask)

    def back_up(self, ids: list[int], stop_tokens: Container[int]) -> tuple[list[int], list[int]]:
        """The tokens to keep, and the longest ending that a token could reach back into."""
        start = self._tokenizer.start_token_id
        earliest = max(len(ids) - _MOST_TOKENS, 1 if start is None else 0)
        kept, ending = len(ids), b""
        for at in reversed(range(earliest, len(ids))):
            if ids[at] in stop_tokens or not self._bytes(ids[at]):
                break
            ending = self._bytes(ids[at]) + ending
            is_last_blank = at == len(ids) - 1 and ending[-1:].isspace()
            if is_last_blank or any(self._bytes(token) != ending for token in self._prefixes.covering(ending)):
                kept = at
        if start is not None and not kept:
            return [start], ids
        return ids[:kept], ids[kept:]

    def hold(self, edits: Edits, continuation: Continuation) -> None:
        """The last rule. The others have no say over the tokens that only spell the prompt again."""
        if not continuation.held:
            return
        usual = []
        for route in self._routes(continuation.request):
            left = len(b"".join(map(self._bytes, route)))
            for token in route:
                if left == len(continuation.held):
                    usual.append(token)
                left -= len(self._bytes(token))
        covering = self._covering_mask(continuation.held, continuation.controls.grammar)
        edits.allowed = [_with_tokens(mask, usual) for mask in (*edits.allowed, covering)]
        edits.banned = [ids[~np.isin(ids, usual)] for ids in edits.banned]

    def _routes(self, request: Request) -> list[Sequence[int]]:
        """The prompt's own tokens; and, since the last blank of an indent joins the next word, those with it apart."""
        ending = self._ending(request)
        if not ending[-1:].isspace():
            return [request.healed_ids]
        apart = self._tokenizer.spell(ending[:-1]) + self._tokenizer.spell(ending[-1])
        is_same = b"".join(map(self._bytes, apart)) == b"".join(map(self._bytes, request.healed_ids))
        is_usable = is_same and all(token < self._vocab_size and token not in request.stop_tokens for token in apart)
        return [request.healed_ids, apart] if is_usable else [request.healed_ids]

    def _ending(self, request: Request) -> str:
        return b"".join(map(self._bytes, request.healed_ids)).decode(errors="ignore")

    def spellings(self, request: Request, text: str) -> list[list[int]]:
        """The usual tokens for a text that follows the prompt: joined to its ending, and apart from it."""
        spell = self._tokenizer.spell
        return [spell(self._ending(request) + text), [*request.healed_ids, *spell(text)]]

    def _find_covering_mask(self, held: bytes, grammar: Matcher | None) -> bytes:
        ids = self._prefixes.covering(held)
        return token_mask(self._fitting(ids, len(held), grammar.fork()) if grammar else ids, self._vocab_size)

    def _fitting(self, ids: list[int], held: int, grammar: Matcher) -> list[int]:
        """A grammar begins where the prompt ends, inside these tokens. They are in the order of their bytes."""
        fitting, refused = [], None
        for token in ids:
            rest = self._bytes(token)[held:]
            if refused and rest.startswith(refused):
                continue
            count = grammar.count_accepted(self._tokenizer.spell_bytes(rest))
            if count == len(rest):
                fitting.append(token)
            else:
                refused = rest[: count + 1]
        return fitting
