"""The offline front door, with vLLM's signatures."""

import numbers
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import Any

from tqdm import tqdm

from oddsmith.analysis.classification import Classification
from oddsmith.analysis.passages import Passage
from oddsmith.analysis.scoring import Scorer
from oddsmith.base import checks as check
from oddsmith.checkpoints.given_tensors import WeightSource
from oddsmith.config import EngineArgs, NameOrPath
from oddsmith.errors import InvalidRequestError
from oddsmith.frontend.chat import ChatOptions, awaiting_reply, chat_prompt
from oddsmith.frontend.frontend import Ask, under_adapter
from oddsmith.frontend.local import LocalEngine
from oddsmith.frontend.prompts import Prompt
from oddsmith.llm_engine import AttachedLLMEngine, LLMEngine
from oddsmith.lora.request import LoRARequest
from oddsmith.outputs import (
    BeamSearchOutput,
    BeamSearchSequence,
    ClassificationOutput,
    LoglikelihoodOutput,
    PerplexityOutput,
    RequestOutput,
    Results,
)
from oddsmith.sampling_params import BeamSearchParams, SamplingParams, as_sampling_params
from oddsmith.text.chat import read_template
from oddsmith.text.tokenizer import Tokenizer

_MOST_BEAM_LOGPROBS = 20
Message = Mapping[str, object]
Adapters = LoRARequest | str | Sequence[LoRARequest | str | None] | None
"""One for all prompts, or one for each. A string is a name from `lora_modules`."""
Progress = bool | Callable[..., Any]
"""Whether to show a progress bar, or what to call in place of `tqdm`."""


class LLM:
    """A model in this process. Takes a Hugging Face id, a folder or a GGUF file, and `EngineArgs`' keywords."""

    def __init__(self, model: NameOrPath, **options: Any) -> None:
        self._engine = LocalEngine(EngineArgs(model, **options))
        self.llm_engine: LLMEngine = AttachedLLMEngine(self._engine)
        self._scorer = Scorer(self._engine.config, self._engine.tokenizer)
        self._lock = threading.Lock()

    @property
    def fingerprint(self) -> str:
        """Names the arithmetic, the weights and the options that decide results. The first use reads the files."""
        return self.llm_engine.fingerprint

    def get_tokenizer(self) -> Tokenizer:
        return self.llm_engine.get_tokenizer()

    def get_default_sampling_params(self) -> SamplingParams:
        return self.llm_engine.get_default_sampling_params()

    def reset_prefix_cache(self) -> bool:
        with self._lock:
            return self.llm_engine.reset_prefix_cache()

    @property
    def weight_version(self) -> int:
        """How many updates the weights have had."""
        return self.llm_engine.weight_version

    def update_weights(self, source: WeightSource) -> int:
        """Takes a folder, or (name, tensor) pairs under Transformers' names, and gives the new `weight_version`.

        Tensors that are left out stay as they are. If this raises, all do.
        """
        with self._lock:
            return self.llm_engine.update_weights(source)

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: Progress = True,
        lora_request: Adapters = None,
        priority: Sequence[int] | None = None,
        tokenization_kwargs: Mapping[str, object] | None = None,
        mm_processor_kwargs: None = None,
    ) -> list[RequestOutput]:
        """Continues each prompt. If any request is invalid, this raises before any is run."""
        check.absent(mm_processor_kwargs=mm_processor_kwargs)
        asks = self._asks(_as_prompts(prompts), sampling_params, priority, lora_request)
        return self._run(asks, use_tqdm, tokenization_kwargs)

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: Progress = True,
        lora_request: Adapters = None,
        priority: Sequence[int] | None = None,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, object]] | None = None,
        chat_template_kwargs: Mapping[str, object] | None = None,
        tokenization_kwargs: Mapping[str, object] | None = None,
        mm_processor_kwargs: None = None,
    ) -> list[RequestOutput]:
        """Replies to one conversation, or to each of several."""
        check.absent(mm_processor_kwargs=mm_processor_kwargs)
        conversations = check.items("messages", messages)
        if not conversations or isinstance(conversations[0], Mapping | str):
            conversations = [conversations]
        options: ChatOptions = {
            "chat_template": chat_template and read_template(chat_template),
            "content_format": chat_template_content_format,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "tools": tools,
        }
        prompts = [chat_prompt(self.get_tokenizer(), chat, chat_template_kwargs, **options) for chat in conversations]
        return self._run(self._asks(prompts, sampling_params, priority, lora_request), use_tqdm, tokenization_kwargs)

    def beam_search(
        self,
        prompts: Prompt | Iterable[Prompt],
        params: BeamSearchParams,
        lora_request: Adapters = None,
        use_tqdm: Progress = False,
        concurrency_limit: int | None = None,
        priority: Sequence[int] | None = None,
    ) -> list[BeamSearchOutput]:
        """`generate` with `use_beam_search=True`, in vLLM's result classes."""
        if not isinstance(params, BeamSearchParams):
            check.refuse("params", params, "a BeamSearchParams")
        listed, search, limit = _as_prompts(prompts), as_sampling_params(params), self._engine.config.args.max_logprobs
        search.logprobs = min(2 * search.n, _MOST_BEAM_LOGPROBS)
        if limit != -1:
            search.logprobs = min(search.logprobs, limit)
        at_once = None if concurrency_limit is None else check.integer("concurrency_limit", concurrency_limit, 1)
        outputs = self._run(self._asks(listed, search, priority, lora_request), use_tqdm, at_once=at_once)
        return Results(self._as_beams(prompt, output, params) for prompt, output in zip(listed, outputs, strict=True))

    def _as_beams(self, prompt: object, output: RequestOutput, params: BeamSearchParams) -> BeamSearchOutput:
        start = self.get_tokenizer().decode(output.prompt_token_ids, params.skip_special_tokens)
        sequences = [
            BeamSearchSequence(
                prompt,
                output.prompt_token_ids + beam.token_ids,
                beam.logprobs,
                beam.cumulative_logprob,
                start + beam.text,
                beam.finish_reason,
                beam.stop_reason,
                beam.score,
                beam.lora_request,
            )
            for beam in output.outputs
        ]
        return BeamSearchOutput(sequences)

    def loglikelihood(
        self,
        requests: Iterable[tuple[str | Sequence[int], str | Sequence[int]]],
        *,
        use_tqdm: Progress = True,
        lora_request: Adapters = None,
    ) -> list[LoglikelihoodOutput]:
        """Scores each (context, continuation). A context that several share is computed once."""
        passages = [self._scorer.pair(*_as_pair(request)) for request in requests]
        outputs = self._score(passages, use_tqdm, lora_request)
        return Results(passage.read(outputs) for passage in passages)

    def perplexity(
        self,
        texts: Prompt | Iterable[Prompt],
        *,
        stride: int | None = None,
        use_tqdm: Progress = True,
        lora_request: Adapters = None,
    ) -> list[PerplexityOutput]:
        """Scores every token of each text. Past the context length, a window moves on `stride` tokens at a time."""
        passages = [self._scorer.text(text, stride) for text in _as_prompts(texts)]
        outputs = self._score(passages, use_tqdm, lora_request)
        return Results(passage.read_perplexity(outputs) for passage in passages)

    def classify(
        self,
        prompts: str | Sequence[int] | Sequence[Message] | Iterable[str | Sequence[int] | Sequence[Message]],
        labels: Sequence[str] | Mapping[str, str | Sequence[str]],
        *,
        chat_template_kwargs: Mapping[str, object] | None = None,
        use_tqdm: Progress = True,
        lora_request: Adapters = None,
    ) -> list[ClassificationOutput]:
        """Weighs the labels as continuations of each text, or as replies to each conversation.

        In a mapping, each label has one or several spellings, whose probabilities add.
        """
        listed = _as_prompts(prompts)
        contexts = [self._as_context(one, chat_template_kwargs) for one in ([listed] if _is_chat(listed) else listed)]
        classifications = [Classification(self._scorer, context, labels) for context in contexts]
        outputs = self._score(classifications, use_tqdm, lora_request)
        return Results(classification.read(outputs) for classification in classifications)

    def _as_context(self, prompt: object, variables: Mapping[str, object] | None) -> object:
        if _is_chat(prompt):
            messages = check.items("messages", prompt)
            return chat_prompt(self.get_tokenizer(), messages, variables, **awaiting_reply(messages))
        if variables:
            check.refuse("chat_template_kwargs", variables, "left out unless the prompts are conversations")
        return prompt

    def _score(
        self, passages: Sequence[Passage | Classification], use_tqdm: Progress, lora_request: object
    ) -> Iterator[RequestOutput]:
        each = zip(passages, _adapter_each(lora_request, len(passages)), strict=True)
        return iter(self._run([ask for passage, own in each for ask in under_adapter(passage.asks(), own)], use_tqdm))

    def _asks(self, prompts: Sequence[object], params: object, priority: object, lora_request: object) -> list[Ask]:
        count = len(prompts)
        if isinstance(params, SamplingParams | None):
            params = [params or self.get_default_sampling_params()] * count
        priorities = _one_each("priority", [0] * count if priority is None else priority, count)
        adapters = _adapter_each(lora_request, count)
        return list(map(Ask, prompts, _one_each("sampling_params", params, count), priorities, adapters))

    def _run(
        self,
        asks: list[Ask],
        use_tqdm: Progress,
        tokenization_kwargs: Mapping[str, object] | None = None,
        at_once: int | None = None,
    ) -> list[RequestOutput]:
        requests, outputs = self._engine.admit_final(asks, tokenization_kwargs), {}
        with self._lock, _progress(use_tqdm, len(asks)) as count, closing(self._engine.run(requests, at_once)) as run:
            for index, output in run:
                outputs[index] = output
                count(output)
        return Results(outputs[index] for index in range(len(asks)))


def _as_pair(request: object) -> list[object]:
    parts = check.items("requests", request)
    return parts if len(parts) == 2 else check.refuse("requests", request, "(context, continuation) pairs")


def _is_chat(prompt: object) -> bool:
    return isinstance(prompt, Sequence) and bool(prompt) and isinstance(prompt[0], Mapping)


def _as_prompts(prompts: object) -> list[object]:
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]
    listed = list(prompts)
    return [listed] if listed and isinstance(listed[0], numbers.Number) else listed


def _adapter_each(given: object, count: int) -> list[object]:
    return _one_each("lora_request", given, count) if isinstance(given, list | tuple) else [given] * count


def _one_each(name: str, values: object, count: int) -> list[object]:
    listed = check.items(name, values)
    if len(listed) != count:
        raise InvalidRequestError(
            f"{name} must have one entry for each of the {count} prompts, got {len(listed)}.", name
        )
    return listed


@contextmanager
def _progress(use_tqdm: Progress, total: int) -> Iterator[Callable[[RequestOutput], None]]:
    if not use_tqdm:
        yield lambda output: None
        return
    tokens = 0

    def count(output: RequestOutput) -> None:
        nonlocal tokens
        tokens += sum(len(completion.token_ids) for completion in output.outputs)
        bar.set_postfix_str(f"{tokens} tokens out", refresh=False)
        bar.update()

    new_bar = use_tqdm if callable(use_tqdm) else tqdm
    with new_bar(total=total, desc="Prompts", unit="prompt", dynamic_ncols=True) as bar:
        yield count
