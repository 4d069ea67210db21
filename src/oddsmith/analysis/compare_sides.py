"""A side of a comparison that is an engine in this process."""

from collections.abc import Iterator
from typing import Any

from oddsmith.analysis.scoring import Window
from oddsmith.errors import InvalidRequestError
from oddsmith.llm import LLM
from oddsmith.logprobs import Floats

Listed = dict[int, float]
"""The logprobs of some tokens, by id."""

_ROWS_AT_ONCE = 64


def different_vocabularies(a: str, b: str, evidence: str) -> InvalidRequestError:
    return InvalidRequestError(f"{a} and {b} have different vocabularies, so they cannot be compared: {evidence}.")


class Local:
    def __init__(self, model: str, options: dict[str, Any]) -> None:
        # Only a few rows of a result are ever held, so its limit does not apply.
        fixed = {"max_logprobs": -1, "max_result_bytes": 2**62, "enable_prefix_caching": True}
        self.name, self._llm = model, LLM(model, **options | fixed)
        self.tokenizer, self.context_length = self._llm.get_tokenizer(), self._llm.llm_engine.max_model_len

    def rows(self, window: Window) -> Iterator[Floats]:
        """A few positions at a time, each request going on from the cache of the last."""
        self._llm.reset_prefix_cache()
        for start in range(window.context_length, len(window.token_ids), _ROWS_AT_ONCE):
            part = Window(window.token_ids[: start + _ROWS_AT_ONCE], start, top=-1)
            (output,) = self._llm.generate([part.token_ids], part.params, use_tqdm=False)
            full = part.scores(output).arrays.full
            assert full is not None
            yield from full
