"""What a reply's grammar admits, the parser reads back, and jsonschema accepts."""

import enum
import functools
import json
import random

import jsonschema
import numpy as np
import pydantic
import pytest
from reply_families import (
    CALLS,
    FAMILIES,
    TOOLS,
    VOCAB_SIZE,
    essence,
    function,
    ours,
    parsed,
    prompt_for,
    replies,
    saying,
    spelled,
    stop_ids,
    written,
)

from oddsmith import GenerationError, InvalidRequestError, SamplingParams, StructuredOutputsParams
from oddsmith.decoding.framing import framing_of
from oddsmith.decoding.grammar import GrammarCompiler

STRICT = [{**tool, "function": tool["function"] | {"strict": True}} for tool in TOOLS]
ANSWER = {"type": "object", "properties": {"wet": {"type": "boolean"}}, "required": ["wet"]}


class Unit(enum.StrEnum):
    metric = "metric"
    odd = "it's 7"


class Place(pydantic.BaseModel):
    name: str
    floor: int | None = None


class Trip(pydantic.BaseModel):
    unit: Unit
    code: str = pydantic.Field(pattern="^[0-9]{2}$")
    stops: list[Place]
    note: str | None
    home: Place | None = None
    either: int | str = 0
    flag: bool = False


TRIP = {"type": "function", "function": {"name": "plan-trip", "parameters": Trip.model_json_schema()}}
WAIT = {"type": "function", "function": {"name": "wait"}}


@functools.cache
def compiler(name):
    return GrammarCompiler(ours(name), VOCAB_SIZE, stop_ids(name), 1 << 20)


def matcher_for(name, prompt, constraint=None):
    framing = framing_of(prompt.turn, SamplingParams(structured_outputs=constraint), ours(name))
    return compiler(name).compile(constraint, "tools", framing.grammar).fork()


def allowed(matcher):
    return np.flatnonzero(np.unpackbits(np.frombuffer(matcher.allowed(), np.uint8), bitorder="little")).tolist()


def admits(name, prompt, ids, constraint=None):
    """In any tokenization: where it forces text, a mask offers only the usual one."""
    matcher = matcher_for(name, prompt, constraint)
    try:
        for token in ids[:-1]:
            matcher.consume(token)
    except GenerationError:
        return False
    return ids[-1] in allowed(matcher)


def random_reply(name, matcher, rng):
    """It leans to markers and punctuation, which close things and which could confuse the parser."""
    tokenizer, ids = ours(name), []
    markers = [*range(400, len(tokenizer)), *stop_ids(name), *spelled("\"']}")]
    endings = ["</parameter>", "</think>", "<tool_call>", "</function>\n</tool_call>", '{"name": "']
    planned = []
    while not ids or ids[-1] not in stop_ids(name):
        options = allowed(matcher)
        if not planned and rng.random() < 0.15:
            planned = spelled(rng.choice(endings))
        if planned and planned[0] not in options:
            planned = []
        preferred = [token for token in markers if token in options] if rng.random() < 0.3 else []
        ids.append(planned.pop(0) if planned else rng.choice(preferred or options))
        if ids[-1] not in stop_ids(name):
            matcher.consume(ids[-1])
    return ids


@pytest.mark.parametrize("name", FAMILIES)
def test_a_familys_own_way_of_writing_is_admitted(name):
    for message, (_, _, calls) in replies(name):
        ids = written(name, message)
        assert admits(name, prompt_for(name, tools=STRICT), ids)
        assert admits(name, prompt_for(name, tool_choice="required"), ids) == bool(calls)
        assert admits(name, prompt_for(name), ids, StructuredOutputsParams(ANSWER)) == bool(calls)
    for wrong in ({"days": 2}, {"city": "Oslo", "days": "two"}, {"city": "Oslo", "hour": 1}):
        assert not admits(name, prompt_for(name, tools=STRICT), written(name, saying("", [("weather", wrong)], "Hm.")))


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize(
    ("constraint", "text"),
    [
        ({"json": ANSWER}, '{"wet": true}'),
        ({"regex": "[a-z]+"}, "wet"),
        ({"choice": ["wet", "dry"]}, "wet"),
        ({"grammar": 'root ::= "w" "et"'}, "wet"),
    ],
)
def test_a_constraint_binds_the_answer_and_not_the_thinking(name, constraint, text):
    constraint, prompt = StructuredOutputsParams(**constraint), prompt_for(name)
    assert admits(name, prompt, written(name, saying(text, (), "Let me see: {7")), constraint)
    assert not admits(name, prompt, written(name, saying("7", (), "Let me see.")), constraint)


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("mode", ["required", "strict", "named", "beside JSON"])
def test_whatever_the_grammar_admits_parses_and_fits(name, mode):
    tools = [{**tool, "function": tool["function"] | {"strict": mode == "strict"}} for tool in (TRIP, WAIT, *TOOLS)]
    schemas = {tool["function"]["name"]: tool["function"].get("parameters", {"const": {}}) for tool in tools}
    prompt = prompt_for(name, tools=tools, tool_choice={"required": "required", "named": TRIP}.get(mode))
    constraint = StructuredOutputsParams(ANSWER) if mode == "beside JSON" else None
    rng = random.Random(name + mode)
    for _ in range(4):
        ids = random_reply(name, matcher_for(name, prompt, constraint), rng)
        _, content, calls = essence(parsed(ours(name), prompt, ids, structured_outputs=constraint))
        for called, arguments in calls:
            jsonschema.validate(arguments, schemas[called])
        if mode in ("required", "named"):
            assert (bool(calls), content) == (True, ""), ours(name).decode(ids)
        elif constraint and not calls:
            jsonschema.validate(json.loads(content), ANSWER)


def test_one_call_unless_they_may_be_parallel():
    ids = written("qwen3", saying("", CALLS, "Hm."))
    assert not admits("qwen3", prompt_for("qwen3", tool_choice="required", parallel_tool_calls=False), ids)


@pytest.mark.parametrize(
    ("tool", "message"),
    [
        (function("two words", {}), "named with letters"),
        (function("f", {"a b": {}}), "named with letters"),
        (function("f", {f"p{number}": {} for number in range(257)}), "at most 256"),
        ({"type": "function", "function": {"name": "f", "parameters": {"minProperties": 1}}}, "'minProperties' at"),
    ],
)
def test_what_a_syntax_cannot_enforce_is_refused(tool, message):
    with pytest.raises(InvalidRequestError, match=message):
        matcher_for("qwen3_5", prompt_for("qwen3_5", tools=[tool], tool_choice="required"))
