"""What the format of a reply adds to a request's controls: a grammar around its own, and a limit on thinking."""

from typing import NamedTuple

from oddsmith.base import checks as check
from oddsmith.decoding.call_grammar import calls_rule
from oddsmith.decoding.grammar import ANSWER
from oddsmith.decoding.lark import ANY_TEXT, LarkWriter
from oddsmith.decoding.thinking import ThinkingBudget
from oddsmith.sampling_params import SamplingParams, StructuredOutputsParams, constraint_of
from oddsmith.text.replies.syntax import Stage
from oddsmith.text.replies.turn import Turn
from oddsmith.text.tokenizer import Tokenizer

_LINE_BREAKS = r"/\n{1,2}/?"


class Framing(NamedTuple):
    grammar: str | None = None
    """Lark for the whole reply. It may refer to the request's own constraint."""
    budget: ThinkingBudget | None = None


UNFRAMED = Framing()


def framing_of(turn: Turn, params: SamplingParams, tokenizer: Tokenizer) -> Framing:
    constraint, budget = constraint_of(params), _budget(turn, params.thinking_token_budget, tokenizer)
    if budget and (constraint or turn.tools.is_enforced):
        budget = None if turn.stage is Stage.ANSWERING else budget._replace(only_leads=True)
    return Framing(_grammar(turn, constraint), budget)


def _budget(turn: Turn, tokens: int | None, tokenizer: Tokenizer) -> ThinkingBudget | None:
    thinking, controls = turn.format.thinking, turn.format.controls
    unknown = "thinking_token_budget needs a model that thinks. Leave it out, or name the format with reasoning_parser."
    check.require(thinking or tokens is None, "thinking_token_budget", unknown)
    tokens = tokens if turn.may_think else 0
    if thinking is None or tokens is None:
        return None
    return ThinkingBudget.of(thinking, controls, tokenizer, tokens, is_open=turn.stage is Stage.THINKING)


def _grammar(turn: Turn, constraint: StructuredOutputsParams | None) -> str | None:
    if not (constraint or turn.tools.is_enforced):
        return None
    lark, thinking = LarkWriter(turn.format.controls), turn.format.thinking
    start = _answer_or_calls(lark, turn, constraint)
    if thinking and turn.stage is not Stage.ANSWERING:
        thought = f"{lark.text_through(thinking.closing)} {lark.literal(thinking.resumption) or _LINE_BREAKS}"
        if turn.stage is Stage.FRESH:
            thought = f"({lark.at_once(thinking.opening)} {thought})?"
        start = f"{thought} ({start})"
    return None if start == ANSWER else lark.source(start)


def _answer_or_calls(lark: LarkWriter, turn: Turn, constraint: StructuredOutputsParams | None) -> str:
    """A JSON format is for the answer, and the model may call a tool instead. Other constraints bind all text."""
    tools = turn.tools
    check.require(
        not (constraint and tools.is_required), "tool_choice", "A forced tool call cannot go with structured outputs."
    )
    opening = "" if turn.stage is Stage.ANSWERING else lark.literal(turn.format.answer_opening)
    answer = f"{opening} {ANSWER if constraint else ANY_TEXT}".strip()
    if tools.is_named:
        (name,) = tools.functions
        return f"{opening} {lark.arguments(tools.parameters(name))}"
    if not tools.functions or (constraint and not constraint.is_json):
        return answer
    unknown = "No grammar is known for the calls of this model's response_template. Set tool_call_parser."
    check.require(turn.format.calls, "tools", unknown)
    follows_text = not (constraint or tools.is_required or opening)
    calls = calls_rule(lark, turn.format.calls_in_prompts, tools, after_text=follows_text)
    return calls if tools.is_required else f"{answer} | {calls}"
