import functools
import json
import random
import re
import shutil

import jsonschema
import pydantic
import pytest
import tokenizers
from helpers import first, run
from tiny_models import EOS, TOKENS, byte_level_tokenizer, save_tokenizer

from oddsmith import LLM, GuidedDecodingParams, InvalidRequestError, SamplingParams, StructuredOutputsParams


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
        ({"regex": r"a\\"}, r"a\\"),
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
        ({"regex": "([0-9"}, r"regex that cannot be used: unclosed character class, at '\[0-9'\.$"),
        ({"regex": "é" * 400 + "(abc"}, r"used: unclosed group, at '\(abc'\.$"),
        ({"regex": r"\bcat"}, r"used: word boundaries, such as \\b, are not supported\.$"),
        ({"regex": "a^b"}, r"used: \^ and \$ can stand only at the ends of a pattern\.$"),
        ({"json": {"type": "string", "pattern": "a\n(b"}}, r"used: unclosed group, at '\(b'\.$"),
        ({"grammar": "start: /a)/"}, r"used: unopened group, at '\)'\.$"),
        ({"regex": "a\\"}, "ends in a backslash"),
        ({"regex": "a\\\\\\"}, "ends in a backslash"),
        ({"json": {"items": {"type": "string", "pattern": "a\\"}}}, "ends in a backslash"),
        ({"json": {"patternProperties": {"a\\": {}}}}, "ends in a backslash"),
        ({"grammar": 'start: "a"\nstart: "b"'}, "grammar that cannot be used"),
        ({"json": {"$ref": "#"}}, "cannot be used"),
        ({"json": {"type": "array", "contains": {}, "x-guidance": {"lenient": True}}}, "contains"),
        ({"json": functools.reduce(lambda inner, _: {"items": inner}, range(5000), {})}, "nested"),
        ({"json": '{"items":' * 100 + "{}" + "}" * 100}, "nested"),
        ({"json": '{"type": '}, "not valid JSON"),
        ({"regex": "a" * 300_000}, "max_grammar_bytes"),
        ({"grammar": 'start: "' + '\\"' * 100_000}, "cannot be used"),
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


@pytest.fixture(scope="module")
def tagged(tiny, tmp_path_factory):
    """Like Qwen3, it has added tokens that look special and are not, and it normalises text."""
    tokenizer = tokenizers.Tokenizer.from_str(byte_level_tokenizer().to_str())
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.normalizer = tokenizers.normalizers.NFC()
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("tagged"), dirs_exist_ok=True)
    save_tokenizer(folder, tokenizer)
    return LLM(folder)


@pytest.mark.parametrize("seed", range(8))
def test_any_text_can_be_forced(tagged, seed):
    pieces = ["<think>", "</think>", "<s>", "</s>", "e\u0301", " the", "<", "\n", "🦉"]
    text = "".join(random.Random(seed).choices(pieces, k=6))
    assert set(texts(tagged, {"choice": [text]}, n=2)) == {text}


def test_a_long_forced_text_has_its_usual_tokens(llm):
    text = " the cat" * 100
    output = first(llm, "The", structured_outputs={"choice": [text]}, max_tokens=400)
    assert output.token_ids == [*llm.get_tokenizer().encode(text), EOS]


@pytest.mark.parametrize("grammar", ['start: <think> "x" </think> # <think>', 'start: "<think>x" /<\\/think>/'])
def test_a_grammar_names_an_added_token_or_spells_it(tagged, grammar):
    output = first(tagged, "The", structured_outputs={"grammar": grammar})
    assert output.token_ids == [TOKENS, *tagged.get_tokenizer().encode("x"), TOKENS + 1, EOS]


@pytest.mark.parametrize("count", [2000, 25000])
def test_a_long_list_of_choices(llm, count):
    choices = [f"no{number}" for number in range(count)]
    assert set(texts(llm, {"choice": choices})) <= set(choices)
