"""Structured output, through llguidance."""

import functools
import json
import re
from collections.abc import Collection
from contextlib import suppress
from typing import TYPE_CHECKING, Literal

from oddsmith.base.checks import in_bytes
from oddsmith.decoding.regexes import check_ending, plain_cause
from oddsmith.decoding.schemas import schema_source
from oddsmith.errors import GenerationError, InvalidRequestError
from oddsmith.sampling_params import StructuredOutputsParams
from oddsmith.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    import llguidance

_Format = Literal["regex", "grammar", "lark", "json_schema"]
ANSWER = "@answer"
"""How a reply's grammar refers to the request's own constraint."""
_SPELLED_CHARACTERS = 512
# Strings, regexes and comments come first, since what looks like a token's name inside them is not one.
# They match even if they are never closed, which keeps the search linear.
_LARK_PIECE = re.compile(r'"(?:\\.|[^"\\])*"?|(?:#|//).*|/(?:\\.|[^/\\])+/?|<[^<>\s]+>')


def _brief(message: object) -> str:
    return " ".join(plain_cause(str(message)).split())[:300]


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

    def count_accepted(self, tokens: list[int]) -> int:
        """How many of these could come next, one after another."""
        count: int = self._matcher.validate_tokens(tokens)
        self._check()
        return count

    def forced_bytes(self) -> bytes:
        """What must come next, whichever tokens spell it."""
        forced: bytes = self._matcher.deep_copy().compute_ff_bytes()
        return forced

    def consume(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()


class _Vocabulary:
    """What llguidance reads of a tokenizer. Given tokenizer.json, it takes every added `<...>` token for special."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, eos_id: int) -> None:
        self._tokenizer, self.eos_token_id = tokenizer, eos_id
        self.tokens = list(map(tokenizer.token_bytes, range(size)))
        self.special_token_ids = list(tokenizer.added_ids(special=True).values())

    def __call__(self, text: bytes) -> list[int]:
        """It asks at each step for all the text that a grammar forces, and uses only the first few tokens."""
        characters = text.decode()
        start, rest = characters[:_SPELLED_CHARACTERS], characters[_SPELLED_CHARACTERS:]
        return self._tokenizer.spell(start) + self._tokenizer.spell_bytes(rest.encode())


class GrammarCompiler:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_ids: Collection[int], max_bytes: int) -> None:
        self._tokenizer, self._vocab_size, self._eos_ids, self._max_bytes = tokenizer, vocab_size, eos_ids, max_bytes
        self._compile = functools.lru_cache(maxsize=64)(self._compile_anew)

    @functools.cached_property
    def _token_trie(self) -> "llguidance.LLTokenizer":
        import llguidance

        size = max(self._vocab_size, max(self._tokenizer.get_vocab().values()) + 1)
        eos_ids = list(self._eos_ids)
        vocabulary = llguidance.TokenizerWrapper(_Vocabulary(self._tokenizer, size, eos_ids[0]))
        return llguidance.LLTokenizer(vocabulary, eos_token=eos_ids)

    def warm_up(self) -> None:
        """Builds the token trie now. That holds the GIL for half a second, which would stall streams."""
        with suppress(InvalidRequestError):  # A request with a grammar will be told.
            self.compile(StructuredOutputsParams(regex="a"), "structured_outputs")

    def compile(self, constraint: StructuredOutputsParams | None, param: str, reply: str | None = None) -> Matcher:
        """A matcher at the grammar's start. It is shared: fork it before use. `reply` is Lark around the constraint."""
        if not self._eos_ids:
            raise InvalidRequestError(f"{param} needs a model with an end-of-sequence token.", param)
        kind, source = _source(constraint) if constraint else ("grammar", "")
        if (size := len(source.encode()) + len((reply or "").encode())) > self._max_bytes:
            raise InvalidRequestError(
                f"{param} is {in_bytes(size)}, over the limit of {in_bytes(self._max_bytes)} (max_grammar_bytes).",
                param,
            )
        try:
            return self._compile(kind, source, reply)
        except (ValueError, GenerationError) as error:
            reason = _brief(error).removeprefix("The grammar failed: ")
            raise InvalidRequestError(f"{param} has a {kind} that cannot be used: {reason}", param) from error

    def _compile_anew(self, kind: _Format, source: str, reply: str | None) -> Matcher:
        import llguidance

        limits = llguidance.LLParserLimits(verbose_errors=False)
        grammar = source and llguidance.grammar_from(kind, source)
        if kind == "grammar" and not grammar.lstrip().startswith("{"):
            grammar = self._with_ids_for_names(grammar)
        if reply:
            grammar = _around(reply, grammar) if grammar else reply
        matcher = Matcher(llguidance.LLMatcher(self._token_trie, grammar, log_level=0, limits=limits))
        matcher.allowed()  # Some faults show only in the first mask.
        return matcher

    def _with_ids_for_names(self, lark: str) -> str:
        """A Lark grammar may name any added token, as in `<think>`. llguidance knows only the special ones by name."""
        ids = {name: f"<[{id}]>" for name, id in self._tokenizer.added_ids(special=False).items() if name[0] == "<"}
        return _LARK_PIECE.sub(lambda piece: ids.get(piece[0], piece[0]), lark)


def _around(lark: str, answer: str) -> str:
    """`answer` is Lark too, or llguidance's list of grammars, of which the first is where it starts."""
    listed = json.loads(answer).get("grammars") if answer.lstrip().startswith("{") else [{"lark_grammar": answer}]
    if not (isinstance(listed, list) and listed and isinstance(listed[0], dict)):
        raise ValueError("it lists no grammars")
    first, *others = listed
    return json.dumps({"grammars": [{"lark_grammar": lark}, {**first, "name": ANSWER.removeprefix("@")}, *others]})


def _source(constraint: StructuredOutputsParams) -> tuple[_Format, str]:
    if constraint.regex is not None:
        check_ending(constraint.regex, "regex")
        return "regex", constraint.regex
    if constraint.grammar is not None:
        return "grammar", constraint.grammar
    if constraint.choice is not None:
        # One terminal, since the parser can have only so many open at once. Lark does not read surrogate pairs.
        strings = (json.dumps(text, ensure_ascii=False) for text in constraint.choice)
        return "lark", f"start: CHOICE\nCHOICE: {'|'.join(strings)}"
    return "json_schema", schema_source(constraint)
