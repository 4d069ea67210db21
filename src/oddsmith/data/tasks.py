"""What is asked of the engine for one row, and the columns that its outputs become."""

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple, Unpack

from oddsmith.analysis.classification import Classification
from oddsmith.analysis.passages import Passage
from oddsmith.analysis.scoring import Scorer
from oddsmith.analysis.surprisal import SurprisalOptions, SurprisalScorer
from oddsmith.base import checks as check
from oddsmith.base.options import declared
from oddsmith.data.config import EngineProcessorConfig, Task
from oddsmith.data.positions import as_positions
from oddsmith.data.row_params import nested_cell, pooling_params, sampling_fields
from oddsmith.data.schema import Row
from oddsmith.data.scored_columns import IDS, scored_columns
from oddsmith.data.token_rows import chosen_tokens, has_ids, unpadded_ids
from oddsmith.engine.resolve import EngineConfig
from oddsmith.errors import InvalidRequestError
from oddsmith.frontend.chat import WITHOUT_THINKING, ChatOptions, ChatPrompt, ReplyOptions, awaiting_reply, chat_prompt
from oddsmith.frontend.embedding import as_embedding, embedding_asks
from oddsmith.frontend.frontend import Ask
from oddsmith.logprobs import Logprobs
from oddsmith.outputs import CompletionOutput, LoglikelihoodOutput, RequestOutput, window_scores
from oddsmith.sampling_params import SamplingParams, scoring_temperature
from oddsmith.text.chat import read_template
from oddsmith.text.replies.parser import add_messages
from oddsmith.text.replies.tool_use import TOOL_MODES
from oddsmith.text.tokenizer import Tokenizer

_SCORING_FIELDS = {"logprobs", "prompt_logprobs", "entropy", "detokenize", "prompt_logprob_temperature"}
_TASK_KWARGS: dict[Task, Collection[str]] = {"score": ["turns"], "surprisal": declared(SurprisalOptions)}
_NO_PARTS: Row = dict.fromkeys(("role", "content", "reasoning", "tool_calls"))
_WITHOUT_SAMPLING: dict[Task, str] = {
    "classify": "when rows are classified",
    "surprisal": "of a surprisal job",
    "embed": "when rows are embedded",
}


class RowTask(NamedTuple):
    asks: list[Ask]
    columns: Callable[[list[RequestOutput]], Row]
    tokenization: Mapping[str, object] | None = None


def _missing(columns: str) -> InvalidRequestError:
    return InvalidRequestError(f"The row needs {columns}.", "prompt")


def _tokenization(row: Row) -> Row:
    return check.mapping("tokenization_kwargs", nested_cell(row, "tokenization_kwargs") or {})


def _text_cell(row: Row, name: str) -> str | list[int]:
    cell = row[name]
    if isinstance(cell, str):
        return cell
    try:
        return check.token_ids(name, cell)
    except InvalidRequestError:
        check.refuse(name, cell, "text or token ids. A conversation belongs in the column messages")


def _temperature(fields: Row) -> float:
    return scoring_temperature(fields.get("prompt_logprob_temperature", fields.get("temperature", 1)))


def _task_kwargs(task: Task, row: Row) -> Row:
    """A row's own outrank those of a file job's flags."""
    own = check.mapping("task_kwargs", nested_cell(row, "task_kwargs") or {})
    if others := own.keys() - {*(allowed := _TASK_KWARGS.get(task, ()))}:
        check.refuse("task_kwargs", min(others), f"among {', '.join(allowed)}" if allowed else "left out in this task")
    return {**row.get("flag_kwargs", {}), **own}


def check_fields(task: Task, fields: Row, max_logprobs: int) -> None:
    """What can be said of a row's sampling fields without the model."""
    if task in _WITHOUT_SAMPLING and fields:
        check.refuse("sampling_params", fields, f"left out {_WITHOUT_SAMPLING[task]}")
    if task == "score":
        if others := fields.keys() - _SCORING_FIELDS - {"temperature"}:
            allowed = "logprobs, prompt_logprobs, entropy, detokenize or temperature when rows are scored"
            check.refuse("sampling_params", min(others), allowed)
        _temperature(fields)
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
        self._scorer, self._surprisal_scorer = Scorer(engine, tokenizer), SurprisalScorer(engine, tokenizer)
        template = config.chat_template_stage.chat_template
        self._template = template and read_template(template)

    def task(self, row: Row, seed: int) -> RowTask:
        """`seed` is for a row that sets none."""
        check.absent(multimodal_data=row.get("multimodal_data"))
        own = sampling_fields(row)
        if self._config.task_type == "score" and row.get("generated_tokens") is not None:
            own = {name: own[name] for name in own.keys() & _SCORING_FIELDS}  # The others made those tokens.
        fields = self._defaults | own
        check_fields(self._config.task_type, fields, self._engine.args.max_logprobs)
        kwargs = _task_kwargs(self._config.task_type, row)
        match self._config.task_type:
            case "generate":
                return self._generate(row, fields, seed)
            case "score":
                return self._score(row, fields, kwargs.get("turns"))
            case "classify":
                return self._classify(row)
            case "surprisal":
                return self._surprisal(row, SurprisalOptions(**kwargs))
            case "embed":
                return self._embed(row)

    def _messages(self, row: Row) -> list[Row] | None:
        messages = nested_cell(row, "messages") if self._config.chat_template_stage.enabled else None
        return None if messages is None else check.items("messages", messages)

    def _render(
        self, messages: list[Row], reply: ReplyOptions | None = None, **options: Unpack[ChatOptions]
    ) -> ChatPrompt:
        variables = self._config.chat_template_stage.chat_template_kwargs
        options["chat_template"] = self._template
        return chat_prompt(self._tokenizer, messages, variables, reply, **options)

    def _chat(self, row: Row, messages: list[Row]) -> ChatPrompt:
        options, choice = awaiting_reply(messages), row.get("tool_choice")
        if tools := nested_cell(row, "tools"):
            options["tools"] = tools
        reply: ReplyOptions = {
            "tool_choice": choice if str(choice) in TOOL_MODES else nested_cell(row, "tool_choice"),
            "parallel_tool_calls": nested_cell(row, "parallel_tool_calls"),
            "reasoning_effort": row.get("reasoning_effort"),
        }
        return self._render(messages, reply, **options)

    def _positions(self, logprobs: Logprobs | None) -> list[Row | None] | None:
        return as_positions(logprobs, self._impossible)

    def _prompt(self, row: Row) -> ChatPrompt | Row:
        if (messages := self._messages(row)) is not None:
            return self._chat(row, messages)
        prompt = {"prompt": row.get("prompt"), "prompt_token_ids": nested_cell(row, "tokenized_prompt")}
        if any(value is not None for value in prompt.values()):
            return prompt
        if not has_ids(row):
            raise _missing("messages, prompt, tokenized_prompt or input_ids")
        return {"prompt_token_ids": unpadded_ids(row)}

    def _embed(self, row: Row) -> RowTask:
        def columns(outputs: list[RequestOutput]) -> Row:
            (output,) = outputs
            embedding = as_embedding(output).outputs.embedding
            return {"prompt": output.prompt, "prompt_token_ids": output.prompt_token_ids, "embeddings": embedding}

        return RowTask(
            embedding_asks(self._engine, [self._prompt(row)], pooling_params(row)), columns, _tokenization(row)
        )

    def _generate(self, row: Row, fields: Row, seed: int) -> RowTask:
        params = SamplingParams(**fields)
        params.seed = seed if params.seed is None else params.seed
        tokenization, prompt = _tokenization(row), self._prompt(row)

        def completion(one: CompletionOutput) -> Row:
            fields = {name: getattr(one, name) for name in ("text", "token_ids", "finish_reason", "cumulative_logprob")}
            stop_reason = None if one.stop_reason is None else str(one.stop_reason)
            logprobs = self._positions(one.logprobs)
            return {**fields, "stop_reason": stop_reason, "score": one.score, "logprobs": logprobs}

        def columns(outputs: list[RequestOutput]) -> Row:
            (output,) = outputs
            if isinstance(prompt, ChatPrompt):
                add_messages(output, prompt.turn, self._tokenizer, params)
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
                "generated_messages": [_NO_PARTS | one.message for one in output.outputs if one.message] or None,
                "seed": (output.seed or 0) % 2**64,
            }

        return RowTask([Ask(prompt, params)], columns, tokenization)

    def _passages(self, row: Row, turns: object) -> list[Passage]:
        """One, unless the row holds several completions of an earlier job."""
        messages = self._messages(row)
        scored, context = scored_columns(row | {"messages": messages})
        if scored == "messages":
            return [self._scorer.conversation(self._render, check.items("messages", messages), turns)]
        check.require(turns is None, "turns", f"turns applies to messages, and this row scores its {scored}.")
        if scored == "generated_tokens":
            return self._generated(row)
        if scored == IDS:
            return [self._scorer.positions(*chosen_tokens(row))]
        return [self._text_passage(row, scored, context, messages)]

    def _text_passage(self, row: Row, scored: str, context: str | None, messages: list[Row] | None) -> Passage:
        text = _text_cell(row, scored)
        if context == IDS:
            return self._scorer.pair(unpadded_ids(row), text)
        if scored in ("text", "prompt"):
            return self._scorer.text(text)
        if messages is None:
            return self._scorer.pair(_text_cell(row, context) if context else "", text)
        if awaiting_reply(messages)["continue_final_message"]:
            raise InvalidRequestError(f"Both {scored} and the assistant's last turn could be scored. Keep one.")
        return self._scorer.pair(self._render(messages, **awaiting_reply(messages)), text)

    def _generated(self, row: Row) -> list[Passage]:
        """The very tokens that an earlier job wrote, which its text might not encode to."""
        prompt, tokens = (
            check.token_ids(name, nested_cell(row, name)) for name in ("prompt_token_ids", "generated_tokens")
        )
        if not tokens:
            raise InvalidRequestError("generated_tokens is empty, so there is nothing to score.")
        if row.get("scored_positions") is not None and prompt[-len(tokens) :] == tokens:  # Scoring joined the two.
            prompt = prompt[: -len(tokens)]
        spellings = (b"".join(map(one, tokens)) for one in (self._tokenizer.visible_bytes, self._tokenizer.token_bytes))
        if not any((row.get("generated_text") or "") in text.decode(errors="replace") for text in spellings):
            raise InvalidRequestError(
                "generated_tokens do not spell generated_text in this model's vocabulary. "
                "To score the text, drop the column generated_tokens."
            )
        others = check.items("completions", nested_cell(row, "completions") or [])[1:]
        further = [check.token_ids("completions", check.mapping("completions", one).get("token_ids")) for one in others]
        return [self._scorer.pair(prompt, own) for own in (tokens, *further)]

    def _score(self, row: Row, fields: Row, turns: object) -> RowTask:
        count = fields.get("prompt_logprobs", fields.get("logprobs"))
        passages = self._passages(row, turns)

        def scores(result: LoglikelihoodOutput) -> Row:
            listed = None
            if count is not None or fields.get("entropy"):
                listed = [entry for part in window_scores(result) for entry in self._positions(part) or ()]
            return {"cumulative_logprob": result.logprob, "logprobs": listed}

        def columns(outputs: list[RequestOutput]) -> Row:
            unread = iter(outputs)
            results = [passage.read(unread) for passage in passages]
            of_each = list(map(scores, results))
            return {
                **of_each[0],
                "prompt_token_ids": passages[0].token_ids,
                "perplexity": results[0].perplexity,
                "is_greedy": results[0].is_greedy,
                "num_scored_tokens": len(passages[0].positions),
                "scored_positions": list(passages[0].positions),
                "completion_scores": of_each if len(passages) > 1 else None,
            }

        wanted: Row = {name: fields[name] for name in ("entropy", "detokenize") if name in fields}
        wanted["temperature"] = _temperature(fields)
        return RowTask([ask for passage in passages for ask in passage.asks(count or 0, **wanted)], columns)

    def _classify(self, row: Row) -> RowTask:
        if not (labels := nested_cell(row, "labels")):
            raise _missing("at least one label")
        context = row.get("context")
        if (messages := self._messages(row)) is not None:
            context = self._render(messages, WITHOUT_THINKING, **awaiting_reply(messages))
        elif context is None and has_ids(row):
            context = unpadded_ids(row)
        elif context is None:
            raise _missing("a context, messages or input_ids")
        classification = Classification(self._scorer, context, labels)

        def columns(outputs: list[RequestOutput]) -> Row:
            result = classification.read(iter(outputs))
            return {
                "prompt_token_ids": classification.context_ids,
                "predicted_label": result.label,
                "label_scores": [
                    {"label": label, "logprob": max(result.logprobs[label], self._impossible), "probability": share}
                    for label, share in result.probabilities.items()
                ],
                "total_probability": result.total_probability,
            }

        return RowTask(classification.asks(), columns)

    def _surprisal(self, row: Row, settings: SurprisalOptions) -> RowTask:
        regions = nested_cell(row, "regions")
        if (text := row.get("text") if regions is None else check.items("regions", regions)) is None:
            raise _missing("a text, or regions")
        units = self._surprisal_scorer.text(text, settings)

        def columns(outputs: list[RequestOutput]) -> Row:
            return {"prompt_token_ids": units.token_ids, "units": list(map(vars, units.read(iter(outputs))))}

        return RowTask(units.asks(), columns)
