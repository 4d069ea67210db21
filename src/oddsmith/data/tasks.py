"""What is asked of the engine for one row, and the columns that its outputs become."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple, Unpack

import numpy as np

from oddsmith.analysis import scoring
from oddsmith.base import checks as check
from oddsmith.data.config import EngineProcessorConfig, Task
from oddsmith.data.positions import as_positions
from oddsmith.data.row_params import nested_cell, sampling_fields
from oddsmith.data.schema import Row
from oddsmith.engine.resolve import EngineConfig
from oddsmith.errors import InvalidRequestError
from oddsmith.frontend.chat import ChatOptions, ChatPrompt, awaiting_reply, chat_prompt
from oddsmith.frontend.frontend import Ask
from oddsmith.logprobs import Logprobs
from oddsmith.outputs import CompletionOutput, RequestOutput, perplexity_of
from oddsmith.sampling_params import SamplingParams
from oddsmith.text.chat import read_template
from oddsmith.text.tokenizer import Tokenizer


class RowTask(NamedTuple):
    asks: list[Ask]
    columns: Callable[[list[RequestOutput]], Row]
    tokenization: Mapping[str, object] | None = None


def _missing(columns: str) -> InvalidRequestError:
    return InvalidRequestError(f"The row needs {columns}.", "prompt")


def check_fields(task: Task, fields: Row, max_logprobs: int) -> None:
    """What can be said of a row's sampling fields without the model."""
    if task == "classify" and fields:
        check.refuse("sampling_params", fields, "left out when rows are classified")
    if task == "score" and (others := fields.keys() - {"logprobs", "prompt_logprobs", "entropy", "detokenize"}):
        allowed = "logprobs, prompt_logprobs, entropy or detokenize when rows are scored"
        check.refuse("sampling_params", min(others), allowed)
    for name in fields.keys() & {"logprobs", "prompt_logprobs"}:
        check.logprob_limit(name, getattr(SamplingParams(**{name: fields[name]}), name), max_logprobs)


class TaskMaker:
    def __init__(
        self,
        engine: EngineConfig,
        tokenizer: Tokenizer,
        config: EngineProcessorConfig,
        defaults: Row,
        impossible: float,
    ) -> None:
        self._engine, self._tokenizer, self._config = engine, tokenizer, config
        self._defaults, self._impossible = defaults, impossible
        template = config.chat_template_stage.chat_template
        self._template = template and read_template(template)

    def task(self, row: Row, seed: int) -> RowTask:
        """`seed` is for a row that sets none."""
        check.absent(multimodal_data=row.get("multimodal_data"))
        fields = self._defaults | sampling_fields(row)
        check_fields(self._config.task_type, fields, self._engine.args.max_logprobs)
        match self._config.task_type:
            case "generate":
                return self._generate(row, fields, seed)
            case "score":
                return self._score(row, fields)
            case "classify":
                return self._classify(row)

    def _messages(self, row: Row) -> list[Row] | None:
        messages = nested_cell(row, "messages") if self._config.chat_template_stage.enabled else None
        return None if messages is None else check.items("messages", messages)

    def _render(self, messages: list[Row], **options: Unpack[ChatOptions]) -> ChatPrompt:
        variables = self._config.chat_template_stage.chat_template_kwargs
        options["chat_template"] = self._template
        return chat_prompt(self._tokenizer, messages, variables, **options)

    def _awaiting_reply(self, messages: list[Row]) -> ChatPrompt:
        return self._render(messages, **awaiting_reply(messages))

    def _positions(self, logprobs: Logprobs | None) -> list[Row | None] | None:
        return as_positions(logprobs, self._impossible)

    def _generate(self, row: Row, fields: Row, seed: int) -> RowTask:
        params = SamplingParams(**fields)
        params.seed = seed if params.seed is None else params.seed
        tokenization = check.mapping("tokenization_kwargs", nested_cell(row, "tokenization_kwargs") or {})
        prompt: ChatPrompt | Row
        if (messages := self._messages(row)) is not None:
            prompt = self._awaiting_reply(messages)
        else:
            prompt = {"prompt": row.get("prompt"), "prompt_token_ids": nested_cell(row, "tokenized_prompt")}
            if all(value is None for value in prompt.values()):
                raise _missing("messages, prompt or tokenized_prompt")

        def completion(one: CompletionOutput) -> Row:
            fields = {name: getattr(one, name) for name in ("text", "token_ids", "finish_reason", "cumulative_logprob")}
            stop_reason = None if one.stop_reason is None else str(one.stop_reason)
            logprobs = self._positions(one.logprobs)
            return {**fields, "stop_reason": stop_reason, "score": one.score, "logprobs": logprobs}

        def columns(outputs: list[RequestOutput]) -> Row:
            (output,) = outputs
            completions = [completion(one) for one in output.outputs]
            best = completions[0]
            return {
                "prompt": output.prompt,
                "prompt_token_ids": output.prompt_token_ids,
                "generated_text": best["text"],
                "generated_tokens": best["token_ids"],
                "num_generated_tokens": len(best["token_ids"]),
                **{name: best[name] for name in ("finish_reason", "stop_reason", "cumulative_logprob", "logprobs")},
                "prompt_logprobs": self._positions(output.prompt_logprobs),
                "completions": completions if params.n > 1 or params.use_beam_search else None,
                "seed": (output.seed or 0) % 2**64,
            }

        return RowTask([Ask(prompt, params)], columns, tokenization)

    def _to_score(self, row: Row) -> tuple[list[int], list[scoring.Window], list[int]]:
        """All of the row's tokens, the windows that cover them, and the positions that count."""
        if (messages := self._messages(row)) is not None:
            ids, positions = scoring.assistant_turns(self._tokenizer, self._render, messages)
            return ids, [scoring.Window(ids[: positions[-1] + 1], positions[0])], positions
        if row.get("continuation") is not None:
            context = "" if row.get("context") is None else row["context"]
            windows = [scoring.pair_window(self._tokenizer, (context, row["continuation"]))]
        elif row.get("text") is not None:
            length = self._engine.max_model_len
            windows = list(scoring.rolling_windows(self._tokenizer, row["text"], length, length - 1))
        else:
            raise _missing("text, a context and a continuation, or messages")
        first, *rest = windows
        ids = [*first.token_ids, *(token for window in rest for token in window.token_ids[window.context_length :])]
        return ids, windows, list(range(first.context_length, len(ids)))

    def _score(self, row: Row, fields: Row) -> RowTask:
        count = fields.get("prompt_logprobs", fields.get("logprobs"))
        ids, windows, positions = self._to_score(row)
        wanted = {name: fields[name] for name in ("entropy", "detokenize") if name in fields}
        asks = [
            Ask(window.token_ids, dataclasses.replace(window.params, prompt_logprobs=count or 0, **wanted))
            for window in windows
        ]
        kept = np.array(positions, int) - windows[0].context_length

        def columns(outputs: list[RequestOutput]) -> Row:
            parts = [window.scores(output) for window, output in zip(windows, outputs, strict=True)]
            total = math.fsum(np.concatenate([part.arrays.chosen for part in parts])[kept].tolist())
            listed = None
            if count is not None or fields.get("entropy"):
                entries = list(itertools.chain(*(self._positions(part) or () for part in parts)))
                listed = [entries[at] for at in kept]
            return {
                "prompt_token_ids": ids,
                "cumulative_logprob": total,
                "perplexity": perplexity_of(total, len(positions)),
                "is_greedy": bool((np.concatenate([part.arrays.ranks for part in parts])[kept] == 1).all()),
                "num_scored_tokens": len(positions),
                "scored_positions": positions,
                "logprobs": listed,
            }

        return RowTask(asks, columns)

    def _classify(self, row: Row) -> RowTask:
        labels = check.phrases("labels", check.items("labels", nested_cell(row, "labels")), 4096, check.INT32_MAX)
        if not labels:
            raise _missing("at least one label")
        context = row.get("context")
        if (messages := self._messages(row)) is not None:
            context = self._awaiting_reply(messages).token_ids(self._tokenizer)
        elif context is None:
            raise _missing("a context, or messages")
        windows = [scoring.pair_window(self._tokenizer, (context, label)) for label in labels]

        def columns(outputs: list[RequestOutput]) -> Row:
            totals = np.array([window.read(output).logprob for window, output in zip(windows, outputs, strict=True)])
            shares = np.exp(totals - np.logaddexp.reduce(totals))
            return {
                "prompt_token_ids": windows[0].token_ids[: windows[0].context_length],
                "predicted_label": labels[totals.argmax()],
                "label_scores": [
                    {"label": label, "logprob": total, "probability": share}
                    for label, total, share in zip(labels, totals.tolist(), shares.tolist(), strict=True)
                ],
            }

        return RowTask([window.ask() for window in windows], columns)
