"""A side of a comparison that is an engine in this process."""

from collections.abc import Iterator

from oddsmith.analysis.windows import Window
from oddsmith.base.arrays import Floats
from oddsmith.base.json_data import JsonObject
from oddsmith.config import EngineArgs
from oddsmith.errors import InvalidRequestError
from oddsmith.frontend.local import LocalEngine

Listed = dict[int, float]
"""The logprobs of some tokens, by id."""

_ROWS_AT_ONCE = 64


def different_vocabularies(a: str, b: str, evidence: str) -> InvalidRequestError:
    return InvalidRequestError(f"{a} and {b} have different vocabularies, so they cannot be compared: {evidence}.")


class Local:
    def __init__(self, model: str, options: JsonObject, window: int) -> None:
        # Only a few rows of a result are ever held, so its limit does not apply.
        fixed: JsonObject = {"max_logprobs": -1, "max_result_bytes": 2**62, "enable_prefix_caching": True}
        self.name, self._engine = model, LocalEngine(EngineArgs(model, **options | fixed), longest=window)
        self.tokenizer, self.context_length = self._engine.tokenizer, self._engine.config.context_length

    def rows(self, window: Window) -> Iterator[Floats]:
        """A few positions at a time, each request going on from the cache of the last."""
        self._engine.reset_prefix_cache()
        for start in range(window.context_length, len(window.token_ids), _ROWS_AT_ONCE):
            part = Window(window.token_ids[: start + _ROWS_AT_ONCE], start)
            ((_, output),) = self._engine.run(self._engine.admit_final([part.ask(top=-1)]))
            full = part.scores(output).arrays.full
            assert full is not None
            yield from full
