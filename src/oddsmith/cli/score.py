import math
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from oddsmith.base.files import read_text
from oddsmith.base.json_data import JsonObject
from oddsmith.cli import options, terminal
from oddsmith.errors import InvalidRequestError


def _quoted_start(text: str) -> str:
    return repr(text if len(text) <= 60 else text[:57] + "...")


@options.with_flags(engine=options.ENGINE)
def score(
    model: options.Model,
    texts: Annotated[list[str] | None, typer.Argument(help="Or --file, or standard input.", show_default=False)] = None,
    file: Annotated[list[Path] | None, typer.Option(help="Score a file as one text. Repeatable.")] = None,
    context: Annotated[str | None, typer.Option(help="Score each text as a continuation of this.")] = None,
    stride: Annotated[int | None, typer.Option(help="How far the window moves along a long text.")] = None,
    tokens: Annotated[bool, typer.Option("--tokens", help="List each token's logprob too.")] = False,
    as_json: options.AsJson = False,
    *,
    engine: JsonObject,
) -> None:
    """Give the logprob and perplexity of each text, of any length."""
    from oddsmith.llm import LLM
    from oddsmith.outputs import PerplexityOutput

    if context is not None and stride is not None:
        raise InvalidRequestError("--stride applies to whole texts, so it cannot go with --context.")
    sources = []
    if texts or not file:
        sources += [("text", text, text) for text in options.texts_or_stdin(texts)]
    sources += [("file", str(path), read_text(path)) for path in file or ()]
    for _, name, text in sources:
        if not text:
            raise InvalidRequestError(f"{name or 'A text'} is empty, so there is nothing to score.")
    llm, contents = LLM(model, **engine), [text for _, _, text in sources]
    results: Sequence[PerplexityOutput]
    if context is None:
        results = llm.perplexity(contents, stride=stride, use_tqdm=False)
    else:
        results = llm.loglikelihood([(context, text) for text in contents], use_tqdm=False)

    if not as_json:
        terminal.write(f"{'logprob':>12} {'tokens':>7} {'perplexity':>11}  text\n")
    for (kind, name, _), result in zip(sources, results, strict=True):
        perplexity = result.perplexity
        if as_json:
            terminal.print_json(
                {kind: name, "perplexity": perplexity if math.isfinite(perplexity) else None, **asdict(result)}
            )
            continue
        label = name if kind == "file" else _quoted_start(name)
        greedy = " (greedy)" if getattr(result, "is_greedy", False) else ""
        terminal.write(f"{result.logprob:12.4f} {len(result.token_ids):7} {perplexity:11.3f}  {label}{greedy}\n")
        if not tokens:
            continue
        for token, logprob in zip(result.token_ids, result.token_logprobs, strict=True):
            terminal.write(f"{logprob:12.4f} {'':19}    {llm.get_tokenizer().decode(token)!r}\n")
