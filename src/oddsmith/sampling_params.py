"""What a request asks for. These classes check all that needs no model; admission checks the rest."""

import copy
import dataclasses
import enum
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from oddsmith.base import checks as check
from oddsmith.base.constraints import GuidedDecodingParams, StructuredOutputsParams
from oddsmith.errors import InvalidRequestError, first_line

__all__ = [
    "BeamSearchParams",
    "GuidedDecodingParams",
    "LogitsProcessor",
    "RequestOutputKind",
    "SamplingParams",
    "StructuredOutputsParams",
]

LogitsProcessor = Callable[..., Any]
"""`(output_ids, logits)` or `(prompt_ids, output_ids, logits)`, returning logits."""

LOGPROBS_MODES = ("raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits")
_MAX_SEQUENCES = 16384
_MIN_TEMPERATURE = 0.01
_CHAT_BEAM_TOKENS = 256


class RequestOutputKind(enum.Enum):
    CUMULATIVE = 0
    """Each output holds everything so far."""
    DELTA = 1
    """Each output holds what is new."""
    FINAL_ONLY = 2
    """One output, at the end."""


class _Default(int):
    """A number that the caller did not choose."""


@dataclass
class SamplingParams:
    """How to continue a prompt, and which probabilities to report. docs/sampling.md explains each field."""

    n: int = 1
    _: dataclasses.KW_ONLY
    best_of: int | None = None
    max_tokens: int | None = _Default(16)
    min_tokens: int = 0

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None

    use_beam_search: bool = False
    length_penalty: float = 1.0
    early_stopping: bool = False

    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    logit_bias: Mapping[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    forced_token_ids: list[int] | None = None
    structured_outputs: StructuredOutputsParams | None = None
    guided_decoding: StructuredOutputsParams | None = None
    logits_processors: list[LogitsProcessor] | None = None
    extra_args: dict[str, Any] | None = None

    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False

    logprobs: int | None = None
    prompt_logprobs: int | None = None
    prompt_logprob_start: int | None = None
    logprob_token_ids: list[int] | None = None
    logprobs_mode: str | None = None
    entropy: bool = False
    flat_logprobs: bool = False

    detokenize: bool = True
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    truncate_prompt_tokens: int | None = None
    skip_reading_prefix_cache: bool | None = None
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE

    def __post_init__(self) -> None:
        for name, convert in _CONVERTERS.items():
            value = getattr(self, name)
            if not isinstance(value, _Default) and (value is not None or name not in _OPTIONAL):
                setattr(self, name, convert(name, value))
        if self.seed == -1:
            self.seed = None
        if 0 < self.temperature < _MIN_TEMPERATURE:
            self.temperature = _MIN_TEMPERATURE
        self.stop = self.stop or []
        self.stop_token_ids = self.stop_token_ids or []
        self.bad_words = self.bad_words or []
        self._check_combinations()

    def _check_combinations(self) -> None:
        def conflict(name: str, found: object, message: str) -> None:
            if found:
                raise InvalidRequestError(message, name)

        width = self.best_of or self.n
        conflict("best_of", width < self.n, f"best_of must be at least n ({self.n}), got {width}.")
        conflict(
            "n" if self.n > 1 else "best_of",
            width > 1 and self.temperature == 0 and not self.use_beam_search,
            f"n and best_of must be 1 at temperature 0, where all samples are the same; got {width}. "
            "Raise temperature, or set use_beam_search.",
        )
        conflict(
            "min_tokens",
            self.max_tokens is not None and self.min_tokens > self.max_tokens,
            f"min_tokens must be at most max_tokens ({self.max_tokens}), got {self.min_tokens}.",
        )
        conflict("stop", self.stop and not self.detokenize, "stop strings need detokenize=True.")
        conflict(
            "guided_decoding",
            self.guided_decoding and self.structured_outputs,
            "Set structured_outputs or guided_decoding, not both.",
        )
        conflict(
            "logprobs",
            self.logprob_token_ids and self.logprobs not in (None, len(self.logprob_token_ids)),
            f"logprobs must be None or the length of logprob_token_ids, got {self.logprobs}.",
        )
        conflict(
            "prompt_logprob_start",
            self.prompt_logprob_start is not None and self.prompt_logprobs is None,
            "prompt_logprob_start needs prompt_logprobs.",
        )
        forced = len(self.forced_token_ids or ())
        conflict(
            "forced_token_ids",
            self.max_tokens is not None and forced > self.max_tokens,
            f"forced_token_ids has {forced} tokens, more than max_tokens ({self.max_tokens}).",
        )
        if self.use_beam_search:
            conflict(
                "forced_token_ids", forced, "forced_token_ids cannot go with use_beam_search. Add them to the prompt."
            )
            conflict("max_tokens", self.max_tokens == 0, "max_tokens must be at least 1 in a beam search, got 0.")
        else:
            conflict("length_penalty", self.length_penalty != 1, "length_penalty needs use_beam_search=True.")
            conflict("early_stopping", self.early_stopping, "early_stopping needs use_beam_search=True.")

    @classmethod
    def from_optional(cls, **fields: Any) -> Self:
        """Like the constructor, but None takes a field's default. `max_tokens=None` keeps its meaning."""
        return cls(**{name: value for name, value in fields.items() if value is not None or name == "max_tokens"})

    def clone(self) -> Self:
        """A copy, checked again, so that fields changed since construction are checked too."""
        return dataclasses.replace(self)

    def _for_chat(self) -> Self:
        """A beam search sends little until it ends, so an open-ended one is given a reply's length."""
        open_ended = self.use_beam_search and isinstance(self.max_tokens, _Default | None)
        return dataclasses.replace(self, max_tokens=max(_CHAT_BEAM_TOKENS, self.min_tokens)) if open_ended else self

    def _changed(self) -> dict[str, Any]:
        """The fields that are not at their defaults."""
        return {name: value for name, value in vars(self).items() if value != getattr(_PLAIN, name, None)}

    def __repr__(self) -> str:
        return f"SamplingParams({', '.join(f'{name}={value!r}' for name, value in self._changed().items())})"

    def __copy__(self) -> Self:
        return self.clone()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        # Processors are shared, since they may hold a model or a lock.
        return dataclasses.replace(self, extra_args=copy.deepcopy(self.extra_args, memo))

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles by cloudpickle, so that lambdas, closures and local classes reach another process."""
        import cloudpickle

        pickled = {}
        for name, value in vars(self).items():
            try:
                pickled[name] = cloudpickle.dumps(value)
            except Exception as error:
                raise InvalidRequestError(
                    f"{name} cannot be sent to another process: {check.shown(value)} ({first_line(error)}).", name
                ) from error
        return _unpickle, (type(self), pickled)


def _unpickle(cls: type[SamplingParams], pickled: dict[str, bytes]) -> SamplingParams:
    import pickle

    return cls(**{name: pickle.loads(value) for name, value in pickled.items()})


@dataclass
class BeamSearchParams:
    """The arguments of `LLM.beam_search`. For every other control, use `SamplingParams(use_beam_search=True)`."""

    beam_width: int
    max_tokens: int
    ignore_eos: bool = False
    temperature: float = 0.0
    length_penalty: float = 1.0
    include_stop_str_in_output: bool = False
    structured_outputs: StructuredOutputsParams | None = None
    skip_special_tokens: bool = True
    allowed_token_ids: list[int] | None = None

    def __post_init__(self) -> None:
        self._as_sampling_params()

    def _as_sampling_params(self) -> SamplingParams:
        fields = dict(vars(self))
        width = check.integer("beam_width", fields.pop("beam_width"), 1, _MAX_SEQUENCES)
        return SamplingParams(n=width, use_beam_search=True, **fields)


def takes_prompt(processor: LogitsProcessor) -> bool:
    """Whether a logits processor is the kind with three arguments."""
    try:
        signature = inspect.signature(processor) if callable(processor) else inspect.Signature()
    except ValueError:  # A built-in need not have one.
        signature = inspect.Signature()
    for count in (2, 3):
        try:
            signature.bind(*range(count))
        except TypeError:
            continue
        return count == 3
    check.refuse(
        "logits_processors", processor, "callables of (output_ids, logits) or (prompt_ids, output_ids, logits)"
    )


def _processors(name: str, value: object) -> list[LogitsProcessor]:
    processors = check.items(name, value)
    for processor in processors:
        takes_prompt(processor)
    return processors


def _logprob_count(name: str, value: Any) -> int | None:
    flag = value.tolist() if hasattr(value, "tolist") else value
    return (1 if flag else None) if isinstance(flag, bool) else check.integer(name, value, -1)


def _logit_bias(name: str, value: object) -> dict[int, float]:
    biases = check.mapping(name, value)
    # JSON can only spell an id as a string.
    keys = [int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 20 else key for key in biases]
    return dict(zip(check.token_ids(name, keys), (check.number(name, bias) for bias in biases.values()), strict=True))


def _distinct_ids(name: str, value: object) -> list[int]:
    return list(dict.fromkeys(check.token_ids(name, value)))


def _some_ids(name: str, value: object) -> list[int]:
    return _distinct_ids(name, value) or check.refuse(name, value, "a list of at least one token id")


def _bad_words(name: str, value: object) -> list[str]:
    words = check.phrases(name, value, most=1024, longest=128)
    return [word.strip() or check.refuse(name, word, "words, not only whitespace") for word in words]


def _constraint(name: str, value: object) -> StructuredOutputsParams:
    if isinstance(value, Mapping):
        try:
            return StructuredOutputsParams(**value)
        except TypeError as error:
            raise InvalidRequestError(f"{name}: {first_line(error)}.", name) from None
    if not isinstance(value, StructuredOutputsParams):
        check.refuse(name, value, "a StructuredOutputsParams")
    return dataclasses.replace(value)


def _output_kind(name: str, value: object) -> RequestOutputKind:
    return value if isinstance(value, RequestOutputKind) else RequestOutputKind(check.integer(name, value, 0, 2))


def _bounded(convert: Callable[..., Any], *bounds: float, **options: bool) -> Callable[[str, object], Any]:
    return lambda name, value: convert(name, value, *bounds, **options)


_OPTIONAL = {field.name for field in dataclasses.fields(SamplingParams) if field.default is None} | {"max_tokens"}
_CONVERTERS: dict[str, Callable[[str, Any], Any]] = {
    **{field.name: check.boolean for field in dataclasses.fields(SamplingParams) if field.type in (bool, bool | None)},
    "n": _bounded(check.integer, 1, _MAX_SEQUENCES),
    "best_of": _bounded(check.integer, 1, _MAX_SEQUENCES),
    "max_tokens": _bounded(check.integer, 0),
    "min_tokens": _bounded(check.integer, 0),
    "temperature": _bounded(check.number, 0),
    "top_k": _bounded(check.integer, -1),
    "top_p": _bounded(check.number, 0, 1, above=True),
    "min_p": _bounded(check.number, 0, 1),
    "seed": _bounded(check.integer, -(2**63), 2**64 - 1),
    "length_penalty": _bounded(check.number, -32, 32),  # Any length to such a power fits a float64.
    "presence_penalty": _bounded(check.number, -2, 2),
    "frequency_penalty": _bounded(check.number, -2, 2),
    "repetition_penalty": _bounded(check.number, 0, above=True),
    "no_repeat_ngram_size": _bounded(check.integer, 0),
    "logit_bias": _logit_bias,
    "allowed_token_ids": _some_ids,
    "bad_words": _bad_words,
    "forced_token_ids": check.token_ids,
    "structured_outputs": _constraint,
    "guided_decoding": _constraint,
    "logits_processors": _processors,
    "extra_args": check.mapping,
    "stop": _bounded(check.phrases, 256, 1024),
    "stop_token_ids": _distinct_ids,
    "logprobs": _logprob_count,
    "prompt_logprobs": _logprob_count,
    "prompt_logprob_start": _bounded(check.integer, 0),
    "logprob_token_ids": _some_ids,
    "logprobs_mode": lambda name, value: check.one_of(name, value, LOGPROBS_MODES),
    "truncate_prompt_tokens": check.truncation,
    "output_kind": _output_kind,
}
_PLAIN = SamplingParams()
