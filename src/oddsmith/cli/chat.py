import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Annotated

import typer

from oddsmith.base.files import read_text
from oddsmith.base.json_data import JsonObject
from oddsmith.cli import options
from oddsmith.cli.terminal import print_error, print_note
from oddsmith.config import EngineArgs
from oddsmith.errors import OddsmithError


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401  (Gives input() editing and history.)
    print_note("Ctrl-C stops a reply, /clear forgets the conversation, Ctrl-D leaves.")
    with suppress(EOFError):
        while True:
            yield input("> ")
    print_note("")


def _turns(message: str | None, interactive: bool) -> Iterable[str]:
    if message is not None:
        return [message]
    return filter(str.strip, _typed_lines() if interactive else read_text(None).split("\n"))


@options.with_flags(sampling=options.SAMPLING, engine=options.ENGINE_BESIDE_SAMPLING)
def chat(
    model: options.Model,
    message: Annotated[str | None, typer.Argument(help="Reply to this and leave.", show_default=False)] = None,
    system: Annotated[str | None, typer.Option(help="The system message.")] = None,
    reasoning_effort: Annotated[str | None, typer.Option(help="How much to think: none, low, medium or high.")] = None,
    as_json: options.AsJson = False,
    *,
    sampling: JsonObject,
    engine: JsonObject,
) -> None:
    """Talk to a model. With no MESSAGE, each line of input is a turn."""
    from oddsmith.cli.replies import reply
    from oddsmith.frontend.chat import ChatPrompt, ReplyOptions, chat_prompt
    from oddsmith.frontend.local import LocalEngine

    fields = options.sampling_fields(sampling)
    local = LocalEngine(EngineArgs(model, **engine))
    params = options.over_defaults(local.config.sampling_defaults, fields, None)
    opening = [] if system is None else [{"role": "system", "content": system}]

    def render(messages: list[JsonObject]) -> ChatPrompt:
        effort = ReplyOptions(reasoning_effort=reasoning_effort)
        return chat_prompt(local.tokenizer, messages, None, effort, add_generation_prompt=True)

    render([*opening, {"role": "user", "content": "Hello"}])  # A model with no template fails before anyone types.

    interactive, history = message is None and sys.stdin.isatty(), opening
    for line in _turns(message, interactive):
        if line.strip() == "/clear":
            history = opening
            continue
        asked = [*history, {"role": "user", "content": line}]
        try:
            output = reply(local, render(asked), params, as_json=as_json)
        except (OddsmithError, KeyboardInterrupt) as error:
            if not interactive:
                raise
            if isinstance(error, OddsmithError):
                print_error(error)
        else:
            history = [*asked, output.outputs[0].message or {"role": "assistant", "content": ""}]
