"""Structured output, through llguidance."""

import functools
import json
from collections.abc import Collection
from contextlib import suppress
from typing import TYPE_CHECKING, Literal

from oddsmith.base.checks import in_bytes
from oddsmith.base.constraints import schema_of
from oddsmith.errors import GenerationError, InvalidRequestError
from oddsmith.sampling_params import StructuredOutputsParams
from oddsmith.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    import llguidance

_Format = Literal["regex", "grammar", "lark", "json_schema"]
# One space, or a line break and its indentation. With no bound, a model can write blanks until max_tokens.
_BOUNDED_WHITESPACE = r"\x20|\x0A[\x20\x09]{0,24}"
_SUBSCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_NAMED_SUBSCHEMAS = ("properties", "patternProperties", "$defs", "definitions")


def _brief(message: object) -> str:
    return " ".join(str(message).split())[:300]


class Matcher:
    """A place in a grammar. llguidance's own never raises, and after an error it allows EOS as if it were done."""

    def __init__(self, matcher: "llguidance.LLMatcher") -> None:
        self._matcher = matcher
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise GenerationError(f"The grammar failed: {_brief(self._matcher.get_error())}")

    def fork(self) -> "Matcher":
        return Matcher(self._matcher.deep_copy())

    def allowed(self) -> bytes:
        """A bit for each token."""
        bitmask: bytes = self._matcher.compute_bitmask()
        self._check()
        return bitmask

    def amended(self, guess: list[int], most: int) -> list[int]:
        """As much of a guess as the grammar allows, and then what it forces."""
        trial = self._matcher.deep_copy()  # Looking ahead spends the parser's budgets, and may fail.
        allowed = guess[: trial.try_consume_tokens(guess)] if guess else []
        return [*allowed, *trial.compute_ff_tokens()][:most]

    def consume(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()


class GrammarCompiler:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_ids: Collection[int], max_bytes: int) -> None:
        self._tokenizer, self._vocab_size, self._eos_ids, self._max_bytes = tokenizer, vocab_size, eos_ids, max_bytes
        self._compile = functools.lru_cache(maxsize=64)(self._compile_anew)

    @functools.cached_property
    def _token_trie(self) -> "llguidance.LLTokenizer":
        import llguidance

        size = max(self._vocab_size, max(self._tokenizer.get_vocab().values()) + 1)
        return llguidance.LLTokenizer(self._tokenizer.to_json(), size, list(self._eos_ids))

    def warm_up(self) -> None:
        """Builds the token trie now. That holds the GIL for half a second, which would stall streams."""
        with suppress(InvalidRequestError):  # A request with a grammar will be told.
            self.compile(StructuredOutputsParams(regex="a"), "structured_outputs")

    def compile(self, constraint: StructuredOutputsParams, param: str) -> Matcher:
        """A matcher at the grammar's start. It is shared: fork it before use."""
        if not self._eos_ids:
            raise InvalidRequestError(f"{param} needs a model with an end-of-sequence token.", param)
        kind, source = _source(constraint)
        if (size := len(source.encode())) > self._max_bytes:
            raise InvalidRequestError(
                f"{param} is {in_bytes(size)}, over the limit of {in_bytes(self._max_bytes)} (max_grammar_bytes).",
                param,
            )
        try:
            return self._compile(kind, source)
        except (ValueError, GenerationError) as error:
            reason = _brief(error).removeprefix("The grammar failed: ")
            raise InvalidRequestError(f"{param} has a {kind} that cannot be used: {reason}", param) from error

    def _compile_anew(self, kind: _Format, source: str) -> Matcher:
        import llguidance

        limits = llguidance.LLParserLimits(verbose_errors=False)
        grammar = llguidance.grammar_from(kind, source)
        matcher = Matcher(llguidance.LLMatcher(self._token_trie, grammar, log_level=0, limits=limits))
        matcher.allowed()  # Some faults show only in the first mask.
        return matcher


def _source(constraint: StructuredOutputsParams) -> tuple[_Format, str]:
    if constraint.regex is not None:
        return "regex", constraint.regex
    if constraint.grammar is not None:
        return "grammar", constraint.grammar
    if constraint.choice is not None:
        # Lark does not read JSON's surrogate pairs.
        return "lark", "start: " + " | ".join(json.dumps(text, ensure_ascii=False) for text in constraint.choice)
    return "json_schema", schema_source(constraint)


def schema_source(constraint: StructuredOutputsParams) -> str:
    """A JSON constraint as llguidance takes it."""
    schema = schema_of(constraint) or {}
    if constraint.disable_additional_properties:
        _close_objects(schema)
    # These replace any options in the schema itself, one of which has unsupported keywords ignored.
    schema["x-guidance"] = (
        {"whitespace_flexible": False}
        if constraint.disable_any_whitespace
        else {"whitespace_pattern": constraint.whitespace_pattern or _BOUNDED_WHITESPACE}
    )
    return json.dumps(schema, ensure_ascii=False)


def _close_objects(schema: object) -> None:
    if isinstance(schema, list):
        for part in schema:
            _close_objects(part)
    elif isinstance(schema, dict):
        _close_objects([schema.get(key) for key in _SUBSCHEMAS])
        _close_objects([list(schema[key].values()) for key in _NAMED_SUBSCHEMAS if isinstance(schema.get(key), dict)])
        if "properties" in schema or "patternProperties" in schema:
            schema.setdefault("additionalProperties", False)
