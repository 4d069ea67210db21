"""Schemas that are valid are taken, and stay satisfiable."""

import enum
import fractions
import json
import pathlib
import random
import uuid
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from helpers import first, run

from oddsmith import StructuredOutputsParams


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"


@pytest.mark.parametrize(
    "kind",
    [
        set[Colour],
        pydantic.UUID4,
        pathlib.Path,
        bytes,
        pydantic.Base64Bytes,
        pydantic.SecretStr,
        pydantic.IPvAnyAddress,
        fractions.Fraction,
        dict[Colour, bool],
        Annotated[dict[uuid.UUID, bool], pydantic.Field(max_length=1)],
        Annotated[Cat | Dog, pydantic.Field(discriminator="kind")],
    ],
    ids=lambda kind: str(kind)[:40],
)
def test_pydantic_parses_what_its_schema_allows(llm, kind):
    model = pydantic.create_model("Model", format=(kind, ...))
    constraint = StructuredOutputsParams(model, disable_additional_properties=True, disable_any_whitespace=True)
    closing = {token: 6 for character in '"]}' for token in llm.get_tokenizer().encode(character)}
    for output in run(
        llm, "The", structured_outputs=constraint, logit_bias=closing, n=4, seed=0, max_tokens=400
    ).outputs:
        model.model_validate_json(output.text)


def test_what_is_not_enforced_is_logged(llm, caplog):
    first(llm, "The", structured_outputs={"json": {"type": "string", "format": "postcode"}})
    assert "'postcode' is not enforced" in caplog.text


def schema_for(value, rng, definitions, depth=0):
    """A random schema that the value fits, spread over parts that each know only some of its members."""
    if not isinstance(value, dict):
        return {"const": value}
    listed = rng.sample(list(value), rng.randint(0, len(value)))
    schema = {"type": "object", "required": rng.sample(list(value), rng.randint(0, len(value)))}
    if listed or rng.random() < 0.5:
        schema["properties"] = {name: schema_for(value[name], rng, definitions, depth + 1) for name in listed}
    if depth < 2 and (keyword := rng.choice([None, "allOf", "anyOf", "$ref"])):
        parts = [schema_for(value, rng, definitions, depth + 1) for _ in range(2)]
        if keyword == "$ref":
            definitions[name := f"part{len(definitions)}"] = parts[0]
        combination = {keyword: f"#/$defs/{name}" if keyword == "$ref" else parts}
        return rng.choice([combination, schema | combination])
    return schema


@pytest.mark.parametrize("seed", range(60))
def test_closing_objects_leaves_a_schema_satisfiable(llm, seed):
    value, definitions = {"a": 1, "b": {"c": 2, "d": 3}}, {}
    schema = schema_for(value, random.Random(seed), definitions) | {"$defs": definitions}
    jsonschema.validate(value, schema)
    constraint = StructuredOutputsParams(schema, disable_additional_properties=True, disable_any_whitespace=True)
    closing = {token: 20 for character in '"}' for token in llm.get_tokenizer().encode(character)}
    output = first(llm, "The", structured_outputs=constraint, logit_bias=closing, seed=0, max_tokens=400)
    jsonschema.validate(json.loads(output.text), schema)


def test_an_object_that_needs_more_members_than_it_names_stays_open(llm):
    schema = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"], "minProperties": 2}
    constraint = StructuredOutputsParams(schema, disable_additional_properties=True, disable_any_whitespace=True)
    assert first(llm, "The", structured_outputs=constraint, seed=0).text.startswith('{"a":1,"')


def test_an_object_in_several_parts_is_closed_as_a_whole(llm):
    parts = [{"properties": {name: {"const": 1}}, "required": [name]} for name in "ab"]
    constraint = StructuredOutputsParams({"type": "object", "allOf": parts}, disable_additional_properties=True)
    (comma,) = llm.get_tokenizer().encode(",")
    output = first(llm, "The", structured_outputs=constraint, logit_bias={comma: 30}, seed=0, max_tokens=200)
    assert json.loads(output.text) == {"a": 1, "b": 1}
