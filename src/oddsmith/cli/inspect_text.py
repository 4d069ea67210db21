import os
from pathlib import Path
from typing import Annotated

import typer

from oddsmith.base.characters import readable
from oddsmith.base.files import read_text
from oddsmith.base.json_data import JsonObject
from oddsmith.cli import options, terminal
from oddsmith.config import EngineArgs
from oddsmith.display import html
from oddsmith.display.tokens import Token, least_expected
from oddsmith.errors import InvalidRequestError


def _table(tokens: list[Token], count: int, by_word: bool) -> list[list[str]]:
    own_columns = ["word", "prob", "bits"] if by_word else ["token", "prob", "rank", "most likely"]
    table = [["position", "after", *own_columns]]
    for before, token in least_expected(tokens, count):
        weakest = token.weakest
        details = [f"{token.bits:.2f}"] if by_word else [str(weakest.rank), weakest.expected]
        table.append([str(token.position), repr(before), repr(token.text), token.share, *details])
    return table


def _about_opening(added: list[str]) -> str:
    if added:
        return f"Scored behind {''.join(added)}, which is not part of the text."
    return "The first token has no score, since nothing comes before it."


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
    start_token: options.StartToken = False,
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
    added, unscored, result = score_text(local, content, 3 if alternatives is None else alternatives, start_token)
    summary = f"Perplexity {result.perplexity:.2f}, logprob {result.logprob:.2f}, over {len(result.token_ids)} tokens"
    opening = _about_opening([readable(local.tokenizer.token_bytes(token)) for token in added])
    if words:
        tokens = list(
            scored_words(content, score_words(local, content, start_token or added != local.tokenizer.opening_ids))
        )
    else:
        tokens = list(scored_tokens(window_scores(result), list(map(local.tokenizer.token_bytes, unscored))))
    table = _table(tokens, worst, words)

    terminal.print_shaded(tokens)
    terminal.write(f"\n{summary}\n{opening}\n")
    if worst:
        terminal.write("\nLeast expected:\n")
        terminal.print_table(table, right={0, 1, 3, 4})
    if page:
        content_of_page = {"summary": summary, "opening": opening, "tokens": tokens, "table": table, "by_word": words}
        terminal.write_page(page, html.render("inspect", title=model, heading="Least expected", **content_of_page))
