"""Tokenizers that are rebuilt from the metadata of a GGUF file."""

import copy
import json
import random
from pathlib import Path

import huggingface_hub
import pytest
import tokenizers

from oddsmith.checkpoints.gguf.pre_tokenizers import PRE_TOKENIZERS
from oddsmith.checkpoints.gguf.tokenizer import tokenizer_from
from oddsmith.checkpoints.gguf.vocabulary import BYTE, CONTROL, NORMAL, UNKNOWN, UNUSED, USER_DEFINED
from oddsmith.decoding.grammar import GrammarCompiler
from oddsmith.errors import ModelLoadError
from oddsmith.sampling_params import StructuredOutputsParams
from oddsmith.text.tokenizer import Tokenizer

ALPHABET = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
FRAGMENTS = [
    *["the", "The", "don't", "I'LL", "camelCase", "1234567", "3.14", "٣٤", "½", "naïve", "e\u0301", "Привет", "世界"],
    *["한국어", "مرحبا", "नमस्ते", "🙂", "a/b", "?!", " ", " ", " ", "     ", "\n", "\r\n", "\t", "\xa0"],
    *["<|endoftext|>", "<|im_start|>", "<think>"],
]


def mixed_texts(count):
    rng = random.Random(0)
    return ["".join(rng.choices(FRAGMENTS, k=rng.randrange(16))) for _ in range(count)]


def metadata_of(keys):
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items() if value is not None}


def load(keys, architecture="llama", **changes):
    metadata = {"general.architecture": architecture, **metadata_of(keys | changes)}
    return Tokenizer(*tokenizer_from(metadata), None)


def pieces(tokenizer, text):
    return tokenizer.convert_ids_to_tokens(tokenizer.encode(text, add_special_tokens=False))


def converted(original, pre):
    """The keys that describe a byte-level tokenizer, with two rows of padding."""
    added = original.get_added_tokens_decoder()
    tokens = [original.id_to_token(id) for id in range(original.get_vocab_size())]
    types = [NORMAL] * len(tokens)
    for id, token in added.items():
        types[id] = CONTROL if token.special else USER_DEFINED
    return {
        "model": "gpt2",
        "pre": pre,
        "tokens": [*tokens, f"[PAD{len(tokens)}]", f"[PAD{len(tokens) + 1}]"],
        "token_type": [*types, UNUSED, UNUSED],
        "merges": [" ".join(pair) for pair in json.loads(original.to_str())["model"]["merges"]],
        "eos_token_id": original.token_to_id("<|endoftext|>"),
    }


def assert_same_as(original, keys):
    rebuilt, expected = load(keys), Tokenizer(original, {}, None)
    for text in mixed_texts(300):
        ids = expected.encode(text)
        assert rebuilt.encode(text) == ids
        assert rebuilt.decode(ids, skip_special_tokens=True) == expected.decode(ids, skip_special_tokens=True)
    rows = range(len(keys["tokens"]))
    assert list(map(rebuilt.token_bytes, rows)) == list(map(expected.token_bytes, rows))


def byte_level(pre="gpt-2"):
    return {
        "model": "gpt2",
        "pre": pre,
        "tokens": ["<s>", "</s>", "<think>", "ab", "bc", "abc", *ALPHABET],
        "token_type": [CONTROL, CONTROL, USER_DEFINED, *[NORMAL] * 259],
        "merges": ["b c", "a b", "ab c"],
        "bos_token_id": 0,
        "eos_token_id": 1,
    }


def sentencepiece(scored=None, user_defined=(), control=()):
    scored = {"ab": -2.0, "bc": -1.0, "▁a": -3.0} if scored is None else scored
    rows = [
        ("<unk>", UNKNOWN, 0.0),
        *((token, CONTROL, 0.0) for token in ("<s>", "</s>", *control)),
        *((token, USER_DEFINED, -1000.0) for token in user_defined),
        *((f"<0x{byte:02X}>", BYTE, 0.0) for byte in range(256)),
        *((token, NORMAL, score) for token, score in scored.items()),
        *((character, NORMAL, -1000.0) for character in "▁abc"),
    ]
    tokens, types, scores = map(list, zip(*rows, strict=True))
    keys = {"model": "llama", "tokens": tokens, "token_type": types, "scores": scores}
    return keys | {"bos_token_id": 1, "eos_token_id": 2}


def gemma4():
    keys = sentencepiece() | {"model": "gemma4", "merges": ["a b", "b c", "▁ a"]}
    return keys | {"add_bos_token": True, "add_space_prefix": False}


def test_a_trained_tokenizer_comes_back_the_same():
    steps = tokenizers.pre_tokenizers
    original = tokenizers.Tokenizer(tokenizers.models.BPE())
    original.pre_tokenizer = steps.Sequence([steps.Digits(True), steps.ByteLevel(add_prefix_space=False)])
    original.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=500, special_tokens=["<|endoftext|>"], initial_alphabet=ALPHABET, show_progress=False
    )
    original.train_from_iterator(mixed_texts(200), trainer)
    original.add_tokens(["<think>"])
    assert_same_as(original, converted(original, "smollm"))


@pytest.mark.real
@pytest.mark.parametrize(
    ("model", "pre"), [("HuggingFaceTB/SmolLM2-135M-Instruct", "smollm"), ("openai-community/gpt2", "gpt-2")]
)
def test_a_real_tokenizer_comes_back_the_same(model, pre):
    original = tokenizers.Tokenizer.from_str(Path(huggingface_hub.hf_hub_download(model, "tokenizer.json")).read_text())
    assert_same_as(original, converted(original, pre))


NAMES_BY_WORDS = {
    "I|'|LL| camelCase| 12345| क|ि.|\n|/": ["gpt-2", "mpt", "olmo", "phi-2"],
    "I|'|LL| camelCase| |1|2|3|4|5| क|ि.|\n|/": ["refact", "smollm", "starcoder"],
    "I|'LL| camelCase| |123|45| क|ि.\n|/": ["dbrx", "lfm2", "llama-bpe", "llama-v3", "llama3", "smaug-bpe"],
    "I|'LL| camelCase| |1|2|3|4|5| क|ि.\n|/": ["deepseek-r1-qwen", "qwen2"],
    "I|'LL| camelCase| |1|2|3|4|5| कि|.\n|/": ["qwen35"],
    "I|'LL| camel|Case| |1|2|3|4|5| कि|.\n/": ["tekken"],
    "I|'LL| camel|Case| |12|345| कि|.\n/": ["tekken-num3"],
    "I'LL| camel|Case| |123|45| कि|.\n/": ["gpt-4o"],
}
WORDS = {name: words for words, names in NAMES_BY_WORDS.items() for name in names}


@pytest.mark.parametrize("pre", PRE_TOKENIZERS)
def test_each_pre_tokenizer_cuts_words_in_its_own_way(pre):
    text = WORDS[pre].replace("|", "")
    backend, _ = tokenizer_from(metadata_of(byte_level(pre)))
    words = [text[start:end] for _, (start, end) in backend.pre_tokenizer.pre_tokenize_str(text)]
    assert "|".join(words) == WORDS[pre]


@pytest.mark.parametrize(
    ("pre", "expected"), [("qwen2", "é"), ("qwen35", "é"), ("olmo", "é"), ("llama-bpe", "e\u0301")]
)
def test_text_is_normalised_where_the_original_does_it(pre, expected):
    tokenizer = load(byte_level(pre))
    assert tokenizer.decode(tokenizer.encode("e\u0301", add_special_tokens=False)) == expected


@pytest.mark.parametrize(("pre", "expected"), [("llama-bpe", ["abc"]), ("tekken", ["abc"]), ("qwen2", ["a", "bc"])])
def test_a_whole_word_outranks_the_merges_where_the_original_says_so(pre, expected):
    assert pieces(load(byte_level(pre)), "abc") == expected


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        (byte_level(), "ab"),
        (byte_level("llama-bpe"), "<s>ab"),
        (byte_level("llama-bpe") | {"add_bos_token": False}, "ab"),
        (byte_level() | {"add_bos_token": True, "add_eos_token": True}, "<s>ab</s>"),
        (sentencepiece(), "<s> ab"),
        (sentencepiece() | {"add_bos_token": False}, "ab"),
        (gemma4(), "ab"),
    ],
)
def test_bos_and_eos_are_added_as_in_the_original(keys, expected):
    tokenizer = load(keys)
    assert tokenizer.decode(tokenizer.encode("ab")) == expected


def test_the_config_names_the_special_tokens():
    _, config = tokenizer_from(metadata_of(sentencepiece() | {"unknown_token_id": 0, "padding_token_id": 2**32 - 1}))
    assert config == {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": None}


def test_a_user_defined_token_is_whole_but_not_special():
    tokenizer = load(byte_level())
    assert pieces(tokenizer, "<s>a<think>b") == ["<s>", "a", "<think>", "b"]
    assert tokenizer.decode(tokenizer.encode("<s>a<think>b"), skip_special_tokens=True) == "a<think>b"


def test_an_eos_is_special_even_if_the_file_lists_no_types():
    assert load(byte_level(), token_type=None).added_ids(special=True) == {"<s>": 0, "</s>": 1}


@pytest.mark.parametrize(
    ("token", "kind"), [("cab", UNUSED), ("ab", UNUSED), ("", NORMAL), ("[PAD262]", USER_DEFINED), ("[PAD7]", UNKNOWN)]
)
def test_padding_stands_for_no_token(token, kind):
    keys = byte_level("llama-bpe")
    padded = load(keys, tokens=[*keys["tokens"], token, "<last>"], token_type=[*keys["token_type"], kind, CONTROL])
    assert padded.encode(token) == load(keys).encode(token)
    assert padded.unknown_ids(264) == [262]
    assert padded.encode("<last>", add_special_tokens=False) == [263]


def merged_by_score(text, scores):
    """SentencePiece's rule, slowly: join the neighbours that spell the best piece, the leftmost of equals."""
    parts = list(text)
    while places := [i for i in range(len(parts) - 1) if parts[i] + parts[i + 1] in scores]:
        best = max(places, key=lambda i: scores[parts[i] + parts[i + 1]])
        parts[best : best + 2] = [parts[best] + parts[best + 1]]
    return parts


@pytest.mark.parametrize("seed", range(10))
def test_merges_follow_the_scores(seed):
    rng = random.Random(seed)
    known = list("▁abc")
    while len(known) < 60:
        piece = rng.choice(known) + rng.choice(known)
        if piece not in known and len(piece) < 7:
            known.append(piece)
    scores = {piece: -float(rank) for rank, piece in enumerate(known[4:])}
    shuffled = dict(rng.sample(list(scores.items()), len(scores)))
    tokenizer = load(sentencepiece(shuffled), add_space_prefix=False)
    for _ in range(100):
        text = "".join(rng.choices(known, k=5))
        assert pieces(tokenizer, text.replace("▁", " ")) == merged_by_score(text, scores)


def test_runs_of_spaces_with_one_score_grow_from_the_left():
    scores = {"▁a": -1.0} | {"▁" * length: -1e9 for length in range(2, 9)}
    tokenizer = load(sentencepiece(scores))
    for length in range(1, 30):
        assert pieces(tokenizer, " " * length + "a") == merged_by_score("▁" * (length + 1) + "a", scores)


def test_gemmas_runs_of_spaces_are_merged_first():
    keys = sentencepiece(user_defined=["  ", "   "]) | {"add_space_prefix": False}
    before = copy.deepcopy(keys)
    tokenizer = load(keys)
    assert pieces(tokenizer, "c    a  a") == ["c", "▁▁▁", "▁a", "▁▁", "a"]
    assert tokenizer.token_bytes(tokenizer.convert_tokens_to_ids("▁▁")) == b"  "
    assert keys == before


def test_without_scores_the_order_of_ids_serves_with_a_warning(caplog):
    tokenizer = load(sentencepiece(dict.fromkeys(["▁▁", "bc", "ab", "▁a"], -1000.0)))
    assert pieces(tokenizer, " abc") == ["▁", "▁a", "bc"]
    assert "tokenizer=" in caplog.text


def test_gemma4_uses_the_merges_in_the_file():
    assert pieces(load(gemma4()), "abc a") == ["ab", "c", "▁a"]


@pytest.mark.parametrize(
    ("control", "architecture", "text", "expected"),
    [
        ("<|user|>", "llama", "a<|user|> a", ["▁a", "<|user|>", "▁", "▁a"]),
        ("<|user|>", "phi3", "a<|user|>\na", ["▁a", "<|user|>", "▁a"]),
        ("[INST]", "llama", "a[INST] a</s>a", ["▁a", "[INST]", "▁a", "</s>", "a"]),
    ],
)
def test_the_space_after_a_special_token_is_the_familys_own(control, architecture, text, expected):
    assert pieces(load(sentencepiece(control=[control]), architecture), text) == expected


@pytest.mark.parametrize("keys", [byte_level("qwen2"), sentencepiece(), sentencepiece(control=["[INST]"]), gemma4()])
def test_any_text_can_be_decoded_and_forced_by_a_grammar(keys):
    tokenizer, text = load(keys), "ab é世🙂\n c"
    assert tokenizer.decode(tokenizer.encode(text), skip_special_tokens=True) == text
    compiler = GrammarCompiler(tokenizer, len(keys["tokens"]), [tokenizer.eos_token_id], 10_000)
    forced = compiler.compile(StructuredOutputsParams(choice=[text]), "choice").amended([], 100)
    assert b"".join(map(tokenizer.token_bytes, forced)) == text.encode()


def with_token(keys, token):
    return keys | {"tokens": [*keys["tokens"], token], "token_type": [*keys["token_type"], NORMAL]}


REFUSED = {
    "tokenizer model 'bert'": byte_level() | {"model": "bert"},
    "names no tokenizer model": byte_level() | {"model": None},
    "pre-tokenizer 'default'": byte_level("default"),
    r"pre-tokenizer \['qwen2'\]": byte_level(["qwen2"]),
    "names no pre-tokenizer": byte_level(None),
    "tokens is missing": byte_level() | {"tokens": None},
    "tokens must be a list of str": with_token(byte_level(), 5),
    "tokens holds text that is not UTF-8": with_token(byte_level(), "\udcff"),
    "no tokens": {"model": "gpt2", "pre": "gpt-2", "tokens": [], "merges": []},
    "'ab' is listed 2 times": with_token(byte_level(), "ab"),
    "longer than 2048 characters": with_token(byte_level(), "a" * 100_000),
    "token_type has 1 entries for 262 tokens": byte_level() | {"token_type": [NORMAL]},
    "unknown type 9": byte_level() | {"token_type": [9] * 262},
    "merges is missing": byte_level() | {"merges": None},
    "merges must be a list of str": byte_level() | {"merges": "a b"},
    "'a b c' is not two tokens": byte_level() | {"merges": ["a b c"]},
    "`ca` out of vocabulary": byte_level() | {"merges": ["c a"]},
    "`xy` out of vocabulary": byte_level() | {"merges": ["xy z"]},
    "'<think> a' is longer than any token": byte_level() | {"merges": ["<think> a"]},
    "eos_token_id must be an id below 262, not 262": byte_level() | {"eos_token_id": 262},
    "eos_token_id must be an id below 262, not True": byte_level() | {"eos_token_id": True},
    "bos_token_id is missing": byte_level("llama-bpe") | {"bos_token_id": None},
    "add_bos_token must be true or false": byte_level() | {"add_bos_token": "no"},
    "scores is missing": sentencepiece() | {"scores": None},
    "scores has 1 entries": sentencepiece() | {"scores": [0.0]},
    "scores holds a NaN": sentencepiece({"ab": float("nan")}),
    "no ordinary tokens": sentencepiece() | {"token_type": [CONTROL] * 266},
    "far longer": sentencepiece({"a" * length: -float(length) for length in range(2, 1000)}),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_is_unknown_or_damaged_is_refused_by_name(cause):
    with pytest.raises(ModelLoadError, match=f"{cause}.*`tokenizer=`"):
        load(REFUSED[cause])


@pytest.mark.parametrize("make", [byte_level, sentencepiece, gemma4])
def test_random_damage_is_refused_or_harmless(make):
    rng = random.Random(0)
    junk = [None, True, -7, 0, 3, 5, 2**70, 0.5, float("inf"), "", " ", "a ", "▁", "\0", "$A", "<a: b>", [], [[]], {}]
    refusals = 0
    for _ in range(400):
        keys = make()
        key = rng.choice(list(keys))
        if isinstance(keys[key], list) and rng.random() < 0.8:
            keys[key][rng.choice([0, 1, 2, -1, -2])] = rng.choice(junk)
        else:
            keys[key] = rng.choice(junk)
        try:
            tokenizer = load(keys)
        except ModelLoadError:
            refusals += 1
        else:
            ids = tokenizer.encode("abc é<s> ")
            assert max(ids) < len(keys["tokens"])
            assert "b" in tokenizer.decode(ids)
    assert 0 < refusals < 400
