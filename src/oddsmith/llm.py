"""The offline front door, with vLLM's signatures."""

import functools
import numbers
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import Any, cast

from tqdm import tqdm

from oddsmith.analysis.classification import Classification
from oddsmith.analysis.passages import Passage
from oddsmith.analysis.scoring import Scorer
from oddsmith.analysis.surprisal import SurprisalOptions, SurprisalScorer
from oddsmith.base import checks as check
from oddsmith.checkpoints.given_tensors import WeightSource
from oddsmith.config import EngineArgs, NameOrPath
from oddsmith.errors import InvalidRequestError
from oddsmith.frontend.chat import WITHOUT_THINKING, ChatOptions, ReplyOptions, awaiting_reply, chat_prompt
from oddsmith.frontend.embedding import as_embedding, embedding_asks
from oddsmith.frontend.frontend import Ask, under_adapter
from oddsmith.frontend.local import LocalEngine
from oddsmith.frontend.prompts import Prompt
from oddsmith.llm_engine import AttachedLLMEngine, LLMEngine
from oddsmith.lora.request import LoRARequest
from oddsmith.outputs import (
    BeamSearchOutput,
    BeamSearchSequence,
    ClassificationOutput,
    EmbeddingRequestOutput,
    LoglikelihoodOutput,
    PerplexityOutput,
    RequestOutput,
    Results,
    Surprisal,
)
from oddsmith.pooling_params import PoolingParams
from oddsmith.sampling_params import BeamSearchParams, SamplingParams, as_sampling_params
from oddsmith.text.chat import read_template
from oddsmith.text.replies.parser import add_messages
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
        self._surprisal = SurprisalScorer(self._engine.config, self._engine.tokenizer)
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
        *,
        tool_choice: str | Mapping[str, object] | None = None,
        parallel_tool_calls: bool = True,
        reasoning_effort: str | None = None,
    ) -> list[RequestOutput]:
        """Replies to one conversation, or to each of several. Each sample has its reply as a `message` too."""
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
        reply: ReplyOptions = {
            "tool_choice": tool_choice,
            "parallel_tool_calls": parallel_tool_calls,
            "reasoning_effort": reasoning_effort,
        }
        tokenizer = self.get_tokenizer()
        prompts = [chat_prompt(tokenizer, chat, chat_template_kwargs, reply, **options) for chat in conversations]
        asks = self._asks(prompts, sampling_params, priority, lora_request)
        outputs = self._run(asks, use_tqdm, tokenization_kwargs)
        for output, prompt, ask in zip(outputs, prompts, asks, strict=True):
            add_messages(output, prompt.turn, tokenizer, cast(SamplingParams, ask.params))
        return outputs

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
        prompt_ids = output.prompt_token_ids + (output.healed_token_ids or [])
        start = self.get_tokenizer().decode(prompt_ids, params.skip_special_tokens)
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
        temperature: float = 1.0,
        use_tqdm: Progress = True,
        lora_request: Adapters = None,
    ) -> list[LoglikelihoodOutput]:
        """Scores each (context, continuation). A context that several share is computed once."""
        passages = [self._scorer.pair(*_as_pair(request)) for request in requests]
        outputs = self._score([passage.asks(temperature=temperature) for passage in passages], use_tqdm, lora_request)
        return Results(passage.read(outputs) for passage in passages)

    def perplexity(
        self,
        texts: Prompt | Sequence[Message] | Iterable[Prompt | Sequence[Message]],
        *,
        stride: int | None = None,
        temperature: float = 1.0,
        turns: str | Sequence[int] | None = None,
        chat_template_kwargs: Mapping[str, object] | None = None,
        use_tqdm: Progress = True,
        lora_request: Adapters = None,
    ) -> list[PerplexityOutput]:
        """Scores every token of each text, or the assistant's `turns` of each conversation.

        Past the context length, a window moves along a text `stride` tokens at a time.
        """
        render = functools.partial(chat_prompt, self.get_tokenizer(), variables=chat_template_kwargs)

        def as_passage(text: object) -> Passage:
            if _is_chat(text):
                check.require(stride is None, "stride", "stride applies to texts, not to conversations.")
                return self._scorer.conversation(render, check.items("messages", text), turns)
            _only_for_chats(turns=turns, chat_template_kwargs=chat_template_kwargs)
            return self._scorer.text(text, stride)

        passages = list(map(as_passage, _as_prompts_or_chats(texts)))
        outputs = self._score([passage.asks(temperature=temperature) for passage in passages], use_tqdm, lora_request)
        return Results(passage.read_perplexity(outputs) for passage in passages)

    def surprisal(
        self,
        texts: str | Iterable[str | Sequence[str]],
        unit: str = "word",
        *,
        boundary_correction: bool = True,
        separator: str = " ",
        stride: int | None = None,
        use_tqdm: Progress = True,
        lora_request: Adapters = None,
    ) -> list[list[Surprisal]]:
        """A record for each word or token of each text. A text that is a list has one for each of its regions."""
        settings = SurprisalOptions(unit, boundary_correction, separator, stride)
        scored = [self._surprisal.text(text, settings) for text in _as_prompts(texts)]
        outputs = self._score([units.asks() for units in scored], use_tqdm, lora_request)
        return [units.read(outputs) for units in scored]

    def embed(
        self,
        prompts: Prompt | Iterable[Prompt],
        *,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        use_tqdm: Progress = True,
        lora_request: Adapters = None,
        tokenization_kwargs: Mapping[str, object] | None = None,
    ) -> list[EmbeddingRequestOutput]:
        """Pools each prompt's final hidden states. By default it takes the last token's, scaled to length 1."""
        listed, config = _as_prompts(prompts), self._engine.config
        if isinstance(pooling_params, PoolingParams | None):
            asks = embedding_asks(config, listed, pooling_params)
        else:
            own = zip(listed, _one_each("pooling_params", pooling_params, len(listed)), strict=True)
            asks = [ask for prompt, params in own for ask in embedding_asks(config, [prompt], params)]
        adapters = zip(asks, _adapter_each(lora_request, len(asks)), strict=True)
        asks = [ask._replace(lora_request=adapter) for ask, adapter in adapters]
        return Results(map(as_embedding, self._run(asks, use_tqdm, tokenization_kwargs)))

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
        contexts = [self._as_context(prompt, chat_template_kwargs) for prompt in _as_prompts_or_chats(prompts)]
        classifications = [Classification(self._scorer, context, labels) for context in contexts]
        outputs = self._score([classification.asks() for classification in classifications], use_tqdm, lora_request)
        return Results(classification.read(outputs) for classification in classifications)

    def _as_context(self, prompt: object, variables: Mapping[str, object] | None) -> object:
        if not _is_chat(prompt):
            _only_for_chats(chat_template_kwargs=variables)
            return prompt
        messages = check.items("messages", prompt)
        return chat_prompt(self.get_tokenizer(), messages, variables, WITHOUT_THINKING, **awaiting_reply(messages))

    def _score(self, asks: list[list[Ask]], use_tqdm: Progress, lora_request: object) -> Iterator[RequestOutput]:
        """`asks` has a list for each prompt."""
        each = zip(asks, _adapter_each(lora_request, len(asks)), strict=True)
        return iter(self._run([ask for own, adapter in each for ask in under_adapter(own, adapter)], use_tqdm))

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


def _only_for_chats(**options: object) -> None:
    for name, value in options.items():
        check.require(value is None, name, f"{name} applies to conversations, not to texts.")


def _as_prompts(prompts: object) -> list[object]:
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]
    listed = list(prompts)
    # The items of a tensor are tensors too, with no dimension.
    first = listed[0] if listed else None
    is_id = isinstance(first, numbers.Number) or (getattr(first, "ndim", None) == 0 and not isinstance(first, str))
    return [listed] if is_id else listed


def _as_prompts_or_chats(prompts: object) -> list[object]:
    listed = _as_prompts(prompts)
    return [listed] if _is_chat(listed) else listed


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
