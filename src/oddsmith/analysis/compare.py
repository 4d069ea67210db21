"""Walks two sides along one text."""

import itertools
import logging
import re
from collections.abc import Iterable, Iterator

from tqdm import tqdm

from oddsmith.analysis.compare_remote import Remote
from oddsmith.analysis.compare_sides import Local, different_vocabularies
from oddsmith.analysis.compare_tally import Tally
from oddsmith.analysis.openings import added_ids, windows_after
from oddsmith.base import checks as check
from oddsmith.base.characters import readable
from oddsmith.base.json_data import JsonObject
from oddsmith.config import check_option_names
from oddsmith.errors import InvalidRequestError
from oddsmith.text.tokenizer import Tokenizer

_WINDOW = 2048
_PIECE_CHARACTERS, _OVERLAP = 1 << 16, 64
_BOUNDS = ["mean_kl", "max_kl", "max_logprob_diff_any_token"]
Named = tuple[str, JsonObject]
_log = logging.getLogger("oddsmith")


def is_url(name: str) -> bool:
    return name.startswith(("http://", "https://"))


def _pieces(parts: Iterable[str]) -> Iterator[str]:
    """Cut before a space between words, where tokenizers cut too."""
    pending = ""
    for part in parts:
        pending += part
        if len(pending) > _PIECE_CHARACTERS:
            cut = max((match.start() for match in re.finditer(r"(?<=\S) \S", pending)), default=len(pending))
            yield pending[:cut]
            pending = pending[cut:]
    yield pending


def _tokens(tokenizer: Tokenizer, parts: Iterable[str]) -> Iterator[int]:
    """Each piece is encoded behind the end of the last, since some tokenizers treat a text's start specially."""
    before = ""
    for piece in _pieces(parts):
        known, ids = (tokenizer.encode(text, add_special_tokens=False) for text in (before, before + piece))
        if ids[: len(known)] == known:
            yield from ids[len(known) :]
        else:
            yield from tokenizer.encode(piece, add_special_tokens=False)
        before = piece[-_OVERLAP:]


def _open(a: Named, b: Named, window: int) -> tuple[Local, list[Local | Remote]]:
    for name, options in (a, b):
        if not is_url(name):
            check_option_names("A model's option", options)
    local = [None if is_url(name) else Local(name, options, window) for name, options in (a, b)]
    if not (first := local[0] or local[1]):
        raise InvalidRequestError("At most one side may be a URL: the other supplies the tokens.")
    ours, theirs = (side.tokenizer.get_vocab() for side in (first, local[1] or first))
    if ours != theirs:
        piece = min(piece for piece, _ in ours.items() ^ theirs.items())
        raise different_vocabularies(
            a[0], b[0], f"{piece!r} is token {ours.get(piece)} in one and {theirs.get(piece)} in the other"
        )
    return first, [side or Remote(*named, first) for side, named in zip(local, (a, b), strict=True)]


def compare(
    a: Named, b: Named, text: Iterable[str], length: int | None, worst: int, start_token: bool = False
) -> JsonObject:
    """Each side is a name and its options. The text comes in parts, and `length` is that of a window."""
    local, sides = _open(a, b, length or _WINDOW)
    longest = min(side.context_length for side in sides)
    if not length and longest < min(_WINDOW, local.context_length - 1):  # A server's limit may follow its memory.
        _log.warning("The shorter context sets the window to %d tokens. Pass --window to fix it.", longest)
    length = check.integer("--window", length or min(_WINDOW, longest), 2, longest)
    ids = _tokens(local.tokenizer, text)
    first = list(itertools.islice(ids, 2))
    added = added_ids(local.tokenizer, next(iter(first), None), start_token or len(first) < 2)
    tally = Tally(local.tokenizer, worst, unscored=[] if added else first[:1])
    with tqdm(unit="token", disable=None, leave=False) as bar:
        for window in windows_after(added, itertools.chain(first, ids), length, length - 1):
            scored = window.token_ids[window.context_length :]
            rows = [side.rows(window) for side in sides]
            for token, one, other in zip(scored, *rows, strict=True):
                tally.add(token, one, other)
                bar.update()
    top_k = next((side.top_k for side in sides if isinstance(side, Remote)), None)
    added_tokens = [readable(local.tokenizer.token_bytes(token)) for token in added]
    return {**tally.result(), "added_tokens": added_tokens, "top_k": top_k, "lower_bounds": _BOUNDS if top_k else []}
