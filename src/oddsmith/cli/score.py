import math
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple

import typer

from oddsmith.base.files import read_text
from oddsmith.base.json_data import JsonObject
from oddsmith.cli import options, terminal
from oddsmith.errors import InvalidRequestError

if TYPE_CHECKING:
    from oddsmith.outputs import PerplexityOutput, Surprisal


class _Source(NamedTuple):
    kind: str
    name: str
    text: str

    @property
    def label(self) -> str:
        if self.kind == "file":
            return self.name
        return repr(self.name if len(self.name) <= 60 else self.name[:57] + "...")


def _sources(texts: list[str] | None, files: list[Path] | None) -> list[_Source]:
    sources = []
    if texts or not files:
        sources += [_Source("text", text, text) for text in options.texts_or_stdin(texts)]
    sources += [_Source("file", str(path), read_text(path)) for path in files or ()]
    for source in sources:
        if not source.text:
            raise InvalidRequestError(f"{source.name or 'A text'} is empty, so there is nothing to score.")
    return sources


def _conversation(source: _Source) -> list[JsonObject]:
    messages = options.parse_json("chat", source.text)
    if not (messages and isinstance(messages, list) and isinstance(messages[0], dict)):
        raise InvalidRequestError(f"With --chat, {source.label} must be a JSON list of messages.")
    return messages


@options.with_flags(engine=options.ENGINE)
def score(
    model: options.Model,
    texts: Annotated[list[str] | None, typer.Argument(help="Or --file, or standard input.", show_default=False)] = None,
    file: Annotated[list[Path] | None, typer.Option(help="Score a file as one text. Repeatable.")] = None,
    context: Annotated[str | None, typer.Option(help="Score each text as a continuation of this.")] = None,
    stride: Annotated[int | None, typer.Option(help="How far the window moves along a long text.")] = None,
    temperature: Annotated[float, typer.Option(help="Divides the logits.")] = 1.0,
    chat: Annotated[bool, typer.Option("--chat", help="Each text is a conversation, as a JSON list.")] = False,
    turns: options.Turns = None,
    tokens: Annotated[bool, typer.Option("--tokens", help="List each token's logprob too.")] = False,
    words: Annotated[bool, typer.Option("--words", help="List each word's logprob and surprisal too.")] = False,
    plain_sum: options.NoBoundaryCorrection = False,
    as_json: options.AsJson = False,
    *,
    engine: JsonObject,
) -> None:
    """Give the logprob and perplexity of each text, of any length."""
    from oddsmith.llm import LLM
    from oddsmith.sampling_params import scoring_temperature

    has_context = context is not None
    options.refuse_conflicts(
        (stride is not None and has_context, "--stride applies to whole texts, so it cannot go with --context."),
        (chat and (has_context or stride is not None), "--chat cannot go with --context or --stride."),
        (turns is not None and not chat, "--turns needs --chat."),
        (
            words and (has_context or chat or temperature != 1),
            "--words cannot go with --context, --chat or --temperature.",
        ),
        (plain_sum and not words, "--no-boundary-correction needs --words."),
    )
    sources, chosen_turns = _sources(texts, file), options.parse_turns(turns)
    contents, conversations = [source.text for source in sources], list(map(_conversation, sources if chat else ()))
    settings: JsonObject = {"temperature": scoring_temperature(temperature), "use_tqdm": False}
    llm = LLM(model, **engine)
    results: Sequence[PerplexityOutput]
    if context is None:
        results = llm.perplexity(conversations or contents, stride=stride, turns=chosen_turns, **settings)
    else:
        results = llm.loglikelihood([(context, text) for text in contents], **settings)
    surprisals: Sequence[list[Surprisal] | None] = [None] * len(sources)
    if words:
        surprisals = llm.surprisal(contents, boundary_correction=not plain_sum, stride=stride, use_tqdm=False)

    if not as_json:
        terminal.write(f"{'logprob':>12} {'tokens':>7} {'perplexity':>11}  text\n")
    for source, result, own_words in zip(sources, results, surprisals, strict=True):
        if as_json:
            terminal.print_json(_as_json(source, result, own_words))
        else:
            _print_result(source, result, tokens, own_words or [])


def _token_texts(result: "PerplexityOutput") -> list[str | None]:
    """A token that ends inside a character leaves it to the token that completes it."""
    from oddsmith.outputs import window_scores

    return [part.decoded_token(at) for part in window_scores(result) for at in range(len(part))]


def _as_json(source: _Source, result: "PerplexityOutput", words: "list[Surprisal] | None") -> JsonObject:
    perplexity = result.perplexity if math.isfinite(result.perplexity) else None
    fields = {source.kind: source.name, "perplexity": perplexity, **asdict(result), "tokens": _token_texts(result)}
    return fields if words is None else fields | {"words": list(map(asdict, words))}


def _print_result(source: _Source, result: "PerplexityOutput", tokens: bool, words: "list[Surprisal]") -> None:
    greedy = " (greedy)" if getattr(result, "is_greedy", False) else ""
    terminal.write(
        f"{result.logprob:12.4f} {len(result.token_ids):7} {result.perplexity:11.3f}  {source.label}{greedy}\n"
    )
    if tokens:
        for text, logprob in zip(_token_texts(result), result.token_logprobs, strict=True):
            terminal.write(f"{logprob:12.4f} {'':19}    {text!r}\n")
    for word in words:
        terminal.write(f"{word.logprob:12.4f} {word.surprisal:14.3f} bits    {word.text!r}\n")
