"""Compiles a request's settings into the controls that act on its logits."""

import dataclasses
import functools
import itertools
import weakref
from collections.abc import Iterable, Iterator, Sequence

from oddsmith.config import EngineArgs
from oddsmith.decoding import rules
from oddsmith.decoding.bad_words import BadWords
from oddsmith.decoding.continuation import Controls, Rule
from oddsmith.decoding.framing import Framing
from oddsmith.decoding.grammar import GrammarCompiler
from oddsmith.decoding.healing import Healer
from oddsmith.decoding.processors import Plugins, guarded
from oddsmith.decoding.request import Request
from oddsmith.decoding.spellings import Spellings
from oddsmith.sampling_params import SamplingParams, choices_of, constraint_of
from oddsmith.text.detokenizer import SpecialStops
from oddsmith.text.tokenizer import Tokenizer

_MASKS = (
    "allowed_token_ids",
    "bad_words",
    "structured_outputs",
    "guided_decoding",
    "min_tokens",
    "no_repeat_ngram_size",
)


def masks_in(params: SamplingParams, framing: Framing) -> list[str]:
    """The fields that ban tokens."""
    masks = [name for name in _MASKS if getattr(params, name)]
    if framing.grammar and not constraint_of(params):
        masks.append("tools")
    if framing.budget:
        masks.append("thinking_token_budget")
    return masks


def _grammar_field(params: SamplingParams) -> str:
    if params.guided_decoding:
        return "guided_decoding"
    return "structured_outputs" if params.structured_outputs else "tools"


class ControlCompiler:
    """For one model. Controls cannot travel with a request, so each process that needs them has its own."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_ids: Sequence[int], args: EngineArgs) -> None:
        self._tokenizer, self._vocab_size, self._eos_ids = tokenizer, vocab_size, eos_ids
        self.grammars = GrammarCompiler(tokenizer, vocab_size, eos_ids, args.max_grammar_bytes)
        self._special_ids = {text: id for text, id in tokenizer.added_ids(special=True).items() if id < vocab_size}
        self.healer = Healer(tokenizer, vocab_size)
        self._plugins = Plugins(args.logits_processors or ())
        unknown = tokenizer.unknown_ids(vocab_size)
        self._always = [rules.ban(unknown)] if unknown else []
        self._bad_words = functools.cache(lambda text_bytes: BadWords(text_bytes, vocab_size))
        self._compiled = weakref.WeakKeyDictionary[Request, Controls]()

    def compile(self, requests: Iterable[Request]) -> Iterator[Controls]:
        """Each request is compiled once, and so are the params that several share."""
        by_params: dict[tuple[int, Framing], Controls] = {}
        for request in requests:
            if request not in self._compiled:
                if (key := (id(request.params), request.framing)) not in by_params:
                    by_params[key] = self._built_in(request.params, request.framing)
                controls = self._with_processors(by_params[key], request.params)
                self._compiled[request] = self._with_healing(controls, request)
            yield self._compiled[request]

    def _with_healing(self, controls: Controls, request: Request) -> Controls:
        if not request.healed_ids:
            return controls
        spellings = None
        if controls.spellings:
            ways = (self.healer.spellings(request, choice) for choice in choices_of(request.params) or ())
            spellings = Spellings(itertools.chain.from_iterable(ways), self._eos_ids)
        return dataclasses.replace(controls, rules=[*controls.rules, self.healer.hold], spellings=spellings)

    def _with_processors(self, controls: Controls, params: SamplingParams) -> Controls:
        processors = [*self._plugins.for_request(params), *(params.logits_processors or ())]
        if not processors:
            return controls
        return dataclasses.replace(
            controls, processors=list(map(guarded, processors)), can_raise_logits=True, can_ban_all=True
        )

    def _built_in(self, params: SamplingParams, framing: Framing) -> Controls:
        grammar = None
        if (constraint := constraint_of(params)) or framing.grammar:
            grammar = self.grammars.compile(constraint, _grammar_field(params), framing.grammar)
        text_bytes = self._tokenizer.visible_bytes if params.skip_special_tokens else self._tokenizer.token_bytes
        own = list(self._rules(params, has_grammar=grammar is not None))
        if framing.budget:
            own.append(rules.end_thinking(self._vocab_size))
        if params.bad_words:
            own.append(self._bad_words(text_bytes).rule(params.bad_words))
        choices = choices_of(params) if params.use_beam_search else None
        keeps_spaces = params.spaces_between_special_tokens or params.skip_special_tokens
        return Controls(
            rules=[*self._always, *own],
            processors=(),
            grammar=grammar,
            text_bytes=text_bytes,
            token_bytes=self._tokenizer.token_bytes,
            unspaced_ids=frozenset() if keeps_spaces else self._tokenizer.spaced_ids,
            special_stops=self._special_stops(params),
            spell=self._tokenizer.spell,
            spell_bytes=self._tokenizer.spell_bytes,
            spellings=Spellings(map(self._tokenizer.spell, choices), self._eos_ids) if choices else None,
            can_raise_logits=_can_raise_logits(params),
            can_ban_all=bool(masks_in(params, framing)),
        )

    def _special_stops(self, params: SamplingParams) -> SpecialStops | None:
        stops = [stop for stop in params.stop or () if any(special in stop for special in self._special_ids)]
        return SpecialStops(stops) if stops and params.skip_special_tokens else None

    def _rules(self, params: SamplingParams, has_grammar: bool) -> Iterator[Rule]:
        if has_grammar:
            yield rules.follow_grammar
        if params.allowed_token_ids:
            yield rules.allow_only(params.allowed_token_ids, self._vocab_size)
        if special := [self._special_ids[word] for word in params.bad_words or () if word in self._special_ids]:
            yield rules.ban(special)  # The text, in which other bad words are looked for, may not show these.
        if params.logit_bias:
            yield rules.add_bias(params.logit_bias)
        if params.repetition_penalty != 1:
            yield rules.penalize_repetition(params.repetition_penalty)
        if params.frequency_penalty or params.presence_penalty:
            yield rules.penalize_output(params.frequency_penalty, params.presence_penalty)
        if params.no_repeat_ngram_size:
            yield rules.ban_repeated_ngrams(params.no_repeat_ngram_size)
        if params.min_tokens:
            yield rules.delay_stop({*self._eos_ids, *(params.stop_token_ids or ())}, params.min_tokens)
        if has_grammar and params.ignore_eos:  # Nothing can follow EOS in a grammar, so it is put off instead.
            yield rules.delay_stop(self._eos_ids)


def _can_raise_logits(params: SamplingParams) -> bool:
    return (
        any(bias > 0 for bias in (params.logit_bias or {}).values())
        or params.repetition_penalty < 1
        or min(params.presence_penalty, params.frequency_penalty) < 0
    )
