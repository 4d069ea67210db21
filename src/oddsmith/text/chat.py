"""Chat templates, rendered in a sandbox with the settings and helpers that Transformers gives them."""

import functools
import json
import os
import uuid
from collections.abc import Callable, Mapping
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from oddsmith.base import checks as check
from oddsmith.base.files import read_text
from oddsmith.errors import InvalidRequestError, first_line
from oddsmith.text.fitting import fit
from oddsmith.text.messages import Chat, read_chat
from oddsmith.text.replies.syntax import CallSyntax

if TYPE_CHECKING:
    import jinja2

# For each content format, whether a message's content is given as a list of parts, in the order to try.
_AS_PARTS = {"auto": (False, True), "string": (False,), "openai": (True,)}


def read_template(template: object) -> str:
    """A template given as its text or as the path of a file."""
    source = check.text("chat_template", os.fspath(template) if isinstance(template, os.PathLike) else template)
    if os.path.isfile(source):
        return read_text(Path(source))
    return source if "{" in source else check.refuse("chat_template", source, "a Jinja template, or a file with one")


def choose_template(templates: str | Mapping[str, str] | None, tools: object) -> str:
    """A model may have one for tools, beside its default."""
    if isinstance(templates, Mapping):
        return templates.get("tool_use" if tools and "tool_use" in templates else "default") or ""
    return templates or ""


def render_chat(
    template: str,
    conversation: object,
    variables: Mapping[str, Any],
    syntax: CallSyntax,
    mark: Callable[[Any], Any] | None,
) -> str:
    """`mark` is applied to the messages and the tools, once they have been read."""
    variables = {"tools": None, "documents": None, "add_generation_prompt": False, **variables}
    continues = check.boolean("continue_final_message", variables.pop("continue_final_message", False))
    if check.boolean("add_generation_prompt", variables["add_generation_prompt"]) and continues:
        raise InvalidRequestError("continue_final_message needs add_generation_prompt=False.", "continue_final_message")
    content_format = variables.pop("content_format", "auto")
    check.one_of("chat_template_content_format", content_format, _AS_PARTS)
    if not template:
        raise InvalidRequestError(
            "This model has no chat template. Pass chat_template, or give it a plain prompt.", "chat_template"
        )
    chat = read_chat(conversation, variables["tools"], syntax)
    if mark:
        chat = chat._replace(messages=mark(chat.messages), tools=mark(chat.tools))
    if variables["documents"] and "documents" not in template:
        raise InvalidRequestError(
            "This model's chat template does not use documents. Put them in a message.", "documents"
        )
    chat, render = _fitted(chat, compile_template(template), variables, content_format)
    return _continued(chat, render) if continues else render(chat)


def _fitted(
    chat: Chat, template: "jinja2.Template", variables: Mapping[str, object], content_format: str
) -> tuple[Chat, Callable[[Chat], str]]:
    """The chat as the template can show it, and the way to render it. Some templates read only lists of parts."""
    faults = []
    for as_parts in _AS_PARTS[content_format]:
        render = functools.partial(_render, template, variables, as_parts)
        try:
            return fit(chat, render), render
        except InvalidRequestError as fault:
            faults.append(fault)
    raise faults[0]


def _continued(chat: Chat, render: Callable[[Chat], str]) -> str:
    """A marker shows where the last message ends, and whether the template trims the space before that."""
    *earlier, last = chat.messages
    marker = uuid.uuid4().hex
    text = render(chat._replace(messages=[*earlier, {**last, "content": f"{last['content']}{marker} "}]))
    before, found, after = text.rpartition(marker)
    if not found:
        raise InvalidRequestError("The chat template leaves out the message to continue.", "continue_final_message")
    return before if after.startswith(" ") else before.rstrip()


def _render(template: "jinja2.Template", variables: Mapping[str, object], as_parts: bool, chat: Chat) -> str:
    messages = chat.messages
    if as_parts:
        messages = [{**message, "content": [{"type": "text", "text": message["content"]}]} for message in messages]
    try:
        return template.render({**variables, "messages": messages, "tools": chat.tools})
    except Exception as error:  # A template is a program, and can fail in any way.
        reason = first_line(error).encode(errors="replace").decode()
        raise InvalidRequestError(f"The chat template refused the messages: {reason}", "messages") from error


@functools.lru_cache(maxsize=16)
def literal_text(template: str) -> str:
    """All that a template may write of itself, without its comments and its code."""
    from jinja2 import nodes

    tree = _parsed(template)
    strings = [node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str)]
    return "\0".join([*(node.data for node in tree.find_all(nodes.TemplateData)), *strings])


@functools.lru_cache(maxsize=16)
def variables_of(template: str) -> frozenset[str]:
    from jinja2 import nodes

    return frozenset(node.name for node in _parsed(template).find_all(nodes.Name))


def _parsed(template: str) -> "jinja2.nodes.Template":
    return compile_template(template).environment.parse(template)


@functools.lru_cache(maxsize=16)
def compile_template(template: str) -> "jinja2.Template":
    import jinja2.ext
    import jinja2.sandbox

    class GenerationTag(jinja2.ext.Extension):
        """Marks an assistant's words for training, and renders as its body."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[GenerationTag, jinja2.ext.loopcontrols]
    )
    # Jinja's own filter escapes HTML and sorts keys.
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    environment.globals.update(raise_exception=raise_exception, strftime_now=lambda form: datetime.now().strftime(form))
    try:
        return environment.from_string(template)
    except (jinja2.TemplateError, RecursionError, SyntaxError) as error:
        raise InvalidRequestError(f"chat_template is not valid Jinja: {first_line(error)}", "chat_template") from error
