import random
import shutil

import pytest
import tokenizers
import transformers
from helpers import first, forcing, ids, stream
from tiny_models import BOS, EOS, PROSE, TEMPLATE, TOKENS, byte_level_tokenizer, save_tokenizer

from oddsmith import LLM, InvalidRequestError, SamplingParams

MESSAGES = [{"role": "system", "content": "Be <brief>."}, {"role": "user", "content": "Où est le 🦉? "}]


def forced(llm, text, **params):
    """The whole output and its chunks."""
    params = {"logits_processors": [forcing(llm.get_tokenizer().encode(text))], "max_tokens": 50, **params}
    whole, chunks = first(llm, "The", **params), [output.outputs[0] for output in stream(llm, "The", **params)]
    assert "".join(chunk.text for chunk in chunks) == whole.text
    return whole, chunks


@pytest.mark.parametrize(
    ("params", "text", "stop_reason"),
    [
        ({"stop": ["d gre"]}, "re", "d gre"),
        ({"stop": "d gre", "include_stop_str_in_output": True}, "red gre", "d gre"),
        ({"stop": ["red green", "gr"]}, "red ", "gr"),
        ({"stop": ["een", "green"]}, "red gr", "een"),
        ({"stop": ["blue!", "The"]}, "red green blue", None),
        ({"stop": "re", "min_tokens": 2}, "red g", "re"),
        ({"stop": [f"never {i}" for i in range(64)]}, "red green blue", None),
        ({"skip_special_tokens": False, "include_stop_str_in_output": True}, "red green blue</s>", None),
    ],
)
def test_stop_strings(llm, params, text, stop_reason):
    whole, _ = forced(llm, "red green blue", **params)
    assert (whole.text, whole.finish_reason, whole.stop_reason) == (text, "stop", stop_reason)


@pytest.mark.parametrize(
    ("params", "text", "stop_reason"),
    [
        ({"stop": "<s>"}, "red\n", "<s>"),
        ({"stop": "\n<s>user"}, "red", "\n<s>user"),
        ({"stop": "<s>us", "include_stop_str_in_output": True}, "red\nus", "<s>us"),
        ({"stop": "<s>", "include_stop_str_in_output": True, "skip_special_tokens": False}, "red\n<s>", "<s>"),
        ({"stop": ["<", ">", "<s>!"]}, "red\nuser blue", None),
    ],
)
def test_stop_strings_that_name_a_special_token(llm, params, text, stop_reason):
    whole, _ = forced(llm, "red\n<s>user blue", **params)
    assert (whole.text, whole.stop_reason) == (text, stop_reason)


@pytest.mark.parametrize("seed", range(20))
def test_hiding_special_tokens_does_not_move_a_stop_that_names_one(llm, seed):
    rng = random.Random(seed)
    pieces = [*rng.choices(["<s>", "a", "b", "é"], k=6), "<s>", *rng.choices(["<s>", "a", "b", "é"], k=6)]
    stop = "".join(pieces[rng.randint(4, 6) : rng.randint(7, 9)])
    whole, _ = forced(llm, "".join(pieces), stop=stop)
    assert (whole.text, whole.stop_reason) == ("".join(pieces).split(stop)[0].replace("<s>", ""), stop)


def test_a_special_token_as_a_bad_word(llm):
    params = {"logit_bias": {BOS: 50}, "max_tokens": 1, "seed": 0}
    assert first(llm, "The", **params).token_ids == [BOS] != first(llm, "The", bad_words=["<s>"], **params).token_ids


def test_only_what_could_begin_a_stop_is_held_back(llm):
    _, chunks = forced(llm, "red green", stop="@@never@@", logprobs=0)
    assert all(chunk.text == chunk.logprobs[0][chunk.token_ids[0]].decoded_token for chunk in chunks[:-1])
    assert [chunk.text for chunk in forced(llm, "1@@@2@", stop="@@never@@")[1]] == ["1", "", "", "@", "@@2", "", "@"]


def test_stop_tokens_and_eos(llm):
    (two,) = llm.get_tokenizer().encode("2")
    whole, _ = forced(llm, "123", stop_token_ids=[two])
    assert (whole.text, whole.token_ids[-1], whole.stop_reason) == ("1", two, two)
    assert forced(llm, "123", stop_token_ids=[two], include_stop_str_in_output=True)[0].text == "12"
    whole, _ = forced(llm, "1</s>2", ignore_eos=True, max_tokens=3)
    assert (whole.text, whole.token_ids[1], whole.finish_reason) == ("12", EOS, "length")


@pytest.mark.parametrize("seed", range(5))
def test_broken_utf8_streams_as_the_tokenizer_decodes_it(llm, seed):
    tokenizer = llm.get_tokenizer()
    allowed = [token for token in range(TOKENS) if tokenizer.token_bytes(token) in (b" ", b"\xc2", b"\xbb", b"\xf0")]
    chunks = [
        o.outputs[0] for o in stream(llm, "The", allowed_token_ids=allowed, temperature=2, seed=seed, max_tokens=40)
    ]
    text = "".join(chunk.text for chunk in chunks)
    assert text == tokenizer.decode([token for chunk in chunks for token in chunk.token_ids])
    assert "\ufffd" in text


def test_text_is_what_transformers_decodes(llm, oracle):
    for skip in (True, False):
        tokens = [*ids(150), BOS, *ids(150, 1)]
        output = first(llm, "The", logits_processors=[forcing(tokens)], max_tokens=400, skip_special_tokens=skip)
        assert output.text == oracle.tokenizer.decode(tokens, skip_special_tokens=skip)


def with_tokenizer(tiny, folder, *args, **options):
    save_tokenizer(shutil.copytree(tiny, folder, dirs_exist_ok=True), *args, **options)
    return LLM(folder), transformers.AutoTokenizer.from_pretrained(folder)


def test_a_sentencepiece_style_tokenizer(tiny, tmp_path):
    pieces = ["<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *sorted(set(PROSE) - set(" \n")), "▁t"]
    model = tokenizers.models.BPE({piece: i for i, piece in enumerate(pieces)}, [("▁", "t")], byte_fallback=True)
    tokenizer, decoders = tokenizers.Tokenizer(model), tokenizers.decoders
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    llm, _ = with_tokenizer(tiny, tmp_path, tokenizer)
    whole, _ = forced(llm, "the 🦉 too\n", logprobs=0)
    assert whole.text == " the 🦉 too\n"  # The first space parts it from the prompt.
    assert whole.logprobs[0][whole.token_ids[0]].decoded_token == " t"


def test_spaces_between_special_tokens(llm, tiny, tmp_path):
    """As in vLLM: False drops the space that a decoder puts between added tokens, and True never adds one."""
    model = tokenizers.models.WordLevel({"<s>": 0, "</s>": 1, "The": 2, "cat": 3}, "cat")
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.add_tokens(["<a>", "<b>"])
    words, _ = with_tokenizer(tiny, tmp_path, tokenizer)
    for spaces, text in [(True, " cat <a> <b> cat"), (False, " cat <a><b> cat")]:
        params = {"skip_special_tokens": False, "spaces_between_special_tokens": spaces}
        assert forced(words, "cat<a><b>cat", **params)[0].text == text
        assert forced(llm, "a<s><s>b", **params)[0].text == "a<s><s>b"


def test_one_bos_and_no_hidden_truncation(tiny, tmp_path):
    tokenizer = tokenizers.Tokenizer.from_str(byte_level_tokenizer().to_str())
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    tokenizer.enable_truncation(3)
    llm, _ = with_tokenizer(tiny, tmp_path, tokenizer)
    for output in llm.chat(MESSAGES) + llm.generate("The keeper rose at five"):
        assert (output.prompt_token_ids[0], output.prompt_token_ids.count(BOS)) == (BOS, 1)
        assert len(output.prompt_token_ids) > 3


RICH_TEMPLATE = """{% if tools %}
  {{ tools | tojson(indent=1) }}{{ tools[0] | tojson }}
{% endif %}
{% for message in messages %}
  {% if message.role == 'critic' %}{{ raise_exception('No critics here') }}{% endif %}
  {% if message.role == 'system' and not verbose %}{{ message.content }}{% continue %}{% endif %}
  {% generation %}{{ message.content | trim }}{% endgeneration %}{{ eos_token }}
{% endfor %}{{ strftime_now('%Y') | length }}{{ add_generation_prompt }}"""


@pytest.mark.parametrize("template", [TEMPLATE + "{{ tools }}", RICH_TEMPLATE])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"add_generation_prompt": False},
        {"add_generation_prompt": False, "continue_final_message": True},
        {"tools": [{"name": "é<b>", "a": 1}], "chat_template_kwargs": {"verbose": True}},
    ],
)
def test_chat_renders_as_transformers_does(llm, oracle, template, options):
    (output,) = llm.chat(MESSAGES, SamplingParams(max_tokens=1), chat_template=template, **options)
    theirs = {"add_generation_prompt": True, "chat_template": template, **options}
    theirs |= theirs.pop("chat_template_kwargs", {})
    assert output.prompt == oracle.tokenizer.apply_chat_template(MESSAGES, tokenize=False, **theirs)
    assert output.prompt_token_ids == oracle.tokenizer.apply_chat_template(MESSAGES, return_dict=False, **theirs)


def test_several_conversations_and_text_parts(llm):
    parts = [{"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]}]
    one, two = llm.chat([parts, [{"role": "user", "content": "a\nb"}]])
    assert one.prompt == two.prompt
    template = "{{ messages[0].content[0].text }}"
    assert llm.chat(parts, chat_template=template, chat_template_content_format="openai")[0].prompt == "a\nb"


@pytest.mark.parametrize(
    ("messages", "options", "message"),
    [
        ([], {}, "at least one message"),
        ("Hello", {}, "messages must be a list"),
        ([{"content": "Hi"}], {}, "role"),
        ([{"role": "user"}], {}, "content"),
        ([{"role": "user", "content": [{"type": "file"}]}], {}, 'type "text"'),
        ([{"role": "user", "content": [{"type": "image_url"}]}], {}, "an image in messages"),
        ([{"role": "user", "content": ["What is this?", {"image_pil": None}]}], {}, "an image in messages"),
        ([{"role": "user", "content": [{"type": "input_audio"}]}], {}, "audio in messages"),
        (MESSAGES, {"continue_final_message": True}, "add_generation_prompt=False"),
        ([{"role": "critic", "content": ""}], {"chat_template": RICH_TEMPLATE}, "No critics here"),
        (MESSAGES, {"chat_template": "{{ messages[-1].role }}"}, "leaves out message 0, whose role is 'system'"),
        ([{"role": "assistant", "tool_calls": [{"function": {}}]}], {}, 'has a "name"'),
        (MESSAGES, {"chat_template": "{{ messages.__class__.__mro__ }}"}, "unsafe"),
    ],
)
def test_bad_conversations(llm, messages, options, message):
    with pytest.raises(InvalidRequestError, match=message):
        llm.chat(messages, **options)
