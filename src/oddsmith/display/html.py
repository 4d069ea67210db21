"""Self-contained HTML. The templates escape every value."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from oddsmith.display.tokens import LEGEND, SHADES, Token, percent, printable

NOTEBOOK_TOKENS = 2000


class Passage(NamedTuple):
    caption: str
    tokens: Sequence[Token]


@functools.cache
def _templates() -> Any:
    import jinja2

    loader = jinja2.PackageLoader("oddsmith.display")
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters.update(percent=percent, printable=printable, repr=repr)
    environment.globals.update(SHADES=SHADES, LEGEND=LEGEND)
    return environment


def render(template: str, **values: Any) -> str:
    return str(_templates().get_template(f"{template}.html").render(**values))


def for_notebook(passages: Sequence[Passage], most: int = 20) -> str:
    return render("notebook", passages=passages[:most], more=max(0, len(passages) - most), longest=NOTEBOOK_TOKENS)
