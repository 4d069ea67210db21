"""Which tools a chat request may call, and the grammar that makes it."""

import json

from oddsmith.base import checks as check
from oddsmith.base.json_data import JsonObject
from oddsmith.decoding.schemas import schema_source
from oddsmith.errors import InvalidRequestError
from oddsmith.protocol.requests import AllowedTools, ChatRequest, Function, Tool
from oddsmith.sampling_params import StructuredOutputsParams
from oddsmith.text.tools import call_frame


def _arguments(function: Function) -> StructuredOutputsParams:
    schema = {"type": "object", **(function.parameters or {"properties": {}})}
    # A function cannot use an argument that it does not have.
    return StructuredOutputsParams(schema, disable_additional_properties=True)


def callable_functions(request: ChatRequest) -> dict[str, Function]:
    functions = {tool.function.name: tool.function for tool in request.tools or ()}
    if len(functions) < len(request.tools or ()):
        raise InvalidRequestError("Two tools have the same name. Give each its own.", "tools")
    choice = request.tool_choice
    if choice == "none":
        return {}
    if isinstance(choice, Tool | AllowedTools):
        check.require(functions, "tool_choice", "tool_choice needs tools.")
        named = [choice] if isinstance(choice, Tool) else choice.allowed_tools.tools
        names = [check.one_of("tool_choice", tool.function.name, functions) for tool in named]
        functions = {name: functions[name] for name in names}
    check.require(functions or not must_call(request), "tool_choice", "tool_choice needs tools.")
    return functions


def must_call(request: ChatRequest) -> bool:
    choice = request.tool_choice
    mode = choice.allowed_tools.mode if isinstance(choice, AllowedTools) else choice
    return mode not in (None, "none", "auto")


def tool_constraint(request: ChatRequest) -> StructuredOutputsParams | None:
    """A named tool gets just its arguments; "required" gets whole calls, to be parsed as those of "auto" are."""
    functions = callable_functions(request)
    if not must_call(request):
        return None
    if isinstance(request.tool_choice, Tool):
        return _arguments(functions[request.tool_choice.function.name])
    return StructuredOutputsParams(grammar="\n".join(["start: calls", *_call_rules(request)]))


def answer_or_calls(request: ChatRequest, answer: StructuredOutputsParams) -> StructuredOutputsParams:
    """A JSON format is for the answer, and the model may call a tool instead. Other constraints bind all text."""
    if not callable_functions(request) or not (answer.json is not None or answer.json_object):
        return answer
    rules = ["start: answer | calls", f"answer: %json {schema_source(answer)}", *_call_rules(request)]
    return StructuredOutputsParams(grammar="\n".join(rules))


def _call_rules(request: ChatRequest) -> list[str]:
    functions = callable_functions(request)
    rules = [
        "calls: call" if request.parallel_tool_calls is False else 'calls: call ("\\n" call)*',
        "call: " + " | ".join(f"call_{i}" for i in range(len(functions))),
    ]
    for i, function in enumerate(functions.values()):
        before, after = (json.dumps(text, ensure_ascii=False) for text in call_frame(function.name))
        rules += [
            f"call_{i}: {before} arguments_{i} {after}",
            f"arguments_{i}: %json {schema_source(_arguments(function))}",
        ]
    return rules


def tools_for_template(tools: list[Tool] | None) -> list[JsonObject] | None:
    return [{"type": tool.type, **tool.model_dump(exclude_unset=True)} for tool in tools] if tools else None
