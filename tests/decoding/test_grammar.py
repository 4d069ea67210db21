import functools
import json
import re

import jsonschema
import pydantic
import pytest
from helpers import first, run
from tiny_models import EOS

from oddsmith import GuidedDecodingParams, InvalidRequestError, SamplingParams, StructuredOutputsParams


class Verdict(pydantic.BaseModel):
    good: bool
    stars: int = pydantic.Field(ge=1, le=5)


def texts(llm, constraint, **params):
    params = {"n": 8, "seed": 0, "max_tokens": 300, **params}
    outputs = run(llm, "The", structured_outputs=StructuredOutputsParams(**constraint), **params).outputs
    assert {output.finish_reason for output in outputs} == {"stop"}
    return [output.text for output in outputs]


@pytest.mark.parametrize("form", [Verdict, Verdict.model_json_schema(), json.dumps(Verdict.model_json_schema())])
def test_json_schema(llm, form):
    for text in texts(llm, {"json": form, "disable_additional_properties": True}):
        jsonschema.validate(json.loads(text), {**Verdict.model_json_schema(), "additionalProperties": False})


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": "[0-9]{3}-[ab]+x"}, "[0-9]{3}-[ab]+x"),
        ({"choice": ["yes", 'a "no"', "🦉\n"]}, 'yes|a "no"|🦉\n'),
        ({"grammar": 'start: "(" start ")" | "x"'}, r"\(*x\)*"),
        ({"grammar": 'root ::= "a" [0-9] tail\ntail ::= "!" | "?"'}, r"a\d[!?]"),
        ({"json": {"const": [1, 2]}, "disable_any_whitespace": True}, r"\[1,2\]"),
        ({"json": {"const": [1, 2]}, "whitespace_pattern": r"\t"}, r"\[\t?1\t?,\t?2\t?\]"),
    ],
)
def test_other_constraints(llm, constraint, pattern):
    assert all(re.fullmatch(pattern, text) for text in texts(llm, constraint))


def test_json_object(llm):
    closing = {token: 9 for character in '"}' for token in llm.get_tokenizer().encode(character)}
    assert {type(json.loads(text)) for text in texts(llm, {"json_object": True}, logit_bias=closing)} == {dict}


def test_a_huge_integer_range(llm):
    schema = {"type": "integer", "minimum": 1, "maximum": 7000000000000}
    assert all(1 <= int(text) <= 7000000000000 for text in texts(llm, {"json": schema}))


@pytest.mark.parametrize("blank", ["\n", " "])
def test_whitespace_is_bounded(llm, blank):
    (token,) = llm.get_tokenizer().encode(blank)
    schema = {
        "type": "object",
        "properties": {"a": {"type": "boolean"}},
        "required": ["a"],
        "additionalProperties": False,
    }
    for text in texts(llm, {"json": schema}, logit_bias={token: 30}, max_tokens=120):
        assert json.loads(text)["a"] in (True, False)


def test_guided_decoding_is_the_same_thing(llm):
    guided = first(llm, "The", seed=0, guided_decoding=GuidedDecodingParams(regex="[a-z]{9}"))
    assert guided == first(llm, "The", seed=0, structured_outputs=StructuredOutputsParams(regex="[a-z]{9}"))


@pytest.mark.parametrize("params", [{"min_tokens": 50}, {"ignore_eos": True}])
def test_eos_is_put_off_until_the_grammar_is_finished(llm, params):
    assert set(texts(llm, {"regex": "1{1,6}"}, logit_bias={EOS: 50})) == {"1"}
    assert set(texts(llm, {"regex": "1{1,6}"}, logit_bias={EOS: 50}, **params)) == {"111111"}


def test_raw_logprobs_come_before_the_mask(llm):
    constrained = first(llm, "The", structured_outputs=StructuredOutputsParams(choice=["x"]), logprobs=-1)
    assert (constrained.logprobs.arrays.full[0] == first(llm, "The", logprobs=-1).logprobs.arrays.full[0]).all()


@pytest.mark.parametrize(
    ("constraint", "message"),
    [
        ({"regex": "([0-9"}, "regex that cannot be used"),
        ({"grammar": 'start: "a"\nstart: "b"'}, "grammar that cannot be used"),
        ({"json": {"$ref": "#"}}, "cannot be used"),
        ({"json": {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}}, "uniqueItems"),
        ({"json": functools.reduce(lambda inner, _: {"items": inner}, range(5000), {})}, "nested"),
        ({"json": '{"items":' * 100 + "{}" + "}" * 100}, "nested"),
        ({"json": '{"type": '}, "not valid JSON"),
        ({"regex": "a" * 300_000}, "max_grammar_bytes"),
        ({"choice": []}, "at least one"),
        ({}, "exactly one"),
        ({"regex": "a", "choice": ["a"]}, "got regex and choice"),
        ({"regex": "a", "disable_any_whitespace": True}, "applies to json"),
    ],
)
def test_bad_grammars_are_refused_whatever_came_before(llm, constraint, message):
    for _ in range(2):
        assert set(texts(llm, {"regex": "0"})) == {"0"}
        with pytest.raises(InvalidRequestError, match=message):
            texts(llm, constraint)


def test_a_matcher_that_fails_later_is_an_error_not_a_stop(llm):
    # After "x" the parser has more alternatives open than it allows.
    rules = "\n".join(f'r{i}: "y" "{i}"' for i in range(2500))
    grammar = f"start: /[wx]/ /[wx]/ /[wx]/ ({' | '.join(f'r{i}' for i in range(2500))})\n{rules}"
    params = [SamplingParams(structured_outputs=StructuredOutputsParams(grammar=grammar)), SamplingParams(seed=0)]
    failed, healthy = llm.generate(["The"] * 2, params, use_tqdm=False)
    assert failed.outputs[0].finish_reason == "error"
    assert failed.error.startswith("The grammar failed")
    assert healthy.outputs[0] == first(llm, "The", seed=0)


def test_compiled_grammars_are_cached(llm):
    compiled = llm._engine.frontend._compiler.grammars._compile
    before = compiled.cache_info().misses
    llm.generate(
        ["a", "b", "c"], SamplingParams(structured_outputs=StructuredOutputsParams(regex="cached")), use_tqdm=False
    )
    assert compiled.cache_info().misses == before + 1
