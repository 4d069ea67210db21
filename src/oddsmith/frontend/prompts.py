"""The forms that a prompt can take, and their way to token ids."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, NotRequired, TypedDict

from oddsmith.base import checks as check
from oddsmith.base.json_data import JsonObject, without_nulls
from oddsmith.errors import InvalidRequestError
from oddsmith.frontend.chat import ChatPrompt
from oddsmith.text.length import far_exceeds
from oddsmith.text.messages import refuse_media
from oddsmith.text.tokenizer import Tokenizer


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    prompt: NotRequired[str]
    cache_salt: NotRequired[str]


Prompt = str | Sequence[int] | TextPrompt | TokensPrompt
_OPTIONS = ("add_special_tokens", "truncate_prompt_tokens", "truncation_side")


class TokenizedPrompt(NamedTuple):
    text: str | None
    token_ids: list[int]
    cache_salt: str | None


class PromptReader:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, max_model_len: int) -> None:
        self._tokenizer, self._vocab_size, self._max_model_len = tokenizer, vocab_size, max_model_len

    def read(self, prompt: object, options: Mapping[str, object], *, generates: bool) -> TokenizedPrompt:
        """`options` are vLLM's `tokenization_kwargs`. A prompt that `generates` must leave room for a token."""
        for key in options:
            check.one_of("tokenization_kwargs", key, _OPTIONS)
        is_chat = isinstance(prompt, ChatPrompt)  # Its template has written the special tokens.
        add_special_tokens = check.boolean("add_special_tokens", options.get("add_special_tokens", not is_chat))
        side = check.one_of("truncation_side", options.get("truncation_side") or "left", ("left", "right"))
        room = self._max_model_len - 1 if generates else self._max_model_len
        keep = _tokens_to_keep(options.get("truncate_prompt_tokens"), room)

        marked = prompt.marked if isinstance(prompt, ChatPrompt) else None
        fields = _as_fields(prompt)
        text, salt = (check.text(key, fields[key]) if key in fields else None for key in ("prompt", "cache_salt"))
        if "prompt_token_ids" in fields:
            ids = check.items("prompt", fields["prompt_token_ids"])
        else:
            ids = self._encode(text or "", marked, add_special_tokens, room if keep is None else None)
        if keep is None and len(ids) > room:
            raise self._too_long(f"{len(ids)} tokens", room)
        ids = check.token_ids("prompt", ids, self._vocab_size)
        if keep is not None:
            ids = ids[max(0, len(ids) - keep) :] if side == "left" else ids[:keep]
        if not ids:
            raise InvalidRequestError("The prompt is empty. Give it at least one token.", "prompt")
        if len(ids) > room:
            raise self._too_long(f"{len(ids)} tokens", room)
        return TokenizedPrompt(text, ids, salt)

    def _encode(self, text: str, marked: str | None, add_special_tokens: bool, room: int | None) -> list[int]:
        if room is not None and far_exceeds(self._tokenizer, text, room):
            raise self._too_long(f"{len(text)} characters", room)
        return self._tokenizer.encode_marked(marked or text, add_special_tokens)

    def _too_long(self, size: str, room: int) -> InvalidRequestError:
        return too_long(size, self._max_model_len, room, "prompt")


def too_long(size: str, max_model_len: int, room: int, param: str) -> InvalidRequestError:
    """The first sentence has OpenAI's wording and code, by which litellm and LangChain know an overflow."""
    advice = ", or set truncate_prompt_tokens" if param == "prompt" else ""
    return InvalidRequestError(
        f"This model's maximum context length is {max_model_len} tokens (context_length_exceeded). "
        f"The prompt has {size}, and max_model_len={max_model_len} leaves room for {room} tokens. "
        f"Shorten it{advice}.",
        param,
    )


def _tokens_to_keep(truncation: object, room: int) -> int | None:
    if truncation is None:
        return None
    keep = check.truncation("truncate_prompt_tokens", truncation)
    return room if keep == -1 else keep


def _as_fields(prompt: object) -> JsonObject:
    if isinstance(prompt, ChatPrompt):
        given: JsonObject = {"prompt": prompt.text, "cache_salt": prompt.cache_salt}
    elif isinstance(prompt, Mapping):
        given = dict(prompt)
    else:
        given = {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt}
    fields = without_nulls(given)
    if "multi_modal_data" in fields:
        refuse_media("prompt", "multi_modal_data")
    if fields.keys() - TokensPrompt.__annotations__ or not fields.keys() & {"prompt", "prompt_token_ids"}:
        check.refuse("prompt", fields, "text, token ids, or a dict of prompt or prompt_token_ids, and cache_salt")
    return fields
