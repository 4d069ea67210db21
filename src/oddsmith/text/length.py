"""Tells that a text has too many tokens without tokenizing it whole, which takes up to 400 times its size in memory."""

from oddsmith.text.tokenizer import Tokenizer

_PIECE_CHARACTERS = 1 << 15


def far_exceeds(tokenizer: Tokenizer, text: str, most_tokens: int) -> bool:
    """Never true of a text that fits. If it is false, the text is short enough to be tokenized and counted."""
    if len(text) > 8 * most_tokens and len(text) > tokenizer.longest_token * most_tokens:
        return True
    if len(text) <= _PIECE_CHARACTERS:
        return False
    counted = 0
    for start in range(0, len(text), _PIECE_CHARACTERS):
        counted += len(tokenizer.encode(text[start : start + _PIECE_CHARACTERS], add_special_tokens=False))
        if counted > 2 * most_tokens:  # A cut adds a few tokens, and a piece has hundreds.
            return True
    return False
