import itertools
import json
import math
import os
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from oddsmith.base.files import read_lines
from oddsmith.base.json_data import JsonObject
from oddsmith.cli import options, terminal
from oddsmith.display import html
from oddsmith.errors import InvalidRequestError

_Side = Annotated[
    str, typer.Argument(help="A Hugging Face id, a folder, a GGUF file or a server's URL.", show_default=False)
]
_OPTION_HELP = "KEY=VALUE for this side: an engine option; or for a URL, model or top_k. Repeatable."


def _keywords(pairs: list[str] | None) -> JsonObject:
    keywords = {}
    for pair in pairs or ():
        key, equals, value = pair.partition("=")
        if not equals:
            raise InvalidRequestError(f"An option must be KEY=VALUE, such as quantization=int8; got {pair!r}.")
        keywords[key := key.replace("-", "_")] = value
        with suppress(ValueError):
            keywords[key] = json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
    return keywords


def _figures(result: JsonObject) -> list[tuple[str, str]]:
    def figure(key: str) -> str:
        bound = "at least " if key in result["lower_bounds"] else ""
        return f"{bound}{result[key]:.4g}"

    added = "".join(result["added_tokens"])
    opening = f"behind {added}" if added else "after the text's first"
    return [
        ("A", result["a"]),
        ("B", result["b"]),
        ("Tokens", f"{result['tokens']}, {opening}"),
        ("Mean KL(A || B)", f"{figure('mean_kl')} nats"),
        ("Worst KL", figure("max_kl")),
        (
            "Largest logprob difference",
            f"{figure('max_logprob_diff')} in the text; {figure('max_logprob_diff_any_token')} for any token",
        ),
        ("Top-1 agreement", f"{result['top1_agreement']:.2%}"),
        ("Perplexity", f"A {result['perplexity_a']:.4f}, B {result['perplexity_b']:.4f}"),
    ]


def _worst(result: JsonObject) -> list[list[str]]:
    rows = [["position", "KL", "after", "token", "logprob A", "logprob B", "top A", "top B"]]
    for one in result["worst"]:
        token = repr(one["token"]) if one["token"] == one["text"] else f"{one['token']!r} of {one['text']!r}"
        rows.append([str(one["position"]), f"{one['kl']:.3g}", repr(one["before"][-28:]), token])
        rows[-1] += [f"{one['logprob_a']:.4f}", f"{one['logprob_b']:.4f}", repr(one["top_a"]), repr(one["top_b"])]
    return rows


def compare(
    a: _Side,
    b: _Side,
    source: Annotated[Path, typer.Option("--input", help="The text; - for standard input.")],
    a_option: Annotated[list[str] | None, typer.Option("-a", "--a-option", help=_OPTION_HELP)] = None,
    b_option: Annotated[list[str] | None, typer.Option("-b", "--b-option", help=_OPTION_HELP)] = None,
    api_key: Annotated[str | None, typer.Option(help="For a URL. Or set ODDSMITH_API_KEY.")] = None,
    window: Annotated[int | None, typer.Option(min=2, help="The context for a long text; 2048 by default.")] = None,
    worst: Annotated[int, typer.Option(min=0, help="How many of the worst positions to list.")] = 10,
    max_kl: Annotated[float | None, typer.Option(min=0, help="Exit with 3 if the mean KL is above this.")] = None,
    start_token: options.StartToken = False,
    as_json: options.AsJson = False,
    page: options.Html = None,
) -> None:
    """Measure how far two models, or two settings of one, disagree on the same tokens."""
    from oddsmith.analysis import compare as comparison

    if max_kl is not None and math.isnan(max_kl):
        raise InvalidRequestError("--max-kl must be a number.")
    if api_key and not (comparison.is_url(a) or comparison.is_url(b)):
        raise InvalidRequestError("--api-key is for a URL, and neither side is one.")
    terminal.check_page(page, source)
    key = {"api_key": api_key or os.environ.get("ODDSMITH_API_KEY")}
    first, second = (
        (name, (key if comparison.is_url(name) else {}) | _keywords(given))
        for name, given in ((a, a_option), (b, b_option))
    )
    parts = read_lines(None if str(source) == "-" else source, longest=1 << 16)
    if not (start := next(parts, "")):
        raise InvalidRequestError(f"{source} is empty, so there is nothing to compare.")
    result = {
        name: " ".join([side, *(o for o in given or () if not o.startswith(("api", "hf_token", "hf-token")))])
        for name, side, given in (("a", a, a_option), ("b", b, b_option))
    }
    figures = result | comparison.compare(first, second, itertools.chain([start], parts), window, worst, start_token)
    _report(figures, as_json, page)
    if max_kl is not None and (mean := float(figures["mean_kl"])) > max_kl:
        terminal.print_error(f"The mean KL, {mean:.4g}, is above --max-kl {max_kl:g}.")
        raise typer.Exit(3)


def _report(result: JsonObject, as_json: bool, page: Path | None) -> None:
    caveat = result["top_k"] and (
        f'The server gives only its top {result["top_k"]}, so each KL and each "at least" is a lower bound.'
    )
    if as_json:
        terminal.print_json({key: None if value == math.inf else value for key, value in result.items()})
    else:
        terminal.write("".join(f"{name:28}{value}\n" for name, value in _figures(result)))
        terminal.write(f"\n{caveat}\n" if caveat else "")
        if result["worst"]:
            terminal.write("\n")
            terminal.print_table(_worst(result), right={0, 1, 2, 4, 5})
    if page:
        content = {"figures": _figures(result), "caveat": caveat, "result": result, "table": _worst(result)}
        terminal.write_page(page, html.render("compare", title="Comparison", heading="Worst positions", **content))
