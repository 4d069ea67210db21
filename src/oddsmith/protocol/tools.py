"""Which tools a chat request may call, and the grammar that makes it."""

import json

from oddsmith.base import checks as check
from oddsmith.base.json_data import JsonObject
from oddsmith.decoding.grammar import schema_source
from oddsmith.errors import InvalidRequestError
from oddsmith.protocol.requests import ChatRequest, Function, Tool
from oddsmith.sampling_params import StructuredOutputsParams
from oddsmith.text.tools import call_frame


def _arguments(function: Function) -> StructuredOutputsParams:
    schema = {"type": "object", **(function.parameters or {"properties": {}})}
    # A function cannot use an argument that it does not have.
    return StructuredOutputsParams(schema, disable_additional_properties=True)


def tool_constraint(request: ChatRequest) -> StructuredOutputsParams | None:
    """A named tool gets just its arguments; "required" gets whole calls, to be parsed as those of "auto" are."""
    functions = {tool.function.name: tool.function for tool in request.tools or ()}
    if len(functions) < len(request.tools or ()):
        raise InvalidRequestError("Two tools have the same name. Give each its own.", "tools")
    choice = request.tool_choice
    if choice in (None, "none", "auto"):
        return None
    if not functions:
        raise InvalidRequestError("tool_choice needs tools.", "tool_choice")
    if isinstance(choice, Tool):
        return _arguments(functions[check.one_of("tool_choice", choice.function.name, functions)])
    rules = [
        "start: call" if request.parallel_tool_calls is False else 'start: call ("\\n" call)*',
        "call: " + " | ".join(f"call_{i}" for i in range(len(functions))),
    ]
    for i, function in enumerate(functions.values()):
        before, after = (json.dumps(text, ensure_ascii=False) for text in call_frame(function.name))
        rules += [
            f"call_{i}: {before} arguments_{i} {after}",
            f"arguments_{i}: %json {schema_source(_arguments(function))}",
        ]
    return StructuredOutputsParams(grammar="\n".join(rules))


def tools_for_template(tools: list[Tool] | None) -> list[JsonObject] | None:
    return [{"type": tool.type, **tool.model_dump(exclude_unset=True)} for tool in tools] if tools else None
