"""Rebuilds a model's original tokenizer from the metadata of a GGUF file."""

from collections.abc import Collection, Mapping
from typing import Any

import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers, processors

from oddsmith.base.checks import shown
from oddsmith.base.json_data import JsonObject
from oddsmith.checkpoints.gguf.merges import SPACE, Merge, merges_from_scores, stored_merges
from oddsmith.checkpoints.gguf.pre_tokenizers import PRE_TOKENIZERS, PreTokenizer
from oddsmith.checkpoints.gguf.vocabulary import CONTROL, UNKNOWN, UNUSED, USER_DEFINED, Vocabulary, refuse
from oddsmith.errors import first_line

_MODELS = ("gpt2", "llama", "gemma4")
# Phi-3's other added tokens swallow the white space after them, which its chat template relies on.
_PHI3_KEEPS_SPACE_AFTER = ("<unk>", "<s>", "<|endoftext|>")


def tokenizer_from(metadata: Mapping[str, object]) -> tuple[tokenizers.Tokenizer, JsonObject]:
    """The tokenizer, and the names of its special tokens as tokenizer_config.json would give them."""
    model = _known_name(metadata, "tokenizer.ggml.model", "tokenizer model", _MODELS)
    vocabulary = Vocabulary(metadata)
    if model == "gpt2":
        pre_tokenizer = PRE_TOKENIZERS[_known_name(metadata, "tokenizer.ggml.pre", "pre-tokenizer", PRE_TOKENIZERS)]
        tokenizer = _byte_level(vocabulary, pre_tokenizer)
        adds_bos = vocabulary.flag("add_bos_token", default=pre_tokenizer.adds_bos)
    else:
        tokenizer = _sentencepiece(vocabulary, has_merges=model == "gemma4")
        # Gemma 4's files ask for a BOS, but the original leaves that to the chat template.
        adds_bos = model == "llama" and vocabulary.flag("add_bos_token", default=True)
    is_phi3 = model == "llama" and metadata.get("general.architecture") == "phi3"
    tokenizer.add_tokens(_added_tokens(vocabulary, is_phi3=is_phi3))
    tokenizer.post_processor = _post_processor(vocabulary, adds_bos=adds_bos)
    named = {name: vocabulary.tokens[id] for name, id in vocabulary.named_ids.items() if vocabulary.types[id] != UNUSED}
    return tokenizer, {"bos_token": None, "eos_token": None, "pad_token": None, **named}


def _known_name(metadata: Mapping[str, object], key: str, what: str, known: Collection[str]) -> str:
    name = metadata.get(key)
    if name is None:
        refuse(f"it names no {what} ({key})")
    if not isinstance(name, str) or name not in known:
        refuse(f"its {what} {shown(name)} is not one of {', '.join(known)}")
    return name


def _byte_level(vocabulary: Vocabulary, pre_tokenizer: PreTokenizer) -> tokenizers.Tokenizer:
    ids = vocabulary.ids()
    tokenizer = _bpe(ids, stored_merges(vocabulary, ids), ignore_merges=pre_tokenizer.ignore_merges)
    if pre_tokenizer.nfc:
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizer.build()
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentencepiece(vocabulary: Vocabulary, *, has_merges: bool) -> tokenizers.Tokenizer:
    adds_space = vocabulary.flag("add_space_prefix", default=not has_merges)
    _respell_runs_of_spaces(vocabulary)
    ids = vocabulary.ids()
    merges = stored_merges(vocabulary, ids) if has_merges else merges_from_scores(vocabulary, adds_space=adds_space)
    unknown = {"unk_token": "<unk>"} if "<unk>" in ids else {}
    tokenizer = _bpe(ids, merges, fuse_unk=True, byte_fallback=True, **unknown)
    if not adds_space:
        tokenizer.normalizer = normalizers.Replace(" ", SPACE)
    elif "[INST]" in ids:
        # Mistral's templates write the space after a special token themselves, since v0.3.
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, prepend_scheme="first", split=False)
    else:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend(SPACE), normalizers.Replace(" ", SPACE)])
    decoding = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if adds_space:
        decoding.append(decoders.Strip(" ", left=1))
    tokenizer.decoder = decoders.Sequence(decoding)
    return tokenizer


def _respell_runs_of_spaces(vocabulary: Vocabulary) -> None:
    """The converter writes Gemma's user-defined `▁▁` with real spaces, which no merge would find."""
    tokens = vocabulary.tokens
    runs = [id for id, kind in enumerate(vocabulary.types) if kind == USER_DEFINED and not tokens[id].strip(" ")]
    taken = set(tokens) if runs else set()
    for id in runs:
        respelled = SPACE * len(tokens[id])
        if respelled not in taken:
            tokens[id] = respelled


def _bpe(ids: dict[str, int], merges: list[Merge], **options: Any) -> tokenizers.Tokenizer:
    try:
        return tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges, **options))
    except Exception as error:  # The library raises plain Exception.
        refuse(f"its tokens and merges do not fit together ({first_line(error)})")


def _added_tokens(vocabulary: Vocabulary, *, is_phi3: bool) -> list[tokenizers.AddedToken]:
    """The tokens that are matched whole, before the rest of a text is split."""
    return [
        tokenizers.AddedToken(
            token,
            special=kind != USER_DEFINED,
            normalized=False,
            rstrip=is_phi3 and token not in _PHI3_KEEPS_SPACE_AFTER,
        )
        for token, kind in zip(vocabulary.tokens, vocabulary.types, strict=True)
        if kind in (UNKNOWN, CONTROL, USER_DEFINED)
    ]


def _post_processor(vocabulary: Vocabulary, *, adds_bos: bool) -> processors.TemplateProcessing:
    before = [_marker(vocabulary, "bos_token")] if adds_bos else []
    after = [_marker(vocabulary, "eos_token")] if vocabulary.flag("add_eos_token", default=False) else []
    template = [*(marker["id"] for marker in before), "$A", *(marker["id"] for marker in after)]
    return processors.TemplateProcessing(single=template, special_tokens=before + after)


def _marker(vocabulary: Vocabulary, name: str) -> JsonObject:
    """It goes by its role, since a template cannot hold a token's text if that has a space or a colon."""
    id = vocabulary.named_ids.get(name)
    if id is None:
        refuse(f"it adds a {name} to each prompt, but tokenizer.ggml.{name}_id is missing")
    return {"id": name, "ids": [id], "tokens": [vocabulary.tokens[id]]}
