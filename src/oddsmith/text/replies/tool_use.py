"""Which tools a reply may call, or must."""

from collections.abc import Mapping
from typing import NamedTuple

from oddsmith.base import checks as check
from oddsmith.base.json_data import JsonObject
from oddsmith.base.json_schema import object_in
from oddsmith.text.messages import function_of

TOOL_MODES = ("none", "auto", "required")


class ToolUse(NamedTuple):
    functions: Mapping[str, JsonObject]
    """Those that can be called, by name."""
    is_required: bool = False
    is_named: bool = False
    """The one function is called for certain, so the model writes only its arguments."""
    is_parallel: bool = True

    @property
    def is_enforced(self) -> bool:
        """Whether a grammar writes the calls."""
        return self.is_required or any(function.get("strict") for function in self.functions.values())

    def parameters(self, name: str) -> JsonObject:
        return {"type": "object", **(object_in(self.functions[name], "parameters") or {"properties": {}})}


def read_tool_use(tools: object, choice: object, parallel: object) -> ToolUse:
    """Takes `tools`, `tool_choice` and `parallel_tool_calls`, in OpenAI's form."""
    listed = [function_of(check.mapping("tools", tool)) for tool in check.items("tools", tools or ())]
    listed = [function for function in listed if isinstance(function.get("name"), str)]
    functions = {check.text("tools", function["name"]): function for function in listed}
    check.require(len(functions) == len(listed), "tools", "Two tools have the same name. Give each its own.")
    is_parallel = parallel is None or check.boolean("parallel_tool_calls", parallel)

    is_named = isinstance(choice, Mapping) and choice.get("type") != "allowed_tools"
    mode = "auto" if choice is None else choice
    if isinstance(choice, Mapping):
        subset = {"mode": "required", "tools": [choice]} if is_named else choice.get("allowed_tools")
        subset = check.mapping("tool_choice", subset)
        check.require(functions, "tool_choice", "tool_choice needs tools.")
        named = [check.mapping("tool_choice", tool) for tool in check.items("tool_choice", subset.get("tools"))]
        names = [check.one_of("tool_choice", function_of(tool).get("name"), functions) for tool in named]
        mode, functions = subset.get("mode"), {name: functions[name] for name in names}
    if check.one_of("tool_choice", mode, TOOL_MODES) == "none":
        return ToolUse({})
    check.require(functions or mode == "auto", "tool_choice", "tool_choice needs tools.")
    return ToolUse(functions, mode == "required", is_named, is_parallel)
