"""The flags that several commands share."""

import functools
import inspect
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from oddsmith.base.files import read_text
from oddsmith.errors import InvalidRequestError, first_line

if TYPE_CHECKING:
    from oddsmith.sampling_params import SamplingParams

Model = Annotated[str, typer.Argument(help="A Hugging Face id, or a folder.", show_default=False)]
AsJson = Annotated[bool, typer.Option("--json", help="Print each result as a line of JSON.")]
Html = Annotated[Path | None, typer.Option("--html", help="Also write a self-contained page to this file.")]
Flags = dict[str, tuple[Any, str]]
"""Each keyword's type and help."""

ENGINE: Flags = {
    "revision": (str, "A branch, tag or commit of the model."),
    "max_model_len": (int, "The most tokens of prompt and output together."),
    "max_num_seqs": (int, "The most sequences in one step."),
    "max_num_batched_tokens": (int, "The most tokens in one step."),
    "enable_prefix_caching": (bool, "Reuse what earlier prompts computed."),
    "kv_cache_memory_bytes": (int, "The size of the KV cache."),
    "num_threads": (int, "By default, every usable core."),
    "num_speculative_tokens": (int, "The most tokens to guess ahead; 0 for none. Results are the same."),
    "max_logprobs": (int, "The most alternatives that a request may ask for; -1 for no limit."),
    "max_beam_width": (int, "The widest beam search."),
    "max_result_bytes": (int, "The largest result that a request may ask for."),
    "max_grammar_bytes": (int, "The largest schema, regex or grammar."),
    "logprobs_mode": (str, "raw_logprobs, raw_logits, processed_logprobs or processed_logits."),
    "logits_processors": (list[str], "A plugin, as module:Class. Repeatable."),
    "chat_template": (str, "A Jinja template, or a file that holds one."),
    "generation_config": (str, "auto for the model's sampling defaults, vllm for neutral ones, or a folder."),
    "quantization": (str, "int8 halves the weights and is faster, at a small cost in accuracy."),
    "kv_cache_dtype": (str, "float16 halves the cache."),
    "backend": (str, "native, torch or auto."),
    "device": (str, "cpu, cuda, mps, or auto for a GPU if there is one."),
    "dtype": (str, "float32, bfloat16 or float16, for the torch backend."),
    "gpu_memory_utilization": (float, "The share of a CUDA device for weights and cache."),
    "model_impl": (str, "native, transformers or auto."),
    "trust_remote_code": (bool, "Let Transformers run the code that comes with a model."),
}
SAMPLING: Flags = {
    "max_tokens": (int, "The most tokens to generate."),
    "min_tokens": (int, "Do not stop before this many."),
    "temperature": (float, "0 always takes the most likely token."),
    "top_k": (int, "Draw from the k most likely tokens."),
    "top_p": (float, "Draw from the fewest tokens that hold this much probability."),
    "min_p": (float, "Drop tokens less likely than this share of the best."),
    "seed": (int, "The same seed gives the same output."),
    "n": (int, "How many outputs to return."),
    "best_of": (int, "How many to try, or the width of a beam search."),
    "use_beam_search": (bool, "Search for the most likely outputs."),
    "length_penalty": (float, "Beams are ranked by logprob / length ** this."),
    "presence_penalty": (float, "Taken from each token already generated."),
    "frequency_penalty": (float, "Taken from a token each time it is generated."),
    "repetition_penalty": (float, "Scales down tokens in the prompt or the output."),
    "no_repeat_ngram_size": (int, "Never repeat this many tokens in a row."),
    "bad_words": (list[str], "A word that must not appear. Repeatable."),
    "stop": (list[str], "Stop at this text. Repeatable."),
    "stop_token_ids": (list[int], "Stop at this token. Repeatable."),
    "ignore_eos": (bool, "Go on past the end-of-sequence token."),
    "regex": (str, "The output must match this."),
    "choice": (list[str], "The output must be one of these. Repeatable."),
    "json_schema": (Path, "A file with a JSON Schema that the output must fit."),
    "grammar": (Path, "A file with a Lark or GBNF grammar that the output must fit."),
    "logprobs": (int, "Show each token's logprob, and this many alternatives."),
    "prompt_logprobs": (int, "The same for the prompt's tokens."),
    "truncate_prompt_tokens": (int, "Keep only the last so many tokens of the prompt; -1 to fit the context."),
    "params": (str, "Any other fields of SamplingParams, as a JSON object."),
}


def with_flags(**groups: Flags) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Gives a command each group's flags. Those that the user sets arrive as one dict, named after the group."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def run(**arguments: Any) -> None:
            for group, flags in groups.items():
                values = {name: arguments.pop(name) for name in flags}
                arguments[group] = {name: value for name, value in values.items() if value not in (None, [])}
            command(**arguments)

        parameters = [p for p in inspect.signature(command).parameters.values() if p.name not in groups]
        for group, flags in groups.items():
            for name, (kind, text) in flags.items():
                option = typer.Option(help=text, rich_help_panel=group.capitalize(), show_default=False)
                annotation = Annotated[kind | None, option]  # type: ignore[valid-type]
                parameters.append(
                    inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
                )
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate


def sampling_fields(flags: dict[str, Any]) -> dict[str, Any]:
    """The SAMPLING flags as keywords of SamplingParams, checked before any model is loaded."""
    from oddsmith.sampling_params import SamplingParams

    fields = dict(flags)
    constraint: dict[str, Any] = {name: fields.pop(name) for name in ("regex", "choice") if name in fields}
    for flag, name in (("json_schema", "json"), ("grammar", "grammar")):
        if flag in fields:
            constraint[name] = read_text(fields.pop(flag))
    if constraint:
        fields["structured_outputs"] = constraint
    try:
        others = json.loads(fields.pop("params", "{}"))
        SamplingParams(**{"max_tokens": None, **others, **fields})
    except (json.JSONDecodeError, TypeError, RecursionError) as error:
        raise InvalidRequestError(
            f"--params must be a JSON object of SamplingParams fields: {first_line(error)}."
        ) from error
    return {**others, **fields}


def over_defaults(defaults: dict[str, Any], fields: dict[str, Any], max_tokens: int | None) -> "SamplingParams":
    """Flags outrank the model's generation config, which outranks the command's own `max_tokens`."""
    from oddsmith.sampling_params import SamplingParams

    return SamplingParams(
        **{"max_tokens": max_tokens and max(max_tokens, fields.get("min_tokens", 0)), **defaults, **fields}
    )


def texts_or_stdin(arguments: list[str] | None) -> list[str]:
    """The last line break of standard input is the shell's doing, and is dropped."""
    if arguments and arguments != ["-"]:
        return arguments
    if not arguments and sys.stdin.isatty():
        raise InvalidRequestError("There is no text. Give it as an argument, or on standard input.")
    return [read_text(None).removesuffix("\n")]
