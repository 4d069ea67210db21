"""The offline front door, with vLLM's signatures."""

import itertools
import numbers
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

from oddsmith.analysis import scoring
from oddsmith.base import checks as check
from oddsmith.decoding.continuation import RequestSpec
from oddsmith.errors import InvalidRequestError
from oddsmith.frontend.prompts import CHAT_TOKENIZATION, Prompt, chat_prompt
from oddsmith.llm_engine import LLMEngine
from oddsmith.outputs import (
    BeamSearchOutput,
    BeamSearchSequence,
    LoglikelihoodOutput,
    PerplexityOutput,
    RequestOutput,
    Results,
)
from oddsmith.sampling_params import BeamSearchParams, RequestOutputKind, SamplingParams
from oddsmith.text.chat import read_template
from oddsmith.text.tokenizer import Tokenizer

Message = Mapping[str, Any]
Progress = bool | Callable[..., Any]
"""Whether to show a progress bar, or what to call in place of `tqdm`."""


class LLM:
    """A model in this process. Takes a Hugging Face id or a folder, and the keywords of `EngineArgs`."""

    def __init__(self, model: Any, **options: Any) -> None:
        self.llm_engine = LLMEngine(model, **options)
        self._request_ids = map(str, itertools.count())
        self._lock = threading.Lock()

    def get_tokenizer(self) -> Tokenizer:
        return self.llm_engine.get_tokenizer()

    def get_default_sampling_params(self) -> SamplingParams:
        return self.llm_engine.get_default_sampling_params()

    def reset_prefix_cache(self) -> bool:
        with self._lock:
            return self.llm_engine.reset_prefix_cache()

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: Progress = True,
        lora_request: None = None,
        priority: Sequence[int] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: None = None,
    ) -> list[RequestOutput]:
        """Continues each prompt. If any request is invalid, this raises before any is run."""
        check.absent(lora_request=lora_request, mm_processor_kwargs=mm_processor_kwargs)
        listed = _as_prompts(prompts)
        specs = self._admit(listed, self._params_for(listed, sampling_params), tokenization_kwargs)
        return self._run(specs, use_tqdm, priority)

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: Progress = True,
        lora_request: None = None,
        priority: Sequence[int] | None = None,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: None = None,
    ) -> list[RequestOutput]:
        """Replies to one conversation, or to each of several."""
        conversations = check.items("messages", messages)
        if not conversations or isinstance(conversations[0], Mapping | str):
            conversations = [conversations]
        options = {
            "chat_template": chat_template and read_template(chat_template),
            "content_format": chat_template_content_format,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "tools": tools,
        }
        prompts = [chat_prompt(self.get_tokenizer(), chat, chat_template_kwargs, **options) for chat in conversations]
        return self.generate(
            prompts,
            [params._for_chat() for params in self._params_for(prompts, sampling_params)],
            use_tqdm=use_tqdm,
            lora_request=lora_request,
            priority=priority,
            tokenization_kwargs={
                **CHAT_TOKENIZATION,
                **check.mapping("tokenization_kwargs", tokenization_kwargs or {}),
            },
            mm_processor_kwargs=mm_processor_kwargs,
        )

    def beam_search(
        self,
        prompts: Prompt | Iterable[Prompt],
        params: BeamSearchParams,
        lora_request: None = None,
        use_tqdm: Progress = False,
        concurrency_limit: int | None = None,
        priority: Sequence[int] | None = None,
    ) -> list[BeamSearchOutput]:
        """`generate` with `use_beam_search=True`, in vLLM's result classes."""
        check.absent(lora_request=lora_request)
        if not isinstance(params, BeamSearchParams):
            check.refuse("params", params, "a BeamSearchParams")
        listed, search, limit = (
            _as_prompts(prompts),
            params._as_sampling_params(),
            self.llm_engine._setup.args.max_logprobs,
        )
        search.logprobs = min(2 * search.n, 20, 20 if limit == -1 else limit)
        at_once = None if concurrency_limit is None else check.integer("concurrency_limit", concurrency_limit, 1)
        outputs = self._run(self._admit(listed, [search] * len(listed)), use_tqdm, priority, at_once)
        return Results(self._as_beams(prompt, output, params) for prompt, output in zip(listed, outputs, strict=True))

    def _as_beams(self, prompt: Prompt, output: RequestOutput, params: BeamSearchParams) -> BeamSearchOutput:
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
            )
            for beam in output.outputs
        ]
        return BeamSearchOutput(sequences)

    def loglikelihood(
        self, requests: Iterable[tuple[str | Sequence[int], str | Sequence[int]]], *, use_tqdm: Progress = True
    ) -> list[LoglikelihoodOutput]:
        """Scores each (context, continuation). A context that several share is computed once."""
        return self._score([scoring.pair_window(self.get_tokenizer(), pair) for pair in requests], use_tqdm)

    def perplexity(
        self, texts: Prompt | Iterable[Prompt], *, stride: int | None = None, use_tqdm: Progress = True
    ) -> list[PerplexityOutput]:
        """Scores every token of each text. Past the context length, a window moves on `stride` tokens at a time."""
        return self._perplexity(_as_prompts(texts), stride, 0, use_tqdm)

    def _perplexity(self, texts: list[Any], stride: int | None, top: int, use_tqdm: Progress) -> list[PerplexityOutput]:
        length = self.llm_engine.max_model_len
        stride = check.integer("stride", length - 1 if stride is None else stride, 1, length - 1)
        windows = [list(scoring.rolling_windows(self.get_tokenizer(), text, length, stride)) for text in texts]
        scores = iter(self._score([window._replace(top=top) for window in itertools.chain(*windows)], use_tqdm))
        return Results(scoring.join_windows(list(itertools.islice(scores, len(own)))) for own in windows)

    def _score(self, windows: list[scoring.Window], use_tqdm: Progress) -> list[LoglikelihoodOutput]:
        specs = self._admit([window.token_ids for window in windows], [window.params for window in windows])
        return Results(window.read(output) for window, output in zip(windows, self._run(specs, use_tqdm), strict=True))

    def _params_for(self, prompts: Sequence[Prompt], given: object) -> list[SamplingParams]:
        if isinstance(given, SamplingParams | None):
            return [given or self.get_default_sampling_params()] * len(prompts)
        listed = _one_each("sampling_params", given, len(prompts))
        return [
            p if isinstance(p, SamplingParams) else check.refuse("sampling_params", p, "SamplingParams") for p in listed
        ]

    def _admit(
        self,
        prompts: Sequence[Prompt],
        params: list[SamplingParams],
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestSpec]:
        specs = self.llm_engine._admission.admit_all(list(zip(prompts, params, strict=True)), tokenization_kwargs)
        for spec in specs:
            spec.params.output_kind = RequestOutputKind.FINAL_ONLY  # Admission made its own copy.
        return specs

    def _run(
        self, specs: list[RequestSpec], use_tqdm: Progress, priority: object = None, at_once: int | None = None
    ) -> list[RequestOutput]:
        engine = self.llm_engine
        priorities = [0] * len(specs) if priority is None else _one_each("priority", priority, len(specs))
        with self._lock, _progress(use_tqdm, len(specs)) as count:
            ids = list(itertools.islice(self._request_ids, len(specs)))
            queue, outputs = zip(ids, specs, priorities, strict=True), {}
            try:
                for request in itertools.islice(queue, at_once):
                    engine._submit(*request)
                while engine.has_unfinished_requests():
                    for output in engine.step():
                        outputs[output.request_id] = output
                        count(output)
                        for request in itertools.islice(queue, 1):
                            engine._submit(*request)
            finally:
                engine.abort_request(ids)
        return Results(outputs[request_id] for request_id in ids)


def _as_prompts(prompts: Any) -> list[Any]:
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]
    listed = list(prompts)
    return [listed] if listed and isinstance(listed[0], numbers.Number) else listed


def _one_each(name: str, values: object, count: int) -> list[Any]:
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

    with (use_tqdm if callable(use_tqdm) else tqdm)(
        total=total, desc="Prompts", unit="prompt", dynamic_ncols=True
    ) as bar:
        yield count
