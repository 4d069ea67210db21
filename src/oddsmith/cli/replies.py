"""Runs one request for `generate` or `chat`, and prints it."""

import math
from contextlib import closing

from oddsmith.base.json_data import JsonObject, json_safe
from oddsmith.cli import terminal
from oddsmith.errors import GenerationError
from oddsmith.frontend.chat import ChatPrompt
from oddsmith.frontend.frontend import Ask
from oddsmith.frontend.local import LocalEngine
from oddsmith.logprobs import Logprobs, position_as_json
from oddsmith.outputs import CompletionOutput, RequestOutput
from oddsmith.sampling_params import RequestOutputKind, SamplingParams


def reply(
    engine: LocalEngine, prompt: str | ChatPrompt, params: SamplingParams, *, as_json: bool, echo: str = ""
) -> RequestOutput:
    """A single output is printed as it grows, behind `echo`; several are printed at the end."""
    streams = params.n == 1 and not as_json
    kind = RequestOutputKind.CUMULATIVE if streams else RequestOutputKind.FINAL_ONLY
    printed = 0
    try:
        with closing(engine.run(engine.frontend.admit([Ask(prompt, params)], output_kind=kind))) as outputs:
            for _, output in outputs:
                if streams:
                    text = echo + output.outputs[0].text
                    terminal.write(text[printed:])
                    printed = len(text)
    finally:
        if printed:
            terminal.write("\n")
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
    return {
        **fields(output, "prompt", "prompt_token_ids", "num_cached_tokens", "seed", "error", "healed_token_ids"),
        **probabilities(output.prompt_logprobs, "prompt_"),
        "outputs": [{**fields(c, *completion_fields), **probabilities(c.logprobs), **mask(c)} for c in output.outputs],
    }
