"""A model's tokenizer, with the bytes of each token."""

import json
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from oddsmith.base import checks as check
from oddsmith.errors import ModelLoadError, first_line
from oddsmith.text.chat import choose_template, render_chat
from oddsmith.text.replies.formats import ReplyFormats

_SPECIAL_NAMES = ("bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "cls_token", "mask_token")


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level tokenizers write a printable byte as itself, and number the others from U+0100."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(256 + i): byte for i, byte in enumerate(others)}


_BYTE_OF_CHARACTER = _byte_level_alphabet()


def _read(file: Path) -> tokenizers.Tokenizer:
    try:
        data = file.read_bytes()
        return tokenizers.Tokenizer.from_str(data.decode(json.detect_encoding(data)))
    except Exception as error:  # The library raises plain Exception.
        raise ModelLoadError(f"{file} is not a tokenizer ({first_line(error)}). Download it again.") from error


def _encode_within(tokenizer: tokenizers.Tokenizer, text: str) -> list[int]:
    """Behind a line break, so that SentencePiece puts no space first, unless the two would share a token."""
    lead, led, alone = tokenizer.encode_batch_fast(["\n", "\n" + text, text], add_special_tokens=False)
    return list(led.ids[len(lead) :] if led.ids[: len(lead)] == lead.ids else alone.ids)


class Tokenizer:
    """Has the methods of a Transformers tokenizer that vLLM scripts commonly call."""

    def __init__(
        self,
        source: Path | tokenizers.Tokenizer,
        config: Mapping[str, object],
        chat_template: str | Mapping[str, str] | None,
    ) -> None:
        self._tokenizer = _read(source) if isinstance(source, Path) else source
        # The file can ask for both, and they would change a prompt unseen.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self.chat_template = chat_template
        self._added = self._tokenizer.get_added_tokens_decoder()
        self.special_ids = frozenset(token for token, added in self._added.items() if added.special)
        named = {name: config.get(name) for name in _SPECIAL_NAMES}
        named = {name: token.get("content") if isinstance(token, dict) else token for name, token in named.items()}
        self._named = {name: token for name, token in named.items() if isinstance(token, str)}
        self.bos_token, self.bos_token_id = self._named_token("bos_token", config)
        self.eos_token, self.eos_token_id = self._named_token("eos_token", config)
        self.pad_token, self.pad_token_id = self._named_token("pad_token", config)
        decoder = self._tokenizer.decoder
        settings = json.loads(decoder.__getstate__()) if decoder else {}
        self._decoders = {step.get("type") for step in settings.get("decoders", [settings])}
        self._bytes: dict[int, bytes] = {}
        self.reply_formats = ReplyFormats(self.added_ids(special=True), self.added_ids(special=False), dict(config))

    def _named_token(self, name: str, config: Mapping[str, object]) -> tuple[str | None, int | None]:
        """GPT-2, for one, gives only an id, in the model's own config. A null, as in Qwen's, outranks that."""
        token_id = config.get(f"{name}_id")
        if name not in config and isinstance(token_id, int) and 0 <= token_id <= check.INT32_MAX:
            self._named[name] = self._tokenizer.id_to_token(token_id) or ""
        token = self._named.get(name) or None
        return token, self._tokenizer.token_to_id(token) if token else None

    @property
    def start_token_id(self) -> int | None:
        """What a text with no context follows: BOS, or else EOS, as in lm-evaluation-harness."""
        return self.eos_token_id if self.bos_token_id is None else self.bos_token_id

    @cached_property
    def opening_ids(self) -> list[int]:
        """What `encode` adds before a text."""
        framed = self.encode("a")
        return framed[: framed.index(self.encode("a", add_special_tokens=False)[0])]

    def __len__(self) -> int:
        return int(self._tokenizer.get_vocab_size())

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        # The batch method is the one that lets other threads run.
        (encoding,) = self._tokenizer.encode_batch_fast(
            [check.text("prompt", text)], add_special_tokens=add_special_tokens
        )
        return list(encoding.ids)

    def encode_with_offsets(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """With no special tokens added. Each token's offsets span the characters that it has any byte of."""
        (encoding,) = self._tokenizer.encode_batch([check.text("prompt", text)], add_special_tokens=False)
        return list(encoding.ids), list(encoding.offsets)

    def decode(self, token_ids: Sequence[int] | int, skip_special_tokens: bool = False) -> str:
        ids = check.token_ids("token_ids", token_ids if hasattr(token_ids, "__len__") else [token_ids])
        return str(self._tokenizer.decode(ids, skip_special_tokens=skip_special_tokens))

    def convert_tokens_to_ids(self, tokens: str | Sequence[str]) -> Any:
        find = self._tokenizer.token_to_id
        return find(tokens) if isinstance(tokens, str) else [find(token) for token in tokens]

    def convert_ids_to_tokens(self, ids: int | Sequence[int]) -> Any:
        find = self._tokenizer.id_to_token
        return [find(token) for token in ids] if hasattr(ids, "__iter__") else find(ids)

    def get_vocab(self) -> dict[str, int]:
        return dict(self._tokenizer.get_vocab())

    def apply_chat_template(self, conversation: object, *, tokenize: bool = True, **options: Any) -> Any:
        """The conversation as token ids, or as text. Other keywords are variables of the template."""
        template = choose_template(options.pop("chat_template", None) or self.chat_template, options.get("tools"))
        marked = self.render_marked(template, conversation, options)
        return self.encode_marked(marked) if tokenize else self.reply_formats.marks.unmarked(marked)

    def render_marked(self, template: str, conversation: object, options: Mapping[str, Any]) -> str:
        """If control tokens are sanitized, those that the template did not write are marked as text."""
        variables, format = dict(options), self.reply_formats.for_template(template)
        sanitizes = variables.pop("sanitize_control_tokens", self.reply_formats.sanitizes)
        mark = format.controls.mark_within if check.boolean("sanitize_control_tokens", sanitizes) else None
        variables = self._named | (mark(variables) if mark else variables)
        text = render_chat(template, conversation, variables, format.calls_in_prompts, mark)
        return self.reply_formats.marks.mended(text) if mark else check.text("prompt", text)

    def encode_marked(self, text: str, add_special_tokens: bool = False) -> list[int]:
        """Marked spellings are encoded apart from their neighbours, as in Transformers."""
        (start, _), *pieces = self.reply_formats.marks.pieces(text)
        if not pieces:
            return self.encode(start, add_special_tokens)
        ids = self.encode(start, add_special_tokens=False)
        for piece, is_spelling in pieces:
            tokenizer = self._without_added_tokens if is_spelling else self._tokenizer
            own = _encode_within(tokenizer, check.text("prompt", piece))
            is_token = is_spelling and self._tokenizer.token_to_id(piece) in own  # The vocabulary itself can have it.
            ids += self.spell_bytes(piece.encode()) if is_token else own
        framed, plain = self.encode("a", add_special_tokens), self.encode("a", add_special_tokens=False)
        at = framed.index(plain[0])
        return [*framed[:at], *ids, *framed[at + len(plain) :]]

    @cached_property
    def _without_added_tokens(self) -> tokenizers.Tokenizer:
        plain = tokenizers.Tokenizer(self._tokenizer.model)
        plain.normalizer, plain.pre_tokenizer = self._tokenizer.normalizer, self._tokenizer.pre_tokenizer
        return plain

    def token_bytes(self, token: int) -> bytes:
        """What a token adds to a text, which need not be whole characters. Empty for an unknown id."""
        found = self._bytes.get(token)
        if found is None:
            found = self._bytes[token] = self._find_bytes(token)
        return found

    def _find_bytes(self, token: int) -> bytes:
        piece: str | None = self._tokenizer.id_to_token(token)
        if piece is None:
            return b""
        if token in self.special_ids:
            return piece.encode()
        if "ByteLevel" in self._decoders:
            is_bytes = token not in self._added and all(character in _BYTE_OF_CHARACTER for character in piece)
            return bytes(map(_BYTE_OF_CHARACTER.__getitem__, piece)) if is_bytes else piece.encode()
        if "ByteFallback" in self._decoders and re.fullmatch("<0x[0-9A-Fa-f]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        # Decoders drop the space before the first token, so this one goes second.
        decoder = self._tokenizer.decoder
        return str(decoder.decode(["a", piece])[1:] if decoder else f" {piece}").encode()

    def visible_bytes(self, token: int) -> bytes:
        return b"" if token in self.special_ids else self.token_bytes(token)

    @cached_property
    def spaced_ids(self) -> frozenset[int]:
        """The added tokens, if the decoder is one that puts a space between tokens."""
        decoder = self._tokenizer.decoder
        return frozenset(() if decoder and decoder.decode(["a", "b"]) == "ab" else self._added)

    def added_ids(self, *, special: bool) -> dict[str, int]:
        """The added tokens of one kind, by their text."""
        return {added.content: token for token, added in self._added.items() if added.special == special}

    def spell(self, text: str) -> list[int]:
        """The usual tokens for a text in the middle of an output. None is special, and their bytes are the text's."""
        wanted = text.encode()
        # Some tokenizers put a space at the start of a text. After a line break, they do not.
        for lead in ("", "\n"):
            tokens = self.encode(lead + text, add_special_tokens=False)
            if lead:
                del tokens[: len(self.encode(lead, add_special_tokens=False))]
            if b"".join(map(self.visible_bytes, tokens)) == wanted:
                return tokens
        # The text names a special token, or is one that the tokenizer normalises.
        if middle := len(text) // 2:
            return self.spell(text[:middle]) + self.spell(text[middle:])
        return self.spell_bytes(wanted)

    def spell_bytes(self, data: bytes) -> list[int]:
        """A token for each byte that has one."""
        return [self._token_of_byte[byte] for byte in data if byte in self._token_of_byte]

    @cached_property
    def _token_of_byte(self) -> dict[int, int]:
        pieces = ((self.visible_bytes(token), token) for token in range(len(self)))
        return {piece[0]: token for piece, token in pieces if len(piece) == 1}

    def unknown_ids(self, vocab_size: int) -> list[int]:
        """The rows of an output layer that stand for no token."""
        find = self._tokenizer.id_to_token
        return [token for token in range(vocab_size) if find(token) is None]

    @cached_property
    def longest_token(self) -> int:
        return max(map(len, self._tokenizer.get_vocab()))

    def to_json(self) -> str:
        return str(self._tokenizer.to_str())
