"""The tokens and logprobs in a response, however its engine spells them."""

import functools
import math
import re
from collections.abc import Iterator
from typing import Annotated

from pydantic import AfterValidator, BaseModel, Field

from oddsmith.text.tokenizer import Tokenizer
from oddsmith.verification.scoring import ClaimedToken


def _below_infinity(value: float) -> float:
    if not value < math.inf:
        raise ValueError("no logprob is NaN or infinity")
    return value


ClaimedLogprob = Annotated[float, AfterValidator(_below_infinity)]


class Token(BaseModel):
    token: str
    logprob: ClaimedLogprob | None = None
    bytes: list[Annotated[int, Field(ge=0, le=255)]] | None = None
    id: int | None = None
    top_logprobs: list["Token"] | None = None


class _Logprobs(BaseModel):
    content: list[Token] | None = None
    tokens: list[str] = []
    token_logprobs: list[ClaimedLogprob | None] = []
    top_logprobs: list[dict[str, ClaimedLogprob] | None] | None = None


class _Message(BaseModel):
    content: str | None = None


class Choice(BaseModel):
    index: int = Field(0, ge=0)
    text: str | None = None
    message: _Message = _Message()
    logprobs: _Logprobs | None = None
    token_ids: list[int] | None = None
    prompt_token_ids: list[int] | None = None
    seed: int | None = None

    @functools.cached_property
    def tokens(self) -> list[Token]:
        """In chat's shape, whichever they came in."""
        given = self.logprobs or _Logprobs()
        if given.content is not None:
            return given.content
        tops = given.top_logprobs or [None] * len(given.tokens)
        if not len(given.tokens) == len(given.token_logprobs) == len(tops):
            raise ValueError("Its tokens, token_logprobs and top_logprobs differ in length.")
        return [
            Token(token=text, logprob=value, top_logprobs=[Token(token=t, logprob=v) for t, v in (top or {}).items()])
            for text, value, top in zip(given.tokens, given.token_logprobs, tops, strict=True)
        ]


class _Usage(BaseModel):
    prompt_tokens: int | None = None


class Response(BaseModel):
    choices: list[Choice] = Field(min_length=1)
    object: str | None = None
    system_fingerprint: str | None = None
    prompt_token_ids: list[int] | None = None
    seed: int | None = None
    usage: _Usage | None = None

    @property
    def names_tokens_by_id(self) -> bool:
        return any(token.token.startswith("token_id:") for choice in self.choices for token in choice.tokens[:1])


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    @functools.cached_property
    def _by_bytes(self) -> dict[bytes, int]:
        """Where two tokens are spelled alike, the earlier is a byte's fallback, which a model seldom writes."""
        ids = sorted(self._tokenizer.get_vocab().values())
        return {spelling: token for token in ids if (spelling := self._tokenizer.token_bytes(token))}

    def _id_of(self, token: Token) -> int | None:
        if named := re.fullmatch(r"token_id:(\d{1,9})", token.token):
            return int(named[1])
        spelling = bytes(token.bytes) if token.bytes else token.token.encode(errors="replace")
        if token.id is not None:
            is_spelled_so = not spelling or spelling == self._tokenizer.token_bytes(token.id)
            return token.id if is_spelled_so else None
        if not token.bytes and "\ufffd" in token.token:  # Part of a character, and no telling which.
            return None
        return self._by_bytes.get(spelling)

    def claimed_tokens(self, choice: Choice, lists_the_best: bool) -> Iterator[ClaimedToken]:
        """Up to the first that is not known, since all that follow depend on it."""
        ids = choice.token_ids or []
        for at, token in enumerate(choice.tokens):
            id = ids[at] if len(ids) == len(choice.tokens) else self._id_of(token)
            if id is None:
                return
            listed = [one for one in token.top_logprobs or () if one.logprob is not None]
            best = max(listed, key=lambda one: one.logprob or 0, default=None)
            yield ClaimedToken(id, token.logprob, self._id_of(best) if best and lists_the_best else None)

    def likely_ids(self, choice: Choice, echoed: int) -> list[int]:
        """A guess at the generated tokens. A wrong one costs only time."""
        if choice.token_ids is not None:
            return choice.token_ids
        if not choice.tokens:
            return self._tokenizer.spell(choice.text or choice.message.content or "")
        ids: list[int] = []
        for token in choice.tokens[echoed:]:
            id = self._id_of(token)
            ids += self._tokenizer.spell(token.token) if id is None else [id]
        return ids
