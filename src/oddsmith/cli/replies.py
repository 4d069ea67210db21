"""Runs one request for `generate` or `chat`, and prints it."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

from oddsmith.cli import terminal
from oddsmith.errors import GenerationError
from oddsmith.llm_engine import LLMEngine
from oddsmith.logprobs import Logprobs, json_safe, position_as_json
from oddsmith.outputs import RequestOutput
from oddsmith.sampling_params import RequestOutputKind, SamplingParams


def _outputs(
    engine: LLMEngine, prompt: str, params: SamplingParams, tokenization_kwargs: Mapping[str, Any] | None
) -> Iterator[RequestOutput]:
    engine.add_request("cli", prompt, params, tokenization_kwargs=tokenization_kwargs)
    while engine.has_unfinished_requests():
        yield from engine.step()


def reply(
    engine: LLMEngine,
    prompt: str,
    params: SamplingParams,
    *,
    as_json: bool,
    echo: str = "",
    tokenization_kwargs: Mapping[str, Any] | None = None,
) -> RequestOutput:
    """A single output is printed as it grows, behind `echo`; several are printed at the end."""
    streams = params.n == 1 and not as_json
    kind = RequestOutputKind.CUMULATIVE if streams else RequestOutputKind.FINAL_ONLY
    printed = 0
    try:
        for output in _outputs(engine, prompt, dataclasses.replace(params, output_kind=kind), tokenization_kwargs):
            if streams:
                text = echo + output.outputs[0].text
                terminal.write(text[printed:])
                printed = len(text)
    finally:
        engine.abort_request("cli")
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
            alternatives = len(params.logprob_token_ids or ()) or params.logprobs or 0
            terminal.print_logprobs(completion.logprobs, alternatives)


def _as_json(output: RequestOutput) -> dict[str, Any]:
    def fields(source: object, *names: str) -> dict[str, Any]:
        values = {name: getattr(source, name) for name in names}
        return {name: json_safe(value) if isinstance(value, float) else value for name, value in values.items()}

    def probabilities(logprobs: Logprobs | None, prefix: str = "") -> dict[str, Any]:
        entropy = None if logprobs is None else logprobs.arrays.entropy
        extra = (
            {} if entropy is None else {f"{prefix}entropy": [None if math.isnan(e) else e for e in entropy.tolist()]}
        )
        return {f"{prefix}logprobs": None if logprobs is None else list(map(position_as_json, logprobs)), **extra}

    completion_fields = ("index", "text", "token_ids", "finish_reason", "stop_reason", "cumulative_logprob", "score")
    return {
        **fields(output, "prompt", "prompt_token_ids", "num_cached_tokens", "seed", "error"),
        **probabilities(output.prompt_logprobs, "prompt_"),
        "outputs": [{**fields(c, *completion_fields), **probabilities(c.logprobs)} for c in output.outputs],
    }
