"""A side of a comparison that is a server."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import httpx2

from oddsmith.analysis.compare_sides import Listed, Local, different_vocabularies
from oddsmith.analysis.windows import Window
from oddsmith.base import checks as check
from oddsmith.errors import InvalidRequestError, OddsmithError, first_line
from oddsmith.text.tokenizer import Tokenizer

_TIMEOUT_SECONDS = 600
_Result = TypeVar("_Result")


class Remote:
    """Reads vLLM's `prompt_logprobs`, or else OpenAI's echoed `logprobs`."""

    def __init__(self, url: str, options: dict[str, Any], other: Local) -> None:
        for name in options:
            check.one_of("A server's option", name, ("model", "top_k", "api_key"))
        self.name, self._other, self._headers = url, other, _authorization(options.get("api_key"))
        self.top_k = check.integer("top_k", options.get("top_k", 20), 1)
        self._base = url.rstrip("/").removesuffix("/completions").removesuffix("/v1") + "/v1"
        self._ids_by_text: dict[str, int] | None = None
        cards = self._call("models", None, lambda body: {card["id"]: card for card in body["data"]})
        if "model" not in options and len(cards) != 1:
            raise InvalidRequestError(
                f"{url} serves {check.shown(list(cards))}. Choose one with the option model=NAME."
            )
        self._model = str(options.get("model") or next(iter(cards)))
        self.context_length = (cards.get(self._model, {}).get("max_model_len") or other.context_length) - 1

    def _call(self, route: str, body: dict[str, object] | None, read: Callable[[Any], _Result]) -> _Result:
        try:
            response = httpx2.request(
                "POST" if body else "GET",
                f"{self._base}/{route}",
                json=body,
                headers=self._headers,
                timeout=_TIMEOUT_SECONDS,
                follow_redirects=False,  # A redirect could take the key with it.
            )
        except (httpx2.RequestError, httpx2.InvalidURL, UnicodeError) as error:
            raise InvalidRequestError(f"Could not reach {self.name}: {first_line(error).rstrip('.')}.") from None
        if not response.is_success:
            message = first_line(response.text or response.reason_phrase)
            raise InvalidRequestError(
                f"{self.name} answered {response.status_code} for the tokens of {self._other.name}: {message}"
            )
        try:
            return read(response.json())
        except OddsmithError:
            raise
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise InvalidRequestError(
                f"{self.name} gave no usable {'prompt logprobs' if body else 'model list'} ({error!r:.80})."
            ) from None

    def rows(self, window: Window) -> Iterator[Listed]:
        ids, k = window.token_ids, self.top_k
        body = {"model": self._model, "prompt": ids, "max_tokens": 1, "temperature": 0, "echo": True, "logprobs": k}
        positions = range(window.context_length, len(ids))

        def read(answer: Any) -> list[Listed]:
            choice = answer["choices"][0]
            one = self._by_id if choice.get("prompt_logprobs") else self._by_text
            return [one(choice, at, ids[at]) for at in positions]

        yield from self._call("completions", body | {"prompt_logprobs": k}, read)

    def _check_token(self, token: int, text: str | None) -> None:
        """Servers spell spaces and broken characters in their own ways, but not plain words."""
        ours, theirs = self._other.tokenizer.token_bytes(token).strip(), (text or "").strip(" \n▁Ġ")
        if ours.isalnum() and theirs.isascii() and theirs.isalnum() and ours.decode() != theirs:
            evidence = f"token {token} is {ours.decode()!r} in one and {theirs!r} in the other"
            raise different_vocabularies(self._other.name, self.name, evidence)

    def _by_id(self, choice: Any, at: int, token: int) -> Listed:
        entries = choice["prompt_logprobs"][at]
        self._check_token(token, entries[str(token)].get("decoded_token"))
        return {int(id): float(entry["logprob"]) for id, entry in entries.items()}

    def _by_text(self, choice: Any, at: int, token: int) -> Listed:
        if self._ids_by_text is None:
            self._ids_by_text = _unambiguous_ids(self._other.tokenizer)
        logprobs, ids = choice["logprobs"], self._ids_by_text
        self._check_token(token, logprobs["tokens"][at])
        listed = {ids[text]: float(value) for text, value in logprobs["top_logprobs"][at].items() if text in ids}
        return listed | {token: float(logprobs["token_logprobs"][at])}


def _authorization(api_key: object) -> dict[str, str]:
    key = str(api_key or "").strip()
    if not key:
        return {}
    if not (key.isascii() and key.isprintable()):  # The client's own error would quote the key.
        raise InvalidRequestError("The API key has a character that an HTTP header cannot hold. Copy it again.")
    return {"Authorization": f"Bearer {key}"}


def _unambiguous_ids(tokenizer: Tokenizer) -> dict[str, int]:
    texts = {token: tokenizer.token_bytes(token).decode(errors="replace") for token in tokenizer.get_vocab().values()}
    counts = Counter(texts.values())
    return {text: token for token, text in texts.items() if counts[text] == 1}
