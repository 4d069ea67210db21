"""The engine as a model of lm-evaluation-harness. Importing this registers it there as "oddsmith"."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import lm_eval.models  # noqa: F401  (The harness lists its own models only while its registry is empty.)
from lm_eval import utils
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs

from oddsmith.base import checks as check
from oddsmith.base.json_data import JsonObject
from oddsmith.base.options import declared
from oddsmith.config import check_option_names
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


class OddsmithLM(TemplateLM):  # type: ignore[misc]
    """Takes the harness's model arguments, and the keywords of `EngineArgs`."""

    def __init__(
        self,
        pretrained: str | None = None,
        max_length: int | None = None,
        max_gen_toks: int = 256,
        add_bos_token: bool | None = None,
        batch_size: int | str | None = None,
        max_batch_size: int | None = None,
        device: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        if not pretrained:
            raise InvalidRequestError("Name the model: --model_args pretrained=MODEL", "pretrained")
        check_option_names("model_args", options)
        if str(batch_size or 1) not in ("1", "auto") or max_batch_size:
            _log.warning("batch_size has no effect: the engine batches by max_num_seqs and max_num_batched_tokens.")
        self._llm, self._name = LLM(pretrained, device=device, **options), str(pretrained)
        self.tokenizer = self._llm.get_tokenizer()
        # The harness does not count the last token, which is scored but is not an input. The engine does.
        longest = self._llm.llm_engine.max_model_len - 1
        self.max_length = longest if max_length is None else min(longest, check.integer("max_length", max_length, 1))
        self._max_gen_toks, self._add_bos_token = max_gen_toks, add_bos_token

    @property
    def eot_token_id(self) -> int | None:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int | None:
        return self.eot_token_id if self.tokenizer.bos_token_id is None else self.tokenizer.bos_token_id

    @property
    def tokenizer_name(self) -> str:
        return self._name.replace("/", "__")

    def apply_chat_template(self, chat_history: list[JsonObject], add_generation_prompt: bool = True) -> str:
        return chat_prompt(
            self.tokenizer,
            chat_history,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
        ).text

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: object) -> list[int]:
        if add_special_tokens is None:
            start = self.tokenizer.bos_token or self.tokenizer.eos_token
            add_special_tokens = self._add_bos_token is not False and not (start and string.startswith(start))
        return self.tokenizer.encode(string, add_special_tokens)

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
            prompts, params = zip(*(self._generation(*request.args) for request in part), strict=True)
            for request, output in zip(
                part, self._llm.generate(prompts, params, use_tqdm=not disable_tqdm), strict=True
            ):
                if output.error:
                    raise GenerationError(output.error)
                texts.append(output.outputs[0].text)
                self.cache_hook.add_partial("generate_until", request.args, texts[-1])
        return texts

    def _generation(self, context: str, given: JsonObject) -> tuple[list[int], SamplingParams]:
        fields = dict(normalize_gen_kwargs(given, self._max_gen_toks))
        fields.setdefault("temperature", 1.0 if fields["do_sample"] else 0.0)
        del fields["do_sample"]
        if (width := fields.pop("num_beams", 1)) > 1:
            fields |= {"use_beam_search": True, "best_of": width}
        fields |= {"stop": list(filter(None, fields.pop("until"))), "max_tokens": fields.pop("max_gen_toks")}
        for name in fields:
            check.one_of("gen_kwargs", name, declared(SamplingParams))
        room = self.max_length - check.integer("max_gen_toks", fields["max_tokens"], 1, self.max_length - 1)
        return self.tok_encode(context)[-room:], SamplingParams(**fields)


register_model("oddsmith")(OddsmithLM)
