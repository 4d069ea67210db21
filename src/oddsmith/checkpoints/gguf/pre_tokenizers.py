"""How each byte-level tokenizer cuts text into words. A GGUF file stores only a name for that."""

from dataclasses import dataclass

from tokenizers import Regex, pre_tokenizers

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+[\r\n]*"
_SYMBOLS_AND_SLASHES = r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
_ONE_DIGIT = r"\p{N}"
_THREE_DIGITS = r"\p{N}{1,3}"
_CASED_WORDS = (f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*")


def _pattern(*words: str) -> str:
    """Matches the first of `words` that fits, or else white space, which all these tokenizers treat alike."""
    return "|".join([*words, r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"])


_LLAMA3 = _pattern(_CONTRACTION, _LEAD + r"\p{L}+", _THREE_DIGITS, _SYMBOLS)
_QWEN2 = _pattern(_CONTRACTION, _LEAD + r"\p{L}+", _ONE_DIGIT, _SYMBOLS)
_QWEN35 = _pattern(_CONTRACTION, _LEAD + r"[\p{L}\p{M}]+", _ONE_DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*")
_TEKKEN = _pattern(*_CASED_WORDS, _ONE_DIGIT, _SYMBOLS_AND_SLASHES)
_DIGITS_FROM_THE_RIGHT = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}"
_TEKKEN_NUM3 = _pattern(*_CASED_WORDS, _DIGITS_FROM_THE_RIGHT, _SYMBOLS_AND_SLASHES)
_GPT4O = _pattern(*(f"{word}{_CONTRACTION}?" for word in _CASED_WORDS), _THREE_DIGITS, _SYMBOLS_AND_SLASHES)


@dataclass(frozen=True)
class PreTokenizer:
    pattern: str | None = None
    """What a word is. None stands for GPT-2's pattern, which the library has built in."""
    isolates_digits: bool = False
    nfc: bool = False
    ignore_merges: bool = False
    """Whether a word that is in the vocabulary is one token, even if the merges do not lead to it."""
    adds_bos: bool = False
    """For the files that do not say."""

    def build(self) -> pre_tokenizers.PreTokenizer:
        steps: list[pre_tokenizers.PreTokenizer] = []
        if self.isolates_digits:
            steps.append(pre_tokenizers.Digits(individual_digits=True))
        if self.pattern:
            steps.append(pre_tokenizers.Split(Regex(self.pattern), "isolated"))
        steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=self.pattern is None))
        return pre_tokenizers.Sequence(steps)


# The converter names a tokenizer after the first model that it met with it, so most names serve other families too.
PRE_TOKENIZERS = {
    "dbrx": PreTokenizer(_LLAMA3),  # Phi-4, OLMo 2 and 3, Granite 4
    "deepseek-r1-qwen": PreTokenizer(_QWEN2, nfc=True),
    "gpt-2": PreTokenizer(),
    "gpt-4o": PreTokenizer(_GPT4O, ignore_merges=True),  # gpt-oss, Phi-4-mini
    "lfm2": PreTokenizer(_LLAMA3, ignore_merges=True, adds_bos=True),
    "llama-bpe": PreTokenizer(_LLAMA3, ignore_merges=True, adds_bos=True),
    "llama-v3": PreTokenizer(_LLAMA3, ignore_merges=True, adds_bos=True),
    "llama3": PreTokenizer(_LLAMA3, ignore_merges=True, adds_bos=True),
    "mpt": PreTokenizer(nfc=True),
    "olmo": PreTokenizer(nfc=True),  # Pythia
    "phi-2": PreTokenizer(),
    "qwen2": PreTokenizer(_QWEN2, nfc=True),
    "qwen35": PreTokenizer(_QWEN35, nfc=True),
    "refact": PreTokenizer(isolates_digits=True),  # Granite 3
    "smaug-bpe": PreTokenizer(_LLAMA3, ignore_merges=True),  # Llama 3's with no BOS, as in SmolLM3
    "smollm": PreTokenizer(isolates_digits=True),
    "starcoder": PreTokenizer(isolates_digits=True),
    "tekken": PreTokenizer(_TEKKEN, ignore_merges=True, adds_bos=True),
    "tekken-num3": PreTokenizer(_TEKKEN_NUM3, ignore_merges=True, adds_bos=True),
}
