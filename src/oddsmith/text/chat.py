"""Chat templates, rendered in a sandbox with the settings and helpers that Transformers gives them."""

import functools
import json
import os
import uuid
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from oddsmith.base import checks as check
from oddsmith.base.files import read_text
from oddsmith.base.json_data import JsonObject
from oddsmith.errors import InvalidRequestError, first_line
from oddsmith.text.tools import spell_out_tools

if TYPE_CHECKING:
    import jinja2


def read_template(template: object) -> str:
    """A template given as its text or as the path of a file."""
    source = check.text("chat_template", os.fspath(template) if isinstance(template, os.PathLike) else template)
    if os.path.isfile(source):
        return read_text(Path(source))
    return source if "{" in source else check.refuse("chat_template", source, "a Jinja template, or a file with one")


def render_chat(template: str | Mapping[str, str] | None, conversation: object, variables: Mapping[str, Any]) -> str:
    variables = {"tools": None, "documents": None, "add_generation_prompt": False, **variables}
    continues = check.boolean("continue_final_message", variables.pop("continue_final_message", False))
    if check.boolean("add_generation_prompt", variables["add_generation_prompt"]) and continues:
        raise InvalidRequestError("continue_final_message needs add_generation_prompt=False.", "continue_final_message")
    content_format = variables.pop("content_format", "auto")
    check.one_of("chat_template_content_format", content_format, ("auto", "string", "openai"))
    if isinstance(template, Mapping):
        template = template.get("tool_use" if variables["tools"] and "tool_use" in template else "default")
    if not template:
        raise InvalidRequestError(
            "This model has no chat template. Pass chat_template, or give it a plain prompt.", "chat_template"
        )
    messages = [_message(message) for message in check.items("messages", conversation)]
    if not messages:
        check.refuse("messages", messages, "a list of at least one message")
    if "tools" not in template:
        messages = spell_out_tools(messages, variables["tools"])
    if variables["documents"] and "documents" not in template:
        raise InvalidRequestError(
            "This model's chat template does not use documents. Put them in a message.", "documents"
        )
    # A marker shows where the last message ends, and whether the template trims the space before that.
    marker = uuid.uuid4().hex
    if continues:
        messages[-1]["content"] += f"{marker} "
    if content_format == "openai":
        messages = [{**message, "content": [{"type": "text", "text": message["content"]}]} for message in messages]
    text = _render(template, messages, variables)
    if not continues:
        return text
    before, found, after = text.rpartition(marker)
    if not found:
        raise InvalidRequestError("The chat template leaves out the message to continue.", "continue_final_message")
    return before if after.startswith(" ") else before.rstrip()


def _message(given: object) -> JsonObject:
    """OpenAI's form of a message as templates expect it: one string of content, and parsed tool arguments."""
    if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
        check.refuse("messages", given, 'dicts with a "role" and a "content"')
    message = dict(given)
    if message.get("content") is None and not message.get("tool_calls"):
        check.refuse("messages", given, 'dicts with a "role" and a "content"')
    message["content"] = message_text(message)
    if message.get("tool_calls") is not None:
        message["tool_calls"] = [_tool_call(call) for call in check.items("messages", message["tool_calls"])]
    return message


def message_text(message: Mapping[str, Any]) -> str:
    content = message.get("content")
    parts = [content or ""] if isinstance(content, str | None) else check.items("messages", content)
    return "\n".join(map(_text_of, parts))


def _text_of(part: object) -> str:
    if isinstance(part, Mapping) and part.get("type") == "text":
        part = part.get("text")
    elif not isinstance(part, str):
        check.refuse("messages", part, 'text, or parts of type "text"')
    return check.text("messages", part)


def _tool_call(call: Any) -> Any:
    try:
        arguments = call["function"]["arguments"]
        parsed = json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
    except (KeyError, TypeError, ValueError, RecursionError):
        check.refuse("messages", call, "tool calls whose function has JSON arguments")
    return {**call, "function": {**call["function"], "arguments": parsed}}


def _render(template: str, messages: list[JsonObject], variables: Mapping[str, Any]) -> str:
    compiled = compile_template(template)
    try:
        return compiled.render({**variables, "messages": messages})
    except Exception as error:  # A template is a program, and can fail in any way.
        raise InvalidRequestError(f"The chat template refused the messages: {first_line(error)}", "messages") from error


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
