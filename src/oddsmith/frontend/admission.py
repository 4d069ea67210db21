"""The one gate for requests: every check that needs the model, made before the engine sees anything."""

import random
import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from oddsmith.base import checks as check
from oddsmith.decoding.continuation import Continuation, RequestSpec, Rule
from oddsmith.decoding.grammar import GrammarCompiler
from oddsmith.decoding.processors import Plugins, processor_rule
from oddsmith.decoding.report import Report
from oddsmith.decoding.rules import RuleBook, apply_rules, can_raise_logits
from oddsmith.engine.setup import Setup
from oddsmith.errors import InvalidRequestError
from oddsmith.frontend.prompts import PromptReader
from oddsmith.sampling_params import SamplingParams, StructuredOutputsParams

_MASKS = (
    "allowed_token_ids",
    "bad_words",
    "structured_outputs",
    "guided_decoding",
    "min_tokens",
    "no_repeat_ngram_size",
)


class Admission:
    def __init__(self, setup: Setup) -> None:
        self._setup, self._args = setup, setup.args
        self._vocab_size = size = setup.model.vocab_size
        self._prompts = PromptReader(setup.tokenizer, size, setup.max_model_len)
        self._rule_book = RuleBook(setup.vocabulary, setup.tokenizer, size, setup.eos_ids)
        self._grammars = GrammarCompiler(setup.tokenizer, size, setup.eos_ids, self._args.max_grammar_bytes)
        self._plugins = Plugins(self._args.logits_processors or ())
        # The system's source has no state for forked workers to share.
        self._seeds = secrets.SystemRandom() if self._args.seed is None else random.Random(self._args.seed % 2**64)

    def admit(
        self, prompt: object, params: object, tokenization_kwargs: Mapping[str, Any] | None = None
    ) -> RequestSpec:
        if not isinstance(params, SamplingParams):
            check.refuse("sampling_params", params, "a SamplingParams")
        setup, params = self._setup, params.clone()
        for name in ("logit_bias", "allowed_token_ids", "forced_token_ids", "stop_token_ids", "logprob_token_ids"):
            check.token_ids(name, list(getattr(params, name) or ()), self._vocab_size)
        report, prompt_report = self._reports(params)
        options = {"truncate_prompt_tokens": params.truncate_prompt_tokens}
        options |= check.mapping("tokenization_kwargs", tokenization_kwargs or {})
        text, ids, salt = self._prompts.read(prompt, options, generates=params.max_tokens != 0)
        room = setup.max_model_len - len(ids)

        constraint = params.structured_outputs or params.guided_decoding
        constraint_name = "guided_decoding" if params.guided_decoding else "structured_outputs"
        stop_tokens: dict[int, int | None] = {token: token for token in params.stop_token_ids or ()}
        if constraint or not params.ignore_eos:
            stop_tokens |= {token: token if i else None for i, token in enumerate(setup.eos_ids)}
        text_bytes = setup.tokenizer.visible_bytes if params.skip_special_tokens else setup.tokenizer.token_bytes
        rules = self._rule_book.rules(params, ids, text_bytes)
        processors = [*self._plugins.for_request(params), *(params.logits_processors or ())]
        masks = [name for name in _MASKS if getattr(params, name)]
        spec = RequestSpec(
            prompt=text,
            prompt_ids=ids,
            cache_salt=salt,
            params=params,
            seed=self._seeds.getrandbits(53) if params.seed is None else params.seed,  # Survives JSON's floats.
            max_tokens=room if params.max_tokens is None else min(room, int(params.max_tokens)),
            stop_tokens=stop_tokens,
            text_bytes=text_bytes,
            rules=[*rules, *map(processor_rule, processors)],
            grammar=self._grammars.compile(constraint, constraint_name) if constraint else None,
            can_raise_logits=bool(processors) or can_raise_logits(params),
            can_ban_all=bool(processors or masks),
            report=report,
            prompt_report=prompt_report,
        )
        self._check_result_size(spec.result_bytes)
        self._check_beams(spec)
        self._check_first_token(spec, rules, masks)
        return spec

    def warm_up(self) -> None:
        """Builds the grammars' token trie now. That holds the GIL for half a second, which would stall streams."""
        with suppress(InvalidRequestError):  # A request with a grammar will be told.
            self._grammars.compile(StructuredOutputsParams(regex="a"), "structured_outputs")

    def admit_all(
        self, requests: Sequence[tuple[object, object]], tokenization_kwargs: Mapping[str, Any] | None = None
    ) -> list[RequestSpec]:
        """Admits (prompt, params) pairs whose results will be held together."""
        specs, size = [], 0
        for index, (prompt, params) in enumerate(requests):
            try:
                specs.append(self.admit(prompt, params, tokenization_kwargs))
            except InvalidRequestError as error:
                if len(requests) > 1:
                    error.args = (f"Prompt {index}: {error}",)
                raise
            size += specs[-1].result_bytes
            self._check_result_size(size)
        return specs

    def _reports(self, params: SamplingParams) -> tuple[Report | None, Report | None]:
        """For generated tokens, and for the prompt's."""
        stage, kind = (params.logprobs_mode or self._args.logprobs_mode).split("_")
        limit, size = self._args.max_logprobs, self._vocab_size

        def report(name: str, count: int | None, **fields: Any) -> Report | None:
            if count is None:
                return None
            check.logprob_limit(name, count, limit, size)
            top, full_width = (0, size) if count == -1 else (min(count, size), 0)
            return Report(top, full_width=full_width, as_logits=kind == "logits", entropy=params.entropy, **fields)

        count, ids = params.logprobs, tuple(params.logprob_token_ids or ())
        if ids or (params.entropy and count is None and params.prompt_logprobs is None):
            count = 0
        generated = report("logprobs", count, token_ids=ids, processed=stage == "processed")
        return generated, report("prompt_logprobs", params.prompt_logprobs)

    def _check_result_size(self, size: int) -> None:
        if size > self._args.max_result_bytes:
            raise InvalidRequestError(
                f"The result could take {check.in_bytes(size)} or more, over the limit of "
                f"{check.in_bytes(self._args.max_result_bytes)}. Ask for fewer prompts, samples, tokens or logprobs "
                "at a time, or raise the engine's max_result_bytes.",
                "max_result_bytes",
            )

    def _check_beams(self, spec: RequestSpec) -> None:
        if not spec.params.use_beam_search:
            return
        name = "best_of" if spec.params.best_of else "n"
        if spec.width > self._args.max_beam_width:
            raise InvalidRequestError(
                f"The beam width ({name}) may be at most {self._args.max_beam_width}, got {spec.width}. "
                "Raise the engine's max_beam_width.",
                name,
            )
        # At best, the beams share all but their last blocks.
        needed = -(-(len(spec.prompt_ids) + spec.max_tokens - 1) // self._setup.ops.block_size) + spec.width - 1
        if needed > self._setup.num_blocks:
            raise InvalidRequestError(
                f"A beam search of width {spec.width} needs at least {needed} cache blocks, and there are "
                f"{self._setup.num_blocks}. Lower {name} or max_tokens, or raise kv_cache_memory_bytes.",
                name,
            )

    def _check_first_token(self, spec: RequestSpec, rules: list[Rule], masks: list[str]) -> None:
        if masks and spec.max_tokens:
            logits = np.zeros(self._vocab_size, np.float32)
            apply_rules(rules, logits, Continuation(spec))
            if logits.max() == -np.inf:
                raise InvalidRequestError(f"No first token is allowed by {' and '.join(masks)}. Loosen one.", masks[0])
