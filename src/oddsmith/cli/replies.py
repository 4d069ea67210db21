"""Runs one request for `generate` or `chat`, and prints it."""

import math
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace

from oddsmith.base.json_data import JsonObject, json_safe
from oddsmith.cli import terminal
from oddsmith.errors import GenerationError, InvalidRequestError
from oddsmith.frontend.chat import ChatPrompt
from oddsmith.frontend.frontend import Ask
from oddsmith.frontend.local import LocalEngine
from oddsmith.logprobs import Logprobs, position_as_json
from oddsmith.outputs import CompletionOutput, RequestOutput
from oddsmith.sampling_params import RequestOutputKind, SamplingParams
from oddsmith.text.replies.parser import ReplyParser, add_messages


class _Printer:
    """Prints one output as it grows. A chat's reasoning goes to stderr, so that a pipe gets only the answer."""

    def __init__(self, engine: LocalEngine, prompt: str | ChatPrompt, params: SamplingParams, echo: str) -> None:
        self._tokenizer, self._prompt, self._params, self._echo = engine.tokenizer, prompt, params, echo
        self._parser: ReplyParser | None = None
        self._characters = self._tokens = 0
        self._open_line: Callable[[str], None] | None = None

    def show(self, output: RequestOutput) -> None:
        whole = output.outputs[0]
        new = replace(whole, text=whole.text[self._characters :], token_ids=whole.token_ids[self._tokens :])
        self._characters, self._tokens = len(whole.text), len(whole.token_ids)
        if isinstance(self._prompt, str):
            self._write(terminal.write, self._echo + new.text)
            self._echo = ""
            return
        self._parser = self._parser or ReplyParser(self._prompt.turn, self._tokenizer, self._params, output, 0)
        for part in self._parser.feed(new):
            self._write(terminal.write_aside if part.kind == "reasoning" else terminal.write, part.text)

    def _write(self, write: Callable[[str], None], text: str) -> None:
        if not text:
            return
        if write is not self._open_line:
            self.end_line()
        write(text)
        self._open_line = write

    def end_line(self) -> None:
        if self._open_line:
            self._open_line("\n")
        self._open_line = None


def reply(
    engine: LocalEngine, prompt: str | ChatPrompt, params: SamplingParams, *, as_json: bool, echo: str = ""
) -> RequestOutput:
    """A single output is printed as it grows, behind `echo`; several are printed at the end."""
    if engine.config.args.return_sampling_mask and not as_json:
        raise InvalidRequestError("--return-sampling-mask needs --json.")
    streams = params.n == 1 and not as_json
    kind = RequestOutputKind.CUMULATIVE if streams else RequestOutputKind.FINAL_ONLY
    printer = _Printer(engine, prompt, params, echo)
    try:
        with closing(engine.run(engine.frontend.admit([Ask(prompt, params)], output_kind=kind))) as outputs:
            for _, output in outputs:
                if streams:
                    printer.show(output)
    finally:
        printer.end_line()
    if isinstance(prompt, ChatPrompt):
        add_messages(output, prompt.turn, engine.tokenizer, params)
    if as_json:
        terminal.print_json(_as_json(output))
    else:
        _print_details(output, params, echo)
    if output.error:
        raise GenerationError(output.error)
    return output


def _print_details(output: RequestOutput, params: SamplingParams, echo: str) -> None:
    if output.prompt_logprobs is not None:
        terminal.write("\nPrompt:\n")
        terminal.print_logprobs(output.prompt_logprobs, params.prompt_logprobs or 0)
    for completion in output.outputs:
        if params.n > 1:
            score = "" if completion.score is None else f" (score {completion.score:.4f})"
            terminal.write(f"[{completion.index}]{score} {echo}{completion.text}\n")
        if completion.logprobs:
            terminal.write("\n")
            terminal.print_logprobs(completion.logprobs, params.logprobs or 0)


def _as_json(output: RequestOutput) -> JsonObject:
    def fields(source: object, *names: str) -> JsonObject:
        values = {name: getattr(source, name) for name in names}
        return {name: json_safe(value) if isinstance(value, float) else value for name, value in values.items()}

    def probabilities(logprobs: Logprobs | None, prefix: str = "") -> JsonObject:
        if logprobs is None:
            return {f"{prefix}logprobs": None}
        found: JsonObject = {f"{prefix}logprobs": list(map(position_as_json, logprobs))}
        if (entropy := logprobs.arrays.entropy) is not None:
            found[f"{prefix}entropy"] = [None if math.isnan(value) else value for value in entropy.tolist()]
        return found

    def mask(completion: CompletionOutput) -> JsonObject:
        return {"sampling_mask": completion.sampling_mask.token_ids} if completion.sampling_mask else {}

    completion_fields = ("index", "text", "token_ids", "finish_reason", "stop_reason", "cumulative_logprob", "score")
    chat_fields = ("message", "token_parts") if output.outputs[0].message else ()
    return {
        **fields(output, "prompt", "prompt_token_ids", "num_cached_tokens", "seed", "error", "healed_token_ids"),
        **probabilities(output.prompt_logprobs, "prompt_"),
        "outputs": [
            {**fields(c, *completion_fields, *chat_fields), **probabilities(c.logprobs), **mask(c)}
            for c in output.outputs
        ],
    }
