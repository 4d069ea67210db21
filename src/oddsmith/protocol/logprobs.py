"""Logprobs as responses carry them. Each position is serialised at once, since dicts take far more memory."""

import base64
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import orjson

from oddsmith.base.arrays import Floats, Ints
from oddsmith.base.json_data import JsonObject, json_safe
from oddsmith.logprobs import Logprob, Logprobs, position_as_json


def _frozen(value: object) -> orjson.Fragment:
    return orjson.Fragment(orjson.dumps(value))


def _entropies(logprobs: Logprobs) -> list[float | None]:
    entropy = logprobs.arrays.entropy
    return [] if entropy is None else [None if math.isnan(value) else value for value in entropy.tolist()]


def encoded_array(array: Floats | Ints) -> JsonObject:
    data = array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes()
    return {"dtype": array.dtype.name, "shape": array.shape, "data": base64.b64encode(data).decode()}


def as_base64(logprobs: Logprobs) -> JsonObject:
    return {name: encoded_array(array) for name, array in vars(logprobs.arrays).items() if array is not None}


def prompt_fields(logprobs: Logprobs) -> JsonObject:
    entropies = _entropies(logprobs)
    positions = [_frozen(position_as_json(position)) for position in logprobs]
    return {"prompt_logprobs": positions, **({"prompt_entropy": entropies} if entropies else {})}


class LogprobWriter:
    """For one choice, whose text offsets run on from chunk to chunk."""

    def __init__(self, token_bytes: Callable[[int], bytes], as_ids: bool) -> None:
        self._token_bytes, self._as_ids = token_bytes, as_ids
        self._offset = 0

    def _name(self, token: int, text: str | None) -> str:
        return f"token_id:{token}" if self._as_ids else text or ""

    def leave_out(self, healed_ids: list[int]) -> None:
        """The first tokens spell these again, and the text does not."""
        if not self._as_ids:
            self._offset -= len(b"".join(map(self._token_bytes, healed_ids)).decode(errors="ignore"))

    def for_completion(self, *parts: Logprobs) -> JsonObject:
        fields: dict[str, list[Any]] = {"text_offset": [], "tokens": [], "token_logprobs": [], "top_logprobs": []}
        for part in parts:
            for at, (token, position) in enumerate(_with_tokens(part)):
                name = self._name(token, part.decoded_token(at))
                fields["text_offset"].append(max(0, self._offset))
                self._offset += len(name)
                fields["tokens"].append(name)
                fields["token_logprobs"].append(None if position is None else json_safe(position[token].logprob))
                fields["top_logprobs"].append(None if position is None else _frozen(self._by_text(position)))
            if entropies := _entropies(part):
                fields.setdefault("entropy", []).extend(entropies)
        return fields

    def _by_text(self, position: Mapping[int, Logprob]) -> dict[str, float]:
        """Of tokens with the same text, the best wins."""
        best: dict[str, float] = {}
        for token, entry in position.items():
            name = self._name(token, entry.decoded_token)
            best[name] = max(json_safe(entry.logprob), best.get(name, -math.inf))
        return best

    def for_chat(self, logprobs: Logprobs) -> JsonObject:
        def described(token: int, entry: Logprob) -> JsonObject:
            name = self._name(token, entry.decoded_token)
            return {"token": name, "logprob": json_safe(entry.logprob), "bytes": list(self._token_bytes(token))}

        content, arrays, entropies = [], logprobs.arrays, _entropies(logprobs)
        for at, (token, position) in enumerate(_with_tokens(logprobs)):
            entries = dict((position or {}).items())
            if arrays.full is not None:
                top = sorted(entries, key=lambda t: entries[t].rank or 0)
            elif arrays.top_ranks is not None:  # As in vLLM, the sampled token comes before `logprob_token_ids`.
                top = list(entries)
            else:
                top = arrays.top_ids[at].tolist()
            own = {**described(token, entries[token]), "top_logprobs": [described(t, entries[t]) for t in top]}
            content.append(_frozen({**own, "entropy": entropies[at]} if entropies else own))
        return {"content": content}


def _with_tokens(logprobs: Logprobs) -> Iterator[tuple[int, Mapping[int, Logprob] | None]]:
    return zip(logprobs.arrays.token_ids.tolist(), logprobs, strict=True)
