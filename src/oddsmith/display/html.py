"""Self-contained HTML. The templates escape every value."""

import functools
from typing import TYPE_CHECKING

from oddsmith.display.shades import SHADES
from oddsmith.display.tokens import printable

if TYPE_CHECKING:
    import jinja2


@functools.cache
def _templates() -> "jinja2.Environment":
    import jinja2

    loader = jinja2.PackageLoader("oddsmith.display")
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters.update(printable=printable)
    environment.globals.update(SHADES=SHADES)
    return environment


def render(template: str, **values: object) -> str:
    return str(_templates().get_template(f"{template}.html").render(**values))
