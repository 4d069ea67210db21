"""Users' logits processors: a request's own callables, and the plugins that make them."""

import importlib.metadata
import logging
import pkgutil
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from oddsmith.base.arrays import Floats
from oddsmith.base.checks import shown
from oddsmith.base.json_data import JsonObject
from oddsmith.decoding.continuation import Continuation, Processor
from oddsmith.decoding.tensor_processors import caller_of
from oddsmith.errors import GenerationError, InvalidRequestError, first_line
from oddsmith.sampling_params import LogitsProcessor, SamplingParams

ENTRY_POINT_GROUP = "oddsmith.logits_processors"
_log = logging.getLogger("oddsmith")


def guarded(processor: LogitsProcessor) -> Processor:
    name = f"The logits processor {getattr(processor, '__name__', type(processor).__name__)}"
    call = caller_of(processor)

    def process(logits: Floats, continuation: Continuation) -> None:
        try:
            with np.errstate(all="ignore"):  # What overflows fails its request; it need not warn too.
                returned = call(list(continuation.request.prompt_ids), continuation.generated(), logits)
                result = np.asarray(returned, np.float32)
        except (Exception, SystemExit) as error:
            raise GenerationError(f"{name} raised {type(error).__name__}: {first_line(error)}") from error
        if result.shape != logits.shape:
            got = "None" if returned is None else f"shape {result.shape}"
            raise GenerationError(f"{name} returned {got}; it must return logits of shape {logits.shape}.")
        peak = result.max()
        if np.isnan(peak):
            raise GenerationError(f"{name} returned NaN.")
        if peak == np.inf:  # The usual way to force a token.
            logits[result != np.inf] = -np.inf
        else:
            np.copyto(logits, result, where=logits != -np.inf)  # What another control bans stays banned.

    return process


class Plugin(Protocol):
    def for_request(self, params: SamplingParams) -> LogitsProcessor | None: ...


class Plugins:
    """Engine-wide classes, whose `for_request(params)` returns a logits processor or None."""

    def __init__(self, wanted: Sequence[type | str]) -> None:
        installed = [entry.value for entry in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP)]
        self._plugins: list[Plugin] = []
        self._reported: set[object] = set()
        for source in (*installed, *wanted):
            try:
                cls = pkgutil.resolve_name(source) if isinstance(source, str) else source
                if not isinstance(cls, type) or not hasattr(cls, "for_request"):
                    raise TypeError("it is not a class with a for_request method")
                if cls not in map(type, self._plugins):
                    self._plugins.append(cls())
            except Exception as error:
                raise InvalidRequestError(
                    f"The logits_processors plugin {shown(source)} could not be loaded: {first_line(error)}.",
                    "logits_processors",
                ) from error

    def for_request(self, params: SamplingParams) -> list[LogitsProcessor]:
        self._report_unread(params.extra_args or {})
        processors = []
        for plugin in self._plugins:
            try:
                processors.append(plugin.for_request(params))
            except Exception as error:
                message = f"{type(plugin).__name__} refused the request: {first_line(error)}"
                raise InvalidRequestError(message, "extra_args") from error
        return [processor for processor in processors if processor is not None]

    def _report_unread(self, extra_args: JsonObject) -> None:
        """A plugin may list its keys in `extra_args`. One that does not might read any."""
        for key in extra_args:
            unread = all(key not in getattr(plugin, "extra_args", [key]) for plugin in self._plugins)
            if unread and key not in self._reported and len(self._reported) < 100:
                self._reported.add(key)
                _log.warning("No plugin reads extra_args[%s], so it has no effect.", shown(key))
