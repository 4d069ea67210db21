"""What a request asks for. These classes check all that needs no model; admission checks the rest."""

import copy
import dataclasses
import enum
import inspect
import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from oddsmith.base import checks as check
from oddsmith.base import options
from oddsmith.base.constraints import GuidedDecodingParams, StructuredOutputsParams
from oddsmith.base.json_data import JsonObject
from oddsmith.base.options import BOOLEAN, Kind, integer, number, option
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
_MAX_REPORTED_IDS = 128


class RequestOutputKind(enum.Enum):
    CUMULATIVE = 0
    """Each output holds everything so far."""
    DELTA = 1
    """Each output holds what is new."""
    FINAL_ONLY = 2
    """One output, at the end."""


class _DefaultLength(int):
    """A `max_tokens` that the caller did not choose."""


class _DefaultPenalty(float):
    """A `length_penalty` that the caller did not choose."""

    def __reduce__(self) -> str:
        return "_DEFAULT_PENALTY"  # A copy is still the default.


_DEFAULT_PENALTY = _DefaultPenalty(1)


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


def _logprob_count(name: str, value: object) -> int | None:
    count = value.tolist() if hasattr(value, "tolist") else value
    if count is False:
        return None
    return 1 if count is True else check.integer(name, value, -1)


def _logit_bias(name: str, value: object) -> dict[int, float]:
    biases = check.mapping(name, value)
    # JSON can only spell an id as a string.
    keys = [int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 20 else key for key in biases]
    return dict(zip(check.token_ids(name, keys), (check.number(name, bias) for bias in biases.values()), strict=True))


def _distinct_ids(name: str, value: object) -> list[int]:
    return list(dict.fromkeys(check.token_ids(name, value)))


def _some_ids(name: str, value: object) -> list[int]:
    return _distinct_ids(name, value) or check.refuse(name, value, "a list of at least one token id")


def _reported_ids(name: str, value: object) -> list[int]:
    return check.items(name, _some_ids(name, value), most=_MAX_REPORTED_IDS)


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


def _stop_strings(name: str, value: object) -> list[str]:
    return check.phrases(name, value, most=256, longest=1024)


_SAMPLE_COUNT = integer(1, _MAX_SEQUENCES)
_LOGPROB_COUNT = Kind(int, _logprob_count)


@dataclass
class SamplingParams(options.Options):
    """How to continue a prompt, and which probabilities to report. docs/sampling.md explains each field."""

    n: int = option(1, _SAMPLE_COUNT, "How many outputs to return.")
    _: dataclasses.KW_ONLY
    best_of: int | None = option(None, _SAMPLE_COUNT, "How many samples to draw, or the width of a beam search.")
    max_tokens: int | None = option(_DefaultLength(16), integer(0), "The most tokens to generate.")
    min_tokens: int = option(0, integer(0), "Do not stop before this many tokens.")
    thinking_token_budget: int | None = option(None, integer(-1), "End the model's thinking after this many tokens.")

    temperature: float = option(1.0, number(0), "Divides the logits. 0 always takes the most likely token.")
    top_k: int = option(0, integer(-1), "Draw from the k most likely tokens.")
    top_p: float = option(1.0, number(0, 1, above=True), "Draw from the fewest tokens that hold this much probability.")
    min_p: float = option(0.0, number(0, 1), "Drop tokens less likely than this share of the best.")
    seed: int | None = option(None, options.SEED, "The same seed gives the same output.")

    use_beam_search: bool = option(False, BOOLEAN, "Search for the most likely outputs.")
    # Any length to such a power fits a float64.
    length_penalty: float = option(
        _DEFAULT_PENALTY,
        number(-32, 32),
        "Beams are ranked by logprob / length ** this. With a choice, 0 unless given.",
    )
    early_stopping: bool = option(False, BOOLEAN, "End a beam search once as many beams have finished as it is wide.")
    num_beam_groups: int | None = option(None, _SAMPLE_COUNT, "Divide the beams into groups that avoid each other.")
    diversity_penalty: float = option(0.0, number(0), "What a token loses for each earlier group's beam that took it.")

    presence_penalty: float = option(0.0, number(-2, 2), "Taken from the logit of each token already generated.")
    frequency_penalty: float = option(0.0, number(-2, 2), "Taken from a token's logit each time it is generated.")
    repetition_penalty: float = option(1.0, number(0, above=True), "Scales down tokens in the prompt or the output.")
    no_repeat_ngram_size: int = option(0, integer(0), "No run of this many tokens appears twice.")
    logit_bias: Mapping[int, float] | None = option(
        None, Kind(dict[str, float], _logit_bias), "Added to the logits, by token id."
    )
    allowed_token_ids: list[int] | None = option(
        None, Kind(list[int], _some_ids), "Only these tokens may be generated."
    )
    bad_words: list[str] | None = option(None, Kind(list[str], _bad_words), "Words that must not appear.")
    forced_token_ids: list[int] | None = option(
        None, Kind(list[int], check.token_ids), "The output starts with these tokens."
    )
    token_healing: bool = option(False, BOOLEAN, "Let the first token reach back into the end of the prompt.")
    structured_outputs: StructuredOutputsParams | None = option(
        None, Kind(JsonObject, _constraint), "The fields of StructuredOutputsParams."
    )
    guided_decoding: StructuredOutputsParams | None = option(
        None, Kind(None, _constraint), "The older name of structured_outputs."
    )
    logits_processors: list[LogitsProcessor] | None = option(
        None, Kind(None, _processors), "Functions that change the logits."
    )
    extra_args: JsonObject | None = option(
        None, options.OBJECT, "The arguments of logits-processor plugins.", over_http=False
    )

    stop: str | list[str] | None = option(None, Kind(str | list[str], _stop_strings), "Stop at any of these strings.")
    stop_token_ids: list[int] | None = option(None, Kind(list[int], _distinct_ids), "Stop at any of these tokens.")
    ignore_eos: bool = option(False, BOOLEAN, "Go on past the end-of-sequence token.")
    include_stop_str_in_output: bool = option(False, BOOLEAN, "Keep the text that stopped the output.")

    logprobs: int | None = option(
        None, _LOGPROB_COUNT, "Report each token's logprob, and this many alternatives.", over_http=False
    )
    prompt_logprobs: int | None = option(
        None, _LOGPROB_COUNT, "Report each prompt token's logprob, and this many alternatives."
    )
    prompt_logprob_start: int | None = option(None, integer(0), "Score only the prompt tokens after this position.")
    prompt_logprob_temperature: float = option(1.0, number(_MIN_TEMPERATURE), "Score the prompt at this temperature.")
    logprob_token_ids: list[int] | None = option(
        None,
        Kind(list[int], _reported_ids),
        f"Report these tokens, at most {_MAX_REPORTED_IDS}, in place of the most likely.",
    )
    logprobs_mode: str | None = option(None, options.one_of(*LOGPROBS_MODES), "Overrides the engine's logprobs_mode.")
    entropy: bool = option(False, BOOLEAN, "Report each position's entropy.")
    flat_logprobs: bool = option(False, Kind(None, check.boolean), "Return FlatLogprobs.")

    detokenize: bool = option(True, BOOLEAN, "Turn the tokens into text.", over_http=False)
    skip_special_tokens: bool = option(True, BOOLEAN, "Leave special tokens out of the text.")
    spaces_between_special_tokens: bool = option(
        True, BOOLEAN, "Keep any space that the tokenizer's decoder puts between added tokens."
    )
    truncate_prompt_tokens: int | None = option(
        None, Kind(int, check.truncation), "Keep only the last so many tokens of the prompt; -1 to fit the context."
    )
    skip_reading_prefix_cache: bool | None = option(None, BOOLEAN, "Compute the prompt afresh, and cache nothing.")
    output_kind: RequestOutputKind = option(
        RequestOutputKind.CUMULATIVE, Kind(None, _output_kind), "What each output of a stream holds."
    )

    def __post_init__(self) -> None:
        options.check_values(self)
        if self.seed == -1:
            self.seed = None
        if self.thinking_token_budget == -1:
            self.thinking_token_budget = None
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
        if self.prompt_logprobs is None:
            for name, default in (("prompt_logprob_start", None), ("prompt_logprob_temperature", 1)):
                conflict(name, getattr(self, name) != default, f"{name} needs prompt_logprobs.")
        forced = len(self.forced_token_ids or ())
        conflict(
            "forced_token_ids",
            self.max_tokens is not None and forced > self.max_tokens,
            f"forced_token_ids has {forced} tokens, more than max_tokens ({self.max_tokens}).",
        )
        conflict(
            "token_healing", self.token_healing and self.max_tokens == 0, "token_healing needs max_tokens above 0."
        )
        groups, penalty = self.num_beam_groups, self.diversity_penalty
        conflict("diversity_penalty", penalty and not groups, "diversity_penalty needs num_beam_groups.")
        if self.use_beam_search:
            conflict("num_beam_groups", width % (groups or 1), f"num_beam_groups must divide the beam width, {width}.")
            conflict("diversity_penalty", (groups or 1) > 1 and not penalty, "Groups need a diversity_penalty above 0.")
            conflict(
                "forced_token_ids", forced, "forced_token_ids cannot go with use_beam_search. Add them to the prompt."
            )
            conflict("max_tokens", self.max_tokens == 0, "max_tokens must be at least 1 in a beam search, got 0.")
        else:
            conflict("length_penalty", self.length_penalty != 1, "length_penalty needs use_beam_search=True.")
            conflict("early_stopping", self.early_stopping, "early_stopping needs use_beam_search=True.")
            conflict("num_beam_groups", groups, "num_beam_groups needs use_beam_search=True.")

    @classmethod
    def from_optional(cls, **fields: Any) -> Self:
        """Like the constructor, but None takes a field's default. `max_tokens=None` keeps its meaning."""
        return cls(**{name: value for name, value in fields.items() if value is not None or name == "max_tokens"})

    def clone(self) -> Self:
        """A copy, checked again, so that fields changed since construction are checked too."""
        return dataclasses.replace(self)

    def __repr__(self) -> str:
        return f"SamplingParams({', '.join(f'{name}={value!r}' for name, value in options.changed(self).items())})"

    def __copy__(self) -> Self:
        return self.clone()

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        # Processors are shared, since they may hold a model or a lock.
        return dataclasses.replace(self, extra_args=copy.deepcopy(self.extra_args, memo))

    def __reduce__(self) -> tuple[object, ...]:
        """Pickles by cloudpickle, so that lambdas, closures and local classes reach another process."""
        import cloudpickle

        pickled = {}
        for name, value in chosen_fields(self).items():
            try:
                pickled[name] = cloudpickle.dumps(value)
            except Exception as error:
                raise InvalidRequestError(
                    f"{name} cannot be sent to another process: {check.shown(value)} ({first_line(error)}).", name
                ) from error
        return _unpickle, (type(self), pickled)


def _unpickle(cls: type[SamplingParams], pickled: dict[str, bytes]) -> SamplingParams:
    return cls(**{name: pickle.loads(value) for name, value in pickled.items()})


def chosen_fields(params: SamplingParams) -> JsonObject:
    """The keywords that rebuild `params`. Two fields mean something else when their default value is asked for."""
    fields = options.changed(params)
    if not isinstance(params.max_tokens, _DefaultLength):
        fields["max_tokens"] = params.max_tokens
    if params.length_penalty is not _DEFAULT_PENALTY:
        fields["length_penalty"] = params.length_penalty
    return fields


def for_chat(params: SamplingParams) -> SamplingParams:
    """A beam search sends little until it ends, so an open-ended one is given a reply's length."""
    if params.use_beam_search and isinstance(params.max_tokens, _DefaultLength | None):
        return dataclasses.replace(params, max_tokens=max(_CHAT_BEAM_TOKENS, params.min_tokens))
    return params


def scoring_temperature(value: object) -> float:
    return check.number("temperature", value, _MIN_TEMPERATURE)


def constraint_of(params: SamplingParams) -> StructuredOutputsParams | None:
    return params.structured_outputs or params.guided_decoding


def choices_of(params: SamplingParams) -> list[str] | None:
    constraint = constraint_of(params)
    return constraint.choice if constraint else None


def length_penalty_of(params: SamplingParams) -> float:
    """Choices rank by probability, unless the caller asks otherwise. A mean would favour the one with most tokens."""
    return 0.0 if choices_of(params) and params.length_penalty is _DEFAULT_PENALTY else params.length_penalty


@dataclass
class BeamSearchParams:
    """The arguments of `LLM.beam_search`. For every other control, use `SamplingParams(use_beam_search=True)`."""

    beam_width: int
    max_tokens: int
    ignore_eos: bool = False
    temperature: float = 0.0
    length_penalty: float = _DEFAULT_PENALTY
    include_stop_str_in_output: bool = False
    structured_outputs: StructuredOutputsParams | None = None
    skip_special_tokens: bool = True
    allowed_token_ids: list[int] | None = None
    num_beam_groups: int | None = None
    diversity_penalty: float = 0.0
    token_healing: bool = False

    def __post_init__(self) -> None:
        as_sampling_params(self)


def as_sampling_params(params: BeamSearchParams) -> SamplingParams:
    fields = dict(vars(params))
    width = check.integer("beam_width", fields.pop("beam_width"), 1, _MAX_SEQUENCES)
    return SamplingParams(n=width, use_beam_search=True, **fields)
