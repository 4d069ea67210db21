"""The `tokenizer.ggml.*` keys of a GGUF file, checked for damage."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from typing import NoReturn, TypeVar

from oddsmith.base.checks import shown
from oddsmith.errors import ModelLoadError

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)

_PREFIX = "tokenizer.ggml."
_ID_KEYS = {
    "bos_token": "bos_token_id",
    "eos_token": "eos_token_id",
    "unk_token": "unknown_token_id",
    "pad_token": "padding_token_id",
    "mask_token": "mask_token_id",
}
_NO_ID = (-1, 2**32 - 1)
_MAX_TOKEN_LENGTH = 2048  # GPT-NeoX has a token of 512 characters.
# Converters fill the vocabulary up to the embedding's size with these. Old ones did not mark them as unused.
_PADDING = re.compile(r"\[PAD\d+\]")

_Value = TypeVar("_Value")


def refuse(problem: str) -> NoReturn:
    raise ModelLoadError(
        f"The GGUF file's tokenizer cannot be used: {problem}. "
        "Pass the original model's name or folder as `tokenizer=` (`--tokenizer`)."
    )


class Vocabulary:
    def __init__(self, metadata: Mapping[str, object]) -> None:
        self._metadata = metadata
        self.tokens = list(self._texts("tokens"))
        if max(map(len, self.tokens), default=0) > _MAX_TOKEN_LENGTH:
            refuse(f"the token {shown(max(self.tokens, key=len))} is longer than {_MAX_TOKEN_LENGTH} characters")
        self.named_ids = {name: id for name, key in _ID_KEYS.items() if (id := self._token_id(key)) is not None}
        self.types = self._types()
        """Padding is `UNUSED` here, whatever the file calls it."""

    def ids(self) -> dict[str, int]:
        """Leaves out unused ids: as in the original tokenizer, they stand for no token."""
        ids = {token: id for id, token in enumerate(self.tokens) if self.types[id] != UNUSED}
        if len(ids) + self.types.count(UNUSED) < len(self.tokens):
            used = Counter(token for token, kind in zip(self.tokens, self.types, strict=True) if kind != UNUSED)
            ((token, count),) = used.most_common(1)
            refuse(f"the token {shown(token)} is listed {count} times")
        if not ids:
            refuse("it has no tokens")
        return ids

    def merges(self) -> list[str]:
        return self._texts("merges")

    def scores(self) -> list[float]:
        scores = self._list_by_token("scores", float)
        if any(map(math.isnan, scores)):
            refuse(f"{_PREFIX}scores holds a NaN")
        return scores

    def flag(self, key: str, *, default: bool) -> bool:
        value = self._metadata.get(_PREFIX + key, default)
        if not isinstance(value, bool):
            refuse(f"{_PREFIX}{key} must be true or false, not {shown(value)}")
        return value

    def _token_id(self, key: str) -> int | None:
        id = self._metadata.get(_PREFIX + key)
        if id is None or id in _NO_ID:
            return None
        if type(id) is not int or not 0 <= id < len(self.tokens):
            refuse(f"{_PREFIX}{key} must be an id below {len(self.tokens)}, not {shown(id)}")
        return id

    def _types(self) -> list[int]:
        types = [NORMAL] * len(self.tokens)
        if _PREFIX + "token_type" in self._metadata:
            types = list(self._list_by_token("token_type", int))
        if strange := set(types).difference(range(NORMAL, BYTE + 1)):
            refuse(f"{_PREFIX}token_type holds the unknown type {shown(min(strange))}")
        for id, token in enumerate(self.tokens):
            if not token or (token[0] == "[" and types[id] != CONTROL and _PADDING.fullmatch(token)):
                types[id] = UNUSED
        for id in self.named_ids.values():
            # Some converters miss that a marker such as `<eos>` is special. A comma that serves as BOS is not.
            if self.tokens[id].startswith("<") and self.tokens[id].endswith(">"):
                types[id] = CONTROL
        return types

    def _list(self, key: str, kind: type[_Value]) -> list[_Value]:
        values = self._metadata.get(_PREFIX + key)
        if values is None:
            refuse(f"{_PREFIX}{key} is missing")
        if not isinstance(values, list) or not set(map(type, values)) <= {kind}:
            refuse(f"{_PREFIX}{key} must be a list of {kind.__name__}, not {shown(values)}")
        return values

    def _texts(self, key: str) -> list[str]:
        texts = self._list(key, str)
        try:
            "".join(texts).encode()
        except UnicodeEncodeError:
            refuse(f"{_PREFIX}{key} holds text that is not UTF-8")
        return texts

    def _list_by_token(self, key: str, kind: type[_Value]) -> list[_Value]:
        values = self._list(key, kind)
        if len(values) != len(self.tokens):
            refuse(f"{_PREFIX}{key} has {len(values)} entries for {len(self.tokens)} tokens")
        return values
