"""What stands before a text that is looked at as a whole."""

import itertools
from collections.abc import Iterable, Iterator

from oddsmith.analysis.windows import Window, behind, windows_along
from oddsmith.errors import InvalidRequestError
from oddsmith.text.tokenizer import Tokenizer


def added_ids(tokenizer: Tokenizer, first_id: int | None, start_token: bool) -> list[int]:
    """What generating would put before a text with this first token; or else the start token, if the text lacks it."""
    if not start_token:
        return tokenizer.opening_ids
    return [] if first_id == tokenizer.start_token_id else behind(tokenizer.start_token_id, [])


def windows_after(added: list[int], ids: Iterable[int], length: int, stride: int) -> Iterator[Window]:
    """Scores each token of a text that has another before it, and none of those that were added."""
    stream, unscored = itertools.chain(added, ids), max(1, len(added))
    head = list(itertools.islice(stream, unscored + 1))
    if len(head) <= unscored:
        raise InvalidRequestError("The text has no token to score: the first needs another before it.", "texts")
    windows = windows_along(head[0], itertools.chain(head, stream), length, stride)
    yield next(windows)._replace(context_length=unscored)
    yield from windows
