import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated, Any

import typer

from oddsmith.base.files import read_text
from oddsmith.cli import options
from oddsmith.cli.terminal import print_error, print_note
from oddsmith.errors import OddsmithError


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401  (Gives input() editing and history.)
    print_note("Ctrl-C stops a reply, /clear forgets the conversation, Ctrl-D leaves.")
    with suppress(EOFError):
        while True:
            yield input("> ")
    print_note("")


@options.with_flags(sampling=options.SAMPLING, engine=options.ENGINE)
def chat(
    model: options.Model,
    message: Annotated[str | None, typer.Argument(help="Reply to this and leave.", show_default=False)] = None,
    system: Annotated[str | None, typer.Option(help="The system message.")] = None,
    as_json: options.AsJson = False,
    *,
    sampling: dict[str, Any],
    engine: dict[str, Any],
) -> None:
    """Talk to a model. With no MESSAGE, each line of input is a turn."""
    from oddsmith.cli.replies import reply
    from oddsmith.frontend.prompts import CHAT_TOKENIZATION
    from oddsmith.llm_engine import LLMEngine

    fields = options.sampling_fields(sampling)
    llm_engine = LLMEngine(model, **engine)
    params = options.over_defaults(llm_engine._setup.sampling_defaults, fields, None)._for_chat()
    opening = [] if system is None else [{"role": "system", "content": system}]

    def render(history: list[dict[str, str]]) -> Any:
        return llm_engine.get_tokenizer().apply_chat_template(history, tokenize=False, add_generation_prompt=True)

    render([*opening, {"role": "user", "content": "Hello"}])  # A model with no template fails before anyone types.
    interactive = message is None and sys.stdin.isatty()
    lines = _typed_lines() if interactive else read_text(None).split("\n") if message is None else None
    history = opening
    for line in [str(message)] if lines is None else filter(str.strip, lines):
        if line.strip() == "/clear":
            history = opening
            continue
        asked = [*history, {"role": "user", "content": line}]
        try:
            output = reply(llm_engine, render(asked), params, as_json=as_json, tokenization_kwargs=CHAT_TOKENIZATION)
        except (OddsmithError, KeyboardInterrupt) as error:
            if not interactive:
                raise
            if isinstance(error, OddsmithError):
                print_error(error)
        else:
            history = [*asked, {"role": "assistant", "content": output.outputs[0].text}]
