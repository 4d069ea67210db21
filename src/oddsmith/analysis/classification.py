"""Classification by probability: which of some labels a context goes on with."""

import itertools
from collections.abc import Iterator, Mapping

from oddsmith.analysis.scoring import Scorer
from oddsmith.base import checks as check
from oddsmith.base import portable_math
from oddsmith.errors import InvalidRequestError
from oddsmith.frontend.chat import ChatPrompt
from oddsmith.frontend.frontend import Ask
from oddsmith.outputs import ClassificationOutput, RequestOutput

_MOST_SPELLINGS = 4096


def read_labels(labels: object) -> dict[str, list[str]]:
    """Each label's spellings, from a list of texts or from a mapping of each label to its text or texts."""
    if not isinstance(labels, Mapping):
        labels = {label: label for label in _texts(check.items("labels", labels))}
    spellings = {name: _texts(labels[name]) for name in _texts(list(labels))}
    check.require(spellings, "labels", "labels needs at least one label.")
    for name, own in spellings.items():
        check.require(own, "labels", f"The label {check.shown(name)} has no spelling.")
    check.items("labels", list(itertools.chain(*spellings.values())), _MOST_SPELLINGS)
    _distinct({name: list(own) for name, own in spellings.items()})
    return spellings


def _texts(given: object) -> list[str]:
    return check.phrases("labels", given, _MOST_SPELLINGS, check.INT32_MAX)


def _distinct(spellings: Mapping[str, list[object]]) -> dict[object, str]:
    """The label that each spelling belongs to."""
    owners: dict[object, str] = {}
    for name, own in spellings.items():
        for spelling in own:
            if (other := owners.setdefault(spelling, name)) != name:
                raise InvalidRequestError(
                    f"The labels {check.shown(other)} and {check.shown(name)} share a spelling, "
                    "so the model cannot tell them apart.",
                    "labels",
                )
    return owners


class Classification:
    """Makes the requests for one context, and reads their outputs. The engine computes the context once for all."""

    def __init__(self, scorer: Scorer, context: object, labels: object) -> None:
        """`context` is text, token ids or a `ChatPrompt`."""
        spellings = read_labels(labels)
        if isinstance(context, ChatPrompt):
            context = context.at_answer()
        self._rivals = scorer.labels(context, list(itertools.chain(*spellings.values())))
        self.context_ids = self._rivals.context_ids
        self.longest = max(len(window.token_ids) for window in self._rivals.windows)
        """The most tokens that the context has with a label."""
        # A tokenizer that normalises can give two spellings the same tokens, which must count once.
        self._tokens = [tuple(window.token_ids[window.context_length :]) for window in self._rivals.windows]
        unclaimed = iter(self._tokens)
        self._owners = _distinct({name: list(itertools.islice(unclaimed, len(own))) for name, own in spellings.items()})

    def asks(self) -> list[Ask]:
        return self._rivals.asks()

    def read(self, outputs: Iterator[RequestOutput]) -> ClassificationOutput:
        """Takes an output for each of its asks."""
        parts: dict[str, list[float]] = {}
        for tokens, logprob in dict(zip(self._tokens, self._rivals.read(outputs), strict=True)).items():
            parts.setdefault(self._owners[tokens], []).append(logprob)
        logprobs = {name: min(0.0, portable_math.log_sum_exp(own)) for name, own in parts.items()}
        total = portable_math.log_sum_exp(list(logprobs.values()))
        shares = portable_math.exp_each([logprob - total for logprob in logprobs.values()])
        return ClassificationOutput(
            label=max(logprobs, key=logprobs.__getitem__),
            probabilities=dict(zip(logprobs, shares.tolist(), strict=True)),
            logprobs=logprobs,
            total_probability=min(1.0, portable_math.exp(total)),
        )
