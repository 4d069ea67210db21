"""The forms that a prompt can take, and their way to token ids."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NotRequired, TypedDict

from oddsmith.base import checks as check
from oddsmith.errors import InvalidRequestError
from oddsmith.text.tokenizer import Tokenizer


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    prompt: NotRequired[str]
    cache_salt: NotRequired[str]


Prompt = str | Sequence[int] | TextPrompt | TokensPrompt

# A chat template writes its own BOS.
CHAT_TOKENIZATION = {"add_special_tokens": False}


def chat_prompt(tokenizer: Tokenizer, messages: Any, variables: object, **options: Any) -> str:
    """A conversation as text. `variables` are the caller's `chat_template_kwargs`, which set no option."""
    named = check.mapping("chat_template_kwargs", variables or {})
    for name in named:
        if not isinstance(name, str) or name in {
            *options,
            "content_format",
            "tokenize",
            "conversation",
            "messages",
            "self",
        }:
            check.refuse(
                "chat_template_kwargs", name, "variables of the template, not options that have a field of their own"
            )
    return str(tokenizer.apply_chat_template(messages, tokenize=False, **options, **named))


class TokenizedPrompt(NamedTuple):
    text: str | None
    token_ids: list[int]
    cache_salt: str | None


class PromptReader:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, max_model_len: int) -> None:
        self._tokenizer, self._vocab_size, self._max_model_len = tokenizer, vocab_size, max_model_len

    def read(self, prompt: object, options: Mapping[str, Any], *, generates: bool) -> TokenizedPrompt:
        """`options` are vLLM's `tokenization_kwargs`. A prompt that `generates` must leave room for a token."""
        for key in options:
            check.one_of(
                "tokenization_kwargs", key, ("add_special_tokens", "truncate_prompt_tokens", "truncation_side")
            )
        add_special_tokens = check.boolean("add_special_tokens", options.get("add_special_tokens", True))
        side = check.one_of("truncation_side", options.get("truncation_side") or "left", ("left", "right"))
        room, keep = self._max_model_len - generates, options.get("truncate_prompt_tokens")
        if keep is not None:
            keep = check.truncation("truncate_prompt_tokens", keep)

        if not isinstance(prompt, Mapping):
            prompt = {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt}
        fields: dict[str, Any] = {key: value for key, value in prompt.items() if value is not None}
        if fields.keys() - TokensPrompt.__annotations__ or not fields.keys() & {"prompt", "prompt_token_ids"}:
            check.refuse("prompt", fields, "text, token ids, or a dict of prompt or prompt_token_ids, and cache_salt")
        text, salt = (check.text(key, fields[key]) if key in fields else None for key in ("prompt", "cache_salt"))
        ids = fields.get("prompt_token_ids")
        if ids is None:
            assert text is not None
            # Tokenizing takes time, and a text can be too long for any tokens to fit it in.
            if not keep and len(text) > 8 * room and len(text) > self._tokenizer.longest_token * room:
                raise self._too_long(f"{len(text)} characters", room)
            ids = self._tokenizer.encode(text, add_special_tokens)
        elif not keep and len(ids := check.items("prompt", ids)) > room:
            raise self._too_long(f"{len(ids)} tokens", room)
        ids = check.token_ids("prompt", ids, self._vocab_size)
        if keep:
            keep = room if keep == -1 else keep
            ids = ids[max(0, len(ids) - keep) :] if side == "left" else ids[:keep]
        if not ids:
            raise InvalidRequestError("The prompt is empty. Give it at least one token.", "prompt")
        if len(ids) > room:
            raise self._too_long(f"{len(ids)} tokens", room)
        return TokenizedPrompt(text, ids, salt)

    def _too_long(self, size: str, room: int) -> InvalidRequestError:
        return InvalidRequestError(
            f"The prompt has {size}, and max_model_len={self._max_model_len} leaves room for {room} tokens. "
            "Shorten it, or set truncate_prompt_tokens.",
            "prompt",
        )
