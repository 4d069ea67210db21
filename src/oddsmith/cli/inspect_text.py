import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from oddsmith.base.files import read_text
from oddsmith.base.json_data import JsonObject
from oddsmith.cli import options, terminal
from oddsmith.config import EngineArgs
from oddsmith.display import html
from oddsmith.display.tokens import Token, least_expected, percent
from oddsmith.errors import InvalidRequestError

if TYPE_CHECKING:
    from oddsmith.outputs import Surprisal


def _token_table(tokens: list[Token], count: int) -> list[list[str]]:
    table = [["position", "after", "token", "prob", "rank", "most likely"]]
    for position, before, token in least_expected(tokens, count):
        share = percent(token.logprob or 0)
        table.append([str(position), repr(before), repr(token.text), share, str(token.rank), token.expected])
    return table


def _word_table(text: str, words: "list[Surprisal]", count: int) -> list[list[str]]:
    table = [["position", "after", "word", "prob", "bits"]]
    for position, word in sorted(enumerate(words), key=lambda numbered: numbered[1].logprob)[:count]:
        before = text[max(0, word.start - 28) : word.start]
        table.append([str(position), repr(before), repr(word.text), percent(word.logprob), f"{word.surprisal:.2f}"])
    return table


@options.with_flags(engine=options.ENGINE)
def inspect(
    model: options.Model,
    text: Annotated[str | None, typer.Argument(help="Or --file, or standard input.", show_default=False)] = None,
    file: Annotated[Path | None, typer.Option(help="Read the text from this file.")] = None,
    worst: Annotated[int, typer.Option(min=0, help="How many of the least expected tokens to list.")] = 10,
    alternatives: Annotated[
        int | None, typer.Option(min=0, max=20, help="How many to show for each; 3 by default.")
    ] = None,
    words: Annotated[bool, typer.Option("--words", help="Shade and list words, in place of tokens.")] = False,
    page: options.Html = None,
    *,
    engine: JsonObject,
) -> None:
    """Show a text with each token shaded by how much it surprised the model."""
    from oddsmith.analysis.scoring import score_text
    from oddsmith.analysis.surprisal import score_words
    from oddsmith.display.scores import scored_tokens
    from oddsmith.display.words import scored_words
    from oddsmith.frontend.local import LocalEngine
    from oddsmith.outputs import window_scores

    if file and text is not None:
        raise InvalidRequestError("Give a text or --file, not both.")
    if words and alternatives is not None:
        raise InvalidRequestError("Only tokens have --alternatives, so it cannot go with --words.")
    terminal.check_page(page, file)
    if text and os.path.isfile(text):
        terminal.print_note(f"Inspecting {text!r} as it stands. To read the file of that name, use --file.")
    if file:
        content = read_text(file)
    else:
        (content,) = options.texts_or_stdin(None if text is None else [text])
    if not content:
        raise InvalidRequestError(f"{file or 'The text'} is empty, so there is nothing to inspect.")
    local = LocalEngine(EngineArgs(model, **engine))
    result = score_text(local, content, 3 if alternatives is None else alternatives)
    summary = f"Perplexity {result.perplexity:.2f}, logprob {result.logprob:.2f}, over {len(result.token_ids)} tokens"
    if words:
        surprisals = score_words(local, content)
        tokens, table = list(scored_words(content, surprisals)), _word_table(content, surprisals, worst)
    else:
        tokens = list(scored_tokens(window_scores(result)))
        table = _token_table(tokens, worst)

    terminal.print_shaded(tokens)
    terminal.write(f"\n{summary}\n")
    if worst:
        terminal.write("\nLeast expected:\n")
        terminal.print_table(table, right={0, 1, 3, 4})
    if page:
        content_of_page = {"summary": summary, "tokens": tokens, "table": table, "by_word": words}
        terminal.write_page(page, html.render("inspect", title=model, heading="Least expected", **content_of_page))
