"""Bounds the tokenizing that admission does not: there, the context length is the bound."""

from collections.abc import Mapping, Sequence

from oddsmith.errors import InvalidRequestError
from oddsmith.frontend.chat import ChatPrompt
from oddsmith.frontend.prompts import too_long
from oddsmith.text.length import far_exceeds
from oddsmith.text.tokenizer import Tokenizer

_LEAST_DEFAULT_TOKENS = 1 << 17
_CHARACTERS_PER_TOKEN = 8  # Twice that of prose. Text costs memory even where it has few tokens.


class TokenLimits:
    def __init__(self, tokenizer: Tokenizer, max_model_len: int, max_tokenize_tokens: int | None) -> None:
        self._tokenizer, self._max_model_len = tokenizer, max_model_len
        self._most_tokens = max_tokenize_tokens or max(2 * max_model_len, _LEAST_DEFAULT_TOKENS)

    def encode(self, prompt: str | ChatPrompt, add_special_tokens: bool, param: str) -> list[int]:
        text, marked = (prompt, prompt) if isinstance(prompt, str) else (prompt.text, prompt.marked)
        self._check_text(text, param)
        tokens = self._tokenizer.encode_marked(marked, add_special_tokens)
        self.check_tokens(tokens, param)
        return tokens

    def check_tokens(self, tokens: Sequence[int], param: str) -> None:
        if len(tokens) > self._most_tokens:
            raise self._over_the_limit(f"{len(tokens)} tokens", param)

    def check_truncated(self, prompts: Sequence[object]) -> None:
        """A prompt is tokenized whole before it is cut, since its last tokens can depend on its first characters."""
        for prompt in prompts:
            if isinstance(prompt, ChatPrompt):
                self._check_text(prompt.text, "prompt")
            elif isinstance(prompt, Mapping) and "prompt" in prompt:
                self._check_text(prompt["prompt"], "prompt")

    def check_scored(self, *parts: object) -> None:
        """They make one text, which must fit the context."""
        text = "".join(part for part in parts if isinstance(part, str))
        if far_exceeds(self._tokenizer, text, self._max_model_len):
            raise too_long(f"{len(text)} characters", self._max_model_len, self._max_model_len, "requests")

    def check_texts(self, texts: Sequence[str | Sequence[str]], separator: str) -> None:
        """Each may be longer than the context, so the limit is on them all together."""
        regions = [[text] if isinstance(text, str) else text for text in texts]
        if (between := len(separator) * sum(map(len, regions))) > _CHARACTERS_PER_TOKEN * self._most_tokens:
            raise self._over_the_limit(f"{between} characters of separators", "separator")
        self._check_text("".join(map(separator.join, regions)), "texts")

    def _check_text(self, text: str, param: str) -> None:
        most = self._most_tokens
        if len(text) > _CHARACTERS_PER_TOKEN * most or far_exceeds(self._tokenizer, text, most):
            raise self._over_the_limit(f"{len(text)} characters", param)

    def _over_the_limit(self, size: str, param: str) -> InvalidRequestError:
        return InvalidRequestError(
            f"The text has {size}, too many for the limit of {self._most_tokens} tokens (--max-tokenize-tokens). "
            "Send less at a time.",
            param,
        )
