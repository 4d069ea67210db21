"""Admission: every check that needs the model, made once, before the core sees anything."""

import dataclasses
import itertools
import random
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from oddsmith.base import checks as check
from oddsmith.base.options import freeze
from oddsmith.decoding.compiler import ControlCompiler, masks_in
from oddsmith.decoding.continuation import Continuation, Controls
from oddsmith.decoding.framing import UNFRAMED, Framing, framing_of
from oddsmith.decoding.pooling import Pooling
from oddsmith.decoding.report import Report, ScoringParams
from oddsmith.decoding.request import Request
from oddsmith.engine.resolve import EngineConfig
from oddsmith.errors import InvalidRequestError
from oddsmith.frontend.adapters import AdapterStore, Chosen
from oddsmith.frontend.chat import ChatPrompt, turn_in
from oddsmith.frontend.prompts import PromptReader
from oddsmith.sampling_params import RequestOutputKind, SamplingParams, constraint_of, for_chat
from oddsmith.text.tokenizer import Tokenizer

_FIELDS_OF_IDS = ("logit_bias", "allowed_token_ids", "forced_token_ids", "stop_token_ids", "logprob_token_ids")


class Ask(NamedTuple):
    """A request as a caller gives it, with nothing checked."""

    prompt: object
    params: object
    priority: object = 0
    lora_request: object = None
    pooling: Pooling | None = None


def under_adapter(asks: Iterable[Ask], lora_request: object) -> list[Ask]:
    return [ask._replace(lora_request=lora_request) for ask in asks]


def scoring_asks(asks: Iterable[Ask], cache_salt: str | None, priority: int | None) -> list[Ask]:
    """Gives a caller's salt and priority to asks whose prompts are token ids."""
    return [Ask({"prompt_token_ids": ask.prompt, "cache_salt": cache_salt}, ask.params, priority or 0) for ask in asks]


class _Settings(NamedTuple):
    """What follows from the params alone. The prompts of one call share it."""

    params: SamplingParams
    stop_tokens: dict[int, int | None]
    stops_with_grammar: dict[int, int | None]
    """For a reply whose framing brings a grammar, which must be able to end."""
    report: Report | None
    prompt_report: Report | None


class Frontend:
    def __init__(self, config: EngineConfig, tokenizer: Tokenizer, compiler: ControlCompiler) -> None:
        self._config, self._args, self._compiler = config, config.args, compiler
        self._tokenizer = tokenizer
        self._prompts = PromptReader(tokenizer, config.vocab_size, config.context_length)
        self.adapters = AdapterStore(config)
        self._ids = itertools.count()
        # The system's source has no state for forked workers to share.
        self._seeds = secrets.SystemRandom() if self._args.seed is None else random.Random(self._args.seed % 2**64)

    def new_caller(self) -> int:
        return next(self._ids)

    def admit(
        self,
        asks: Sequence[Ask],
        tokenization_kwargs: Mapping[str, object] | None = None,
        output_kind: RequestOutputKind | None = None,
        caller: int | None = None,
    ) -> list[Request]:
        """For requests whose results will be held together. `output_kind` replaces that of their params.

        Each call is a caller of its own to the scheduler, unless it names one.
        """
        caller = self.new_caller() if caller is None else caller
        tokenization = check.mapping("tokenization_kwargs", tokenization_kwargs or {})
        settings: dict[tuple[int, bool], _Settings] = {}
        adapters: dict[int, Chosen | None] = {}
        requests, result_bytes = [], 0
        for index, ask in enumerate(asks):
            with _about_prompt(index, len(asks)):
                is_chat = isinstance(ask.prompt, ChatPrompt)
                if (key := (id(ask.params), is_chat)) not in settings:
                    settings[key] = self._settings(ask.params, is_chat, output_kind)
                if (named := id(ask.lora_request)) not in adapters:
                    adapters[named] = self.adapters.choose(ask.lora_request)
                requests.append(request := self._request(ask, settings[key], adapters[named], tokenization, caller))
                self._check_result_size(request.result_bytes)
                self._check_beams(request)
            result_bytes += request.result_bytes
            self._check_result_size(result_bytes)

        controls = self._compiler.compile(requests)
        for index, request in enumerate(requests):
            with _about_prompt(index, len(asks)):
                self._check_first_token(request, next(controls))
        return requests

    def _settings(self, given: object, is_chat: bool, output_kind: RequestOutputKind | None) -> _Settings:
        if not isinstance(given, SamplingParams):
            check.refuse("sampling_params", given, "a SamplingParams")
        params = dataclasses.replace(given, output_kind=output_kind or given.output_kind)
        params = freeze(for_chat(params) if is_chat else params)
        for name in _FIELDS_OF_IDS:
            check.token_ids(name, list(getattr(params, name) or ()), self._config.vocab_size)
        stops = self._stop_tokens(params, bool(constraint_of(params))), self._stop_tokens(params, has_grammar=True)
        return _Settings(params, *stops, *self._reports(params))

    def _stop_tokens(self, params: SamplingParams, has_grammar: bool) -> dict[int, int | None]:
        stop_tokens: dict[int, int | None] = {token: token for token in params.stop_token_ids or ()}
        if has_grammar or not params.ignore_eos:
            stop_tokens |= {token: token for token in self._config.eos_ids}
            stop_tokens |= dict.fromkeys(self._config.eos_ids[:1])  # The main EOS is no `stop_reason`.
        return stop_tokens

    def _reports(self, params: SamplingParams) -> tuple[Report | None, Report | None]:
        """For generated tokens, and for the prompt's."""
        stage, kind = (params.logprobs_mode or self._args.logprobs_mode).split("_")
        ids = tuple(params.logprob_token_ids or ())
        plain = Report(token_ids=ids, as_logits=kind == "logits", entropy=params.entropy)
        count = params.logprobs
        wants_only_entropy = params.entropy and count is None and params.prompt_logprobs is None
        if ids or wants_only_entropy:
            count = 0
        generated = dataclasses.replace(plain, processed=stage == "processed")
        mass_mask = params.mass_mask if isinstance(params, ScoringParams) else b""
        given = dataclasses.replace(plain, temperature=params.prompt_logprob_temperature, mass_mask=mass_mask)
        return self._sized(generated, "logprobs", count), self._sized(given, "prompt_logprobs", params.prompt_logprobs)

    def _sized(self, report: Report, name: str, count: int | None) -> Report | None:
        if count is None:
            return None
        vocab_size = self._config.vocab_size
        check.logprob_limit(name, count, self._args.max_logprobs, vocab_size)
        if count == -1:  # The whole vocabulary has any ids that were asked for.
            return dataclasses.replace(report, token_ids=(), full_width=vocab_size)
        return report if report.token_ids else dataclasses.replace(report, top=min(count, vocab_size))

    def _request(
        self, ask: Ask, settings: _Settings, chosen: Chosen | None, tokenization: Mapping[str, object], caller: int
    ) -> Request:
        params = settings.params
        tokenization = {"truncate_prompt_tokens": params.truncate_prompt_tokens, **tokenization}
        text, ids, salt = self._prompts.read(ask.prompt, tokenization, generates=params.max_tokens != 0)
        framing = self._framing(ask.prompt, ids, params)
        stop_tokens = settings.stops_with_grammar if framing.grammar else settings.stop_tokens
        ids, healed = self._compiler.healer.back_up(ids, stop_tokens) if params.token_healing else (ids, [])
        room = self._config.context_length - len(ids)
        max_tokens = room if params.max_tokens is None else min(room, int(params.max_tokens))
        if shortage := self._config.cache_shortage(len(ids), max_tokens):
            # A sample fails only if it gets that far. Beams are ranked by where they might end.
            max_tokens = self._config.max_model_len - len(ids)
            if max_tokens < 1 or params.use_beam_search:
                raise InvalidRequestError(shortage, "prompt" if max_tokens < 1 else "max_tokens")
        return Request(
            id=next(self._ids),
            caller=caller,
            prompt=text,
            prompt_ids=tuple(ids),
            healed_ids=tuple(healed),
            cache_salt=salt,
            params=params,
            seed=self._seeds.getrandbits(53) if params.seed is None else params.seed,  # Survives JSON's floats.
            priority=check.priority(ask.priority),
            max_tokens=max_tokens,
            cache_shortage=shortage,
            stop_tokens=stop_tokens,
            report=settings.report,
            prompt_report=settings.prompt_report,
            adapter=chosen.adapter if chosen else None,
            lora_request=chosen.lora_request if chosen else None,
            mask_width=self._mask_width(params),
            pooling=ask.pooling,
            framing=framing,
        )

    def _mask_width(self, params: SamplingParams) -> int:
        if not self._args.return_sampling_mask or params.use_beam_search:
            return 0
        if params.temperature == 0:
            return 1
        limits = self._config.vocab_size, params.top_k, len(params.allowed_token_ids or ())
        return min(limit for limit in limits if limit > 0)

    def _framing(self, prompt: object, ids: list[int], params: SamplingParams) -> Framing:
        """A plain prompt is taken for a conversation only if it has a budget for thinking."""
        if isinstance(prompt, ChatPrompt):
            return framing_of(prompt.turn, params, self._tokenizer)
        if params.thinking_token_budget is None:
            return UNFRAMED
        return framing_of(turn_in(self._tokenizer, ids), params, self._tokenizer)

    def _check_result_size(self, size: int) -> None:
        if size > self._args.max_result_bytes:
            masks = " Set top_k, to bound the sampling masks." if self._args.return_sampling_mask else ""
            raise InvalidRequestError(
                f"The result could take {check.in_bytes(size)} or more, over the limit of "
                f"{check.in_bytes(self._args.max_result_bytes)}. Ask for fewer prompts, samples, tokens or logprobs "
                f"at a time, or raise the engine's max_result_bytes.{masks}",
                "max_result_bytes",
            )

    def _check_beams(self, request: Request) -> None:
        if not request.params.use_beam_search:
            return
        name, width = "best_of" if request.params.best_of else "n", request.width
        if width > self._args.max_beam_width:
            raise InvalidRequestError(
                f"The beam width ({name}) may be at most {self._args.max_beam_width}, got {width}. "
                "Raise the engine's max_beam_width.",
                name,
            )
        # At best, the beams share all but their last blocks and their states.
        footprint, length = self._config.footprint, len(request.prompt_ids) + request.max_tokens - 1
        needed = footprint.pages_for(length) + (width - 1) * footprint.pages_for(1)
        if needed > self._config.num_blocks:
            raise InvalidRequestError(
                f"A beam search of width {width} needs at least {needed} cache blocks, and there are "
                f"{self._config.num_blocks}. Lower {name} or max_tokens, or raise kv_cache_memory_bytes.",
                name,
            )

    def _check_first_token(self, request: Request, controls: Controls) -> None:
        masks = masks_in(request.params, request.framing)
        if (
            masks
            and request.max_tokens
            and not Continuation(request, controls).edits().leave_a_token(self._config.vocab_size)
        ):
            raise InvalidRequestError(f"No first token is allowed by {' and '.join(masks)}. Loosen one.", masks[0])


@contextmanager
def _about_prompt(index: int, count: int) -> Iterator[None]:
    """Among several prompts, an error says which it is about."""
    try:
        yield
    except InvalidRequestError as error:
        if count > 1:
            error.args = (f"Prompt {index}: {error}",)
        raise
