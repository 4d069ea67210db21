"""The engine as a model of lm-evaluation-harness. Importing this registers it there as "oddsmith"."""

import logging
import random
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import lm_eval.models  # noqa: F401  (The harness lists its own models only while its registry is empty.)
from lm_eval import utils
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text, truncate_tokens

from oddsmith.base import checks as check
from oddsmith.base.json_data import JsonObject
from oddsmith.base.options import declared
from oddsmith.config import check_option_names
from oddsmith.engine.resolve import EngineConfig
from oddsmith.errors import GenerationError, InvalidRequestError
from oddsmith.frontend.chat import chat_prompt
from oddsmith.llm import LLM
from oddsmith.sampling_params import SamplingParams

_Pair = tuple[object, list[int], list[int]]
_Item = TypeVar("_Item")
_REQUESTS_AT_ONCE = 4096
_log = logging.getLogger("oddsmith")


def _in_parts(items: Sequence[_Item]) -> Iterator[Sequence[_Item]]:
    return (items[start : start + _REQUESTS_AT_ONCE] for start in range(0, len(items), _REQUESTS_AT_ONCE))


class _ConfiguredLLM(LLM):
    @property
    def config(self) -> EngineConfig:
        return self._engine.config


class _Generation(NamedTuple):
    prompt: list[int]
    params: SamplingParams
    until: list[str]


class OddsmithLM(TemplateLM):  # type: ignore[misc]
    """Takes the arguments of the harness's vLLM model, and the keywords of `EngineArgs`."""

    def __init__(
        self,
        pretrained: str | None = None,
        max_length: int | None = None,
        max_gen_toks: int = 256,
        add_bos_token: bool | None = None,
        batch_size: int | str | None = None,
        max_batch_size: int | None = None,
        device: str | None = None,
        *,
        prefix_token_id: int | None = None,
        enable_thinking: bool | None = None,
        think_end_token: str | None = None,
        chat_template_args: JsonObject | None = None,
        truncation_side: str = "left",
        lora_local_path: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        if not pretrained:
            raise InvalidRequestError("Name the model: --model_args pretrained=MODEL", "pretrained")
        check_option_names("model_args", options)
        self._truncation_side = check.one_of("truncation_side", truncation_side, ("left", "middle", "right"))
        self._think_end = None if think_end_token is None else check.text("think_end_token", think_end_token)
        self._template_args = dict(check.mapping("chat_template_args", chat_template_args or {}))
        if enable_thinking is not None:
            self._template_args["enable_thinking"] = check.boolean("enable_thinking", enable_thinking)
        if enable_thinking and not think_end_token:
            check.refuse("think_end_token", think_end_token, "the text that ends the reasoning, such as </think>")
        self._thinks = bool(enable_thinking)
        if str(batch_size or 1) not in ("1", "auto") or max_batch_size:
            _log.warning("batch_size has no effect: the engine batches by max_num_seqs and max_num_batched_tokens.")
        # As with the harness's vLLM model, a task's settings are not mixed with the model's unasked.
        options = {"generation_config": "vllm", "lora": lora_local_path, **options}
        self._llm = _ConfiguredLLM(pretrained, device=device, **options)
        self._config, self.tokenizer = self._llm.config, self._llm.get_tokenizer()
        self._name, self._prefix = str(pretrained), self.tokenizer.start_token_id
        if prefix_token_id is not None:
            self._prefix = check.integer("prefix_token_id", prefix_token_id, 0, self._config.vocab_size - 1)
        # The harness does not count the last token, which is scored but is not an input. The engine does.
        longest = self._config.context_length - 1
        self.max_length = longest if max_length is None else min(longest, check.integer("max_length", max_length, 1))
        self._max_gen_toks, self._add_bos_token = max_gen_toks, add_bos_token

    @property
    def eot_token_id(self) -> int | None:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int | None:
        return self._prefix

    @property
    def tokenizer_name(self) -> str:
        return self._name.replace("/", "__")

    def get_model_info(self) -> JsonObject:
        """The harness adds this to its results. Its Transformers model has the same keys for a revision."""
        files = self._config.model.checkpoint.files
        return {
            "model_name": files.name,
            "model_revision": self._config.args.revision or "main",
            "model_sha": files.commit or files.stamp(),
            "model_dtype": self._config.backend.dtype,
        }

    def apply_chat_template(self, chat_history: list[JsonObject], add_generation_prompt: bool = True) -> str:
        return chat_prompt(
            self.tokenizer,
            chat_history,
            self._template_args,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
        ).text

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: object) -> list[int]:
        if add_special_tokens is None:
            start = "" if self._prefix is None else self.tokenizer.decode(self._prefix)
            add_special_tokens = self._add_bos_token is not False and not (start and string.startswith(start))
        return self.tokenizer.encode(string, add_special_tokens)

    def loglikelihood(self, requests: list[Instance], disable_tqdm: bool = False) -> list[tuple[float, bool]]:
        if self._thinks:
            check.refuse("enable_thinking", True, "False for a task that scores text, which leaves no room to think")
        return list(super().loglikelihood(requests, disable_tqdm))

    def _loglikelihood_tokens(self, requests: Sequence[_Pair], disable_tqdm: bool = False) -> list[tuple[float, bool]]:
        results = []
        for part in _in_parts(requests):
            pairs = [self._fitted(context, continuation) for _, context, continuation in part]
            for (key, _, _), score in zip(part, self._llm.loglikelihood(pairs, use_tqdm=not disable_tqdm), strict=True):
                results.append((score.logprob, score.is_greedy))
                if key is not None:
                    self.cache_hook.add_partial("loglikelihood", key, results[-1])
        return results

    def _fitted(self, context: list[int], continuation: list[int]) -> tuple[list[int], list[int]]:
        room = max(1, self.max_length + 1 - len(continuation))
        if len(context) > room:
            _log.warning("A context loses its first %d tokens, to fit max_length.", len(context) - room)
        return context[-room:], continuation

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        owners, windows = [], []
        for index, request in enumerate(requests):
            tokens = self.tok_encode(request.args[0])
            for window in utils.get_rolling_token_windows(tokens, self.prefix_token_id, self.max_length, 1):
                owners.append(index)
                context, continuation = utils.make_disjoint_window(window)
                windows.append((None, context, continuation))
        totals = [0.0] * len(requests)
        for index, (logprob, _) in zip(owners, self._loglikelihood_tokens(windows, disable_tqdm), strict=True):
            totals[index] += logprob
        for request, total in zip(requests, totals, strict=True):
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, total)
        return totals

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        texts = []
        for part in _in_parts(requests):
            prompts, params, untils = zip(*(self._generation(*request.args) for request in part), strict=True)
            outputs = self._llm.generate(prompts, params, use_tqdm=not disable_tqdm)
            for request, output, until in zip(part, outputs, untils, strict=True):
                if output.error:
                    raise GenerationError(output.error)
                text = output.outputs[0].text
                texts.append(postprocess_generated_text(text, until, self._think_end) if self._think_end else text)
                self.cache_hook.add_partial("generate_until", request.args, texts[-1])
        return texts

    def _generation(self, context: str, given: JsonObject) -> _Generation:
        defaults = self._config.sampling_defaults
        fields = defaults | _sampling_fields(given, defaults.get("max_tokens", self._max_gen_toks))
        until = fields["stop"]
        if self._think_end:  # Stop strings apply to the answer alone, and the end of the reasoning must be seen.
            fields = {"skip_special_tokens": False, **fields, "stop": []}
        if fields.get("temperature") != 0 and self._config.args.seed is None:
            fields.setdefault("seed", random.getrandbits(53))  # The harness's --seed has seeded this generator.
        room = self.max_length - check.integer("max_gen_toks", fields["max_tokens"], 1, self.max_length - 1)
        prompt = self.tok_encode(context)
        if len(prompt) > room:
            _log.warning("A context loses %d tokens, to fit max_length.", len(prompt) - room)
            prompt = truncate_tokens(prompt, room, self._truncation_side)
        return _Generation(prompt, SamplingParams(**fields), until)


def _sampling_fields(gen_kwargs: JsonObject, max_tokens: int) -> JsonObject:
    """A task's settings, which may have Transformers' names, as keywords of `SamplingParams`."""
    fields = dict(normalize_gen_kwargs(gen_kwargs, max_tokens))
    if not fields.pop("do_sample"):
        fields["temperature"] = 0.0
    if (width := fields.pop("num_beams", 1)) > 1:
        fields |= {"use_beam_search": True, "best_of": width}
    if fields.get("early_stopping") == "never":  # What False means here.
        fields["early_stopping"] = False
    if "min_new_tokens" in fields:
        fields["min_tokens"] = fields.pop("min_new_tokens")
    fields |= {"stop": list(filter(None, fields.pop("until"))), "max_tokens": fields.pop("max_gen_toks")}
    for name in fields:
        check.one_of("gen_kwargs", name, declared(SamplingParams))
    return fields


register_model("oddsmith")(OddsmithLM)
